"""``mmseg-osuda convert``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmseg.datasets import CityscapesDataset

from ..io.checkpoints.checkpoint_reader import read_checkpoint
from ..io.checkpoints.checkpoint_writer import save_inference_checkpoint
from ..io.checkpoints.deeplabv2_layouts import DILATIONS, LAYOUTS, rename_weights
from ..io.checkpoints.key_matching import check_weights
from ..io.config_files import get_shipped_configs_directory, read_config, write_config
from ..io.mask_files import create_default_palette
from ..models.builder import build_segmentor
from ..utils.errors import InputError, check_choice
from ..utils.files import check_output_directory_empty
from ..utils.global_state import preserve_global_state


def _build_metainfo(count: int, classes: Sequence[str] | None, means: dict[str, list[str]]) -> dict[str, Any]:
    names = classes or means.get(f'mIoU_{count}' if count in (16, 19) else '', ())
    if len(names) != count:
        raise InputError(f'The checkpoint has {count} outputs. Give that many names with --classes.')
    cityscapes_palette = dict(zip(*(CityscapesDataset.METAINFO[key] for key in ('classes', 'palette')), strict=True))
    palette = (
        [cityscapes_palette[name] for name in names]
        if set(names) <= set(cityscapes_palette)
        else create_default_palette(count)
    )
    return dict(classes=tuple(names), palette=palette)


@preserve_global_state()
def convert(
    checkpoint: str | Path, out: str | Path, origin: str | None = None, classes: Sequence[str] | None = None
) -> list[Path]:
    """Turn a published DeepLabV2 into ``out/model.pth`` and ``out/config.py``, and return what was written.

    Args:
        origin: The code base that the checkpoint comes from: a key of `LAYOUTS`. The COCO
            initialisation gives only ``out/backbone.pth``.
        classes: The names of its outputs; by default Cityscapes' 19, or SYNTHIA's 16 of them.
    """
    if origin is None:
        raise InputError(
            f'Name the code base of {checkpoint} with --origin: {", ".join(LAYOUTS)}. Some sum two of the '
            'four stored classifier branches and some all, and a wrong guess would load without error.'
        )
    check_choice('--origin', origin, LAYOUTS)
    out, layout, base_directory = Path(out).expanduser(), LAYOUTS[origin], get_shipped_configs_directory() / '_base_'
    check_output_directory_empty(out)
    weights = rename_weights(read_checkpoint(checkpoint).weights, origin, checkpoint)
    init_default_scope('mmseg')
    config = read_config(base_directory / 'models' / layout.config)
    if layout.head is None:
        backbone = {key.removeprefix('backbone.'): value for key, value in weights.items()}
        check_weights(build_segmentor(config.model).backbone, backbone, str(checkpoint))
        save_inference_checkpoint(out / 'backbone.pth', backbone, {})
        return [out / 'backbone.pth']
    count = len(weights['decode_head.branches.0.weight'])
    config.model.decode_head.update(num_classes=count, dilations=DILATIONS[: layout.summed_branch_count])
    check_weights(build_segmentor(config.model), weights, str(checkpoint))
    config.merge_from_dict(read_config(base_directory / 'datasets' / 'cityscapes_val.py').to_dict())
    metainfo = _build_metainfo(count, classes, config.test_evaluator.means)
    for pipeline in (
        config.test_pipeline,
        config.val_dataloader.dataset.pipeline,
        config.test_dataloader.dataset.pipeline,
    ):
        [resize] = (transform for transform in pipeline if transform.type == 'Resize')
        resize.backend, resize.interpolation = layout.resizing
    for loop in ('val', 'test'):
        config[f'{loop}_dataloader'].dataset.metainfo = metainfo
        means = config[f'{loop}_evaluator'].means
        config[f'{loop}_evaluator'].means = {
            k: names for k, names in means.items() if set(names) <= set(metainfo['classes'])
        }
    save_inference_checkpoint(out / 'model.pth', weights, metainfo)
    write_config(
        out / 'config.py', Config(read_config(base_directory / 'default_runtime.py').to_dict() | config.to_dict())
    )
    return [out / 'model.pth', out / 'config.py']
