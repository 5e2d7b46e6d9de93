"""Validation of ResNet weights, with a suggestion of the backbone option that resolves a mismatch."""

import re
from collections.abc import Mapping

from mmseg.models import ResNet
from torch import Tensor

from ...utils.errors import InputError, format_truncated_list

# The keys of a standard ResNet. Plugins and deformable offsets are usually absent from pretrained weights.
_STANDARD_KEY = re.compile(
    r'(layer\d\.\d+\.)?((conv|[bgil]n)\d|(stem|downsample)\.\d)\.(weight|bias|running_(mean|var))'
)
_DEEP_STEM_KEY = 'stem.0.weight'


def check_resnet_weights(backbone: ResNet, weights: Mapping[str, Tensor]) -> None:
    """Raise `InputError` if a standard ResNet key in the unprefixed ``weights`` is missing, unexpected or misshapen."""
    expected = {key: value for key, value in backbone.state_dict().items() if _STANDARD_KEY.fullmatch(key)}
    stage_prefixes = tuple(f'{name}.' for name in backbone.res_layers)
    missing = [key for key in expected if key not in weights]
    unexpected = [
        key
        for key in weights
        if key.startswith(stage_prefixes) and _STANDARD_KEY.fullmatch(key) and key not in expected
    ]
    misshapen = [key for key in expected if key in weights and weights[key].shape != expected[key].shape]
    problems = {'missing': missing, 'not in the model': unexpected, 'wrong shape': misshapen}
    if any(problems.values()):
        details = '; '.join(
            f'{problem_type}: {format_truncated_list(keys, 2)}' for problem_type, keys in problems.items() if keys
        )
        suggestion = _suggest_options(backbone, weights)
        raise InputError(f'The checkpoint does not fit {type(backbone).__name__} ({details}). {suggestion}')


def _suggest_options(backbone: ResNet, weights: Mapping[str, Tensor]) -> str:
    if 'conv1.weight' not in weights and _DEEP_STEM_KEY not in weights:
        return 'It contains no ResNet stem. Check load_from, pretrained and init_cfg.prefix.'
    required = dict(deep_stem=_DEEP_STEM_KEY in weights)
    if shortcut_keys := [key for key in weights if '.downsample.' in key]:
        # Average pooling comes first in the shortcut, which moves its norm layer to index 2.
        required['avg_down'] = any('.downsample.2.' in key for key in shortcut_keys)
    options = [f'model.backbone.{name}={value}' for name, value in required.items() if getattr(backbone, name) != value]
    if options:
        return f'Add: --cfg-options {" ".join(options)}'
    return "Set the backbone's depth, in_channels, stem_channels, base_channels and norm_cfg to the checkpoint's."
