"""``mmseg-osuda demo``: trains, adapts and evaluates a model, on generated data."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..engine.training import train_model
from ..inputs.image_set import check_images, check_pipeline
from ..inputs.source_model import read_source_model
from ..io.checkpoints.checkpoint_writer import save_inference_checkpoint
from ..io.config_files import get_shipped_configs_directory, read_config, write_config
from ..io.image_files import ImageList
from ..pseudo_labels.encoders import DEFAULT_ENCODER, find_encoder
from ..reports.comparison import compare_models
from ..utils.errors import InputError
from ..utils.files import check_output_directory_empty, write_atomically
from ..utils.logger import logger
from . import demo_scenes
from .adapt import adapt
from .evaluate import evaluate

NOTE = 'The scenes in this demo are generated. Its figures show that the methods run, not how they do on real images.'


def train_source(out: Path, max_iters: int | None) -> tuple[Path, Path]:
    """Train on ``out/data/day``, and return the config and the checkpoint."""
    config, path = read_config(get_shipped_configs_directory() / 'demo.py'), out / 'source' / 'config.py'
    config.work_dir = str(out / 'source' / 'work')
    config.train_cfg.max_iters = max_iters or config.train_cfg.max_iters
    metainfo = dict(classes=demo_scenes.CLASSES, palette=demo_scenes.PALETTE)
    config.train_dataloader.dataset.update(data_root=str(out / 'data' / 'day'), metainfo=metainfo)
    write_config(path, config)
    save_inference_checkpoint(out / 'source' / 'model.pth', train_model(read_config(path)).weights, metainfo)
    return path, out / 'source' / 'model.pth'


def _save_comparison_image(path: Path, config: Path, checkpoints: tuple[Path, Path], images: Path) -> None:
    """Write a row for each of four images: the image, before, and after."""
    models = [read_source_model(config, checkpoint) for checkpoint in checkpoints]
    image_set = check_images(ImageList(images, sorted(images.iterdir())[:4], 0), models[0])
    before, after = (model.build_predictor(check_pipeline(image_set, model)) for model in models)
    examples = compare_models(before, after, image_set, image_set.files, models[0].classes).examples
    mosaic = np.vstack([np.hstack(example.panels) for example in examples]).repeat(2, 0).repeat(2, 1)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode('.png', mosaic)[1])


def _select_available_encoder() -> str:
    try:
        find_encoder(DEFAULT_ENCODER)
    except InputError:
        logger.info(f'The encoder {DEFAULT_ENCODER} cannot be downloaded, so the default recipe runs without it.')
        return 'none'
    return DEFAULT_ENCODER


def demo(out: str | Path, max_iters: int | None = None) -> dict[str, float]:
    """Train on day scenes, adapt to night ones in four ways, and return each model's night mIoU.

    Args:
        max_iters: Limit every training run to this many steps.
    """
    out = Path(out).expanduser().absolute()
    check_output_directory_empty(out)
    logger.info(NOTE)
    day, night, test = (out / 'data' / name for name in ('day', 'night', 'night_test'))
    demo_scenes.write_scenes(day, 96, seed=0, night=False)
    demo_scenes.write_scenes(night, 48, seed=1, night=True, labelled=False)
    demo_scenes.write_scenes(test, 32, seed=2, night=True)
    config, checkpoint = train_source(out, max_iters)
    test_data = test / 'images', test / 'labels'
    miou = {'Source model': evaluate(config, checkpoint, *test_data).miou}
    common_arguments: dict[str, Any] = dict(
        val_images=test_data[0], val_labels=test_data[1], max_iters=max_iters, note=NOTE
    )
    source: dict[str, Any] = dict(source_images=day / 'images', source_labels=day / 'labels')
    for title, name, images, arguments in (
        ('Default recipe', 'default', night / 'images', dict(encoder=_select_available_encoder())),
        ('One-shot (SM-PPM)', 'one_shot', night / 'images' / '000.png', dict(method='sm-ppm', **source)),
        ('Source-free', 'source_free', night / 'images', dict(method='self-training')),
    ):
        logger.info(f'\n{title}')
        result = adapt(config, checkpoint, images, out / name, **common_arguments, **arguments)
        validation = result.summary['validation']
        miou[title] = (validation['adapted'] or validation['after'])['miou']
        _save_comparison_image(out / name / 'before_after.png', config, (checkpoint, result.model), test_data[0])
    logger.info('\nTest-time')
    miou['Test-time'] = evaluate(config, checkpoint, *test_data, adapt=True).miou
    return miou
