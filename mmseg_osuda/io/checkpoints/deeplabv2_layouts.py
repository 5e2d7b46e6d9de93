"""Key layouts of published DeepLabV2-ResNet-101 checkpoints, and their conversion to MMSeg keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ...utils.errors import InputError, format_truncated_list

DILATIONS = (6, 12, 18, 24)


@dataclass(frozen=True)
class Layout:
    """The checkpoint format of one code base.

    Args:
        head: Pattern of the main head's keys, or ``None`` for a backbone-only checkpoint.
        summed_branch_count: Number of ASPP branches that the forward pass sums.
        unused_keys: Pattern of the keys to discard.
        config: File name of the equivalent model config.
        resizing: The code base's resize backend and interpolation. Any other lowers the mIoU.
    """

    head: str | None
    summed_branch_count: int = 4
    unused_keys: str = '$^'
    config: str = 'deeplabv2_r101.py'
    resizing: tuple[str, str] = ('pillow', 'bicubic')


_LAYER5, _LAYER6 = (rf'layer{n}\.conv2d_list\.(\d)\.(\w+)' for n in (5, 6))
# All four branches are always stored, but some code bases sum only two. The keys do not show how many.
LAYOUTS = {
    'adaptsegnet': Layout(_LAYER5, summed_branch_count=2),
    'sm-ppm': Layout(_LAYER5, summed_branch_count=2),
    'adaptsegnet-multi': Layout(_LAYER6, summed_branch_count=2, unused_keys=_LAYER5),
    'maxsquareloss': Layout(_LAYER6, summed_branch_count=2, unused_keys=_LAYER5),
    'advent': Layout(_LAYER6, unused_keys=_LAYER5),
    'bdl': Layout(_LAYER5),
    'fda': Layout(_LAYER5),
    'daformer': Layout(
        r'decode_head\.aspp_modules\.(\d)\.conv\.(\w+)',
        unused_keys=r'(ema|imnet)_model\..*',
        config='deeplabv2_r101-v1c.py',
        resizing=('cv2', 'bilinear'),
    ),
    'coco': Layout(None, summed_branch_count=2, unused_keys=r'layer5\..*'),
}


def rename_weights(weights: Mapping[str, Tensor], origin: str, checkpoint_name: object) -> dict[str, Tensor]:
    """Rename the keys of ``origin``'s layout to those of a ResNet with a `DeepLabV2Head`."""
    layout, renamed, unexpected_keys = LAYOUTS[origin], {}, []
    for stored_key, value in weights.items():
        key = re.sub(r'^(Scale\.|model\.)?(backbone\.)?', '', stored_key)
        if layout.head and (branch := re.fullmatch(layout.head, key)):
            if int(branch[1]) < layout.summed_branch_count:
                renamed[f'decode_head.branches.{branch[1]}.{branch[2]}'] = value
        elif re.match(r'(conv1|bn1|stem|layer[1-4])\.', key):
            renamed[f'backbone.{key}'] = value
        elif not re.fullmatch(layout.unused_keys, key):
            unexpected_keys.append(stored_key)
    if unexpected_keys or (layout.head and 'decode_head.branches.0.weight' not in renamed):
        reason = f'unexpected keys {format_truncated_list(unexpected_keys, 3)}' if unexpected_keys else 'no main head'
        raise InputError(f"{checkpoint_name} is not in {origin}'s layout: it has {reason}. Pass another --origin.")
    return renamed
