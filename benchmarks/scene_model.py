"""Trains a ResNet-18 on generated day scenes, because the default recipe does not adapt an untrained model."""

from pathlib import Path

from benchmarks.cases import LABEL, LOAD, PACK, write_scenes
from mmseg_osuda.apis.demo_scenes import CLASSES, PALETTE
from mmseg_osuda.engine.training import train_model
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import get_shipped_configs_directory, read_config, write_config

_MAX_ITERS, _IMAGE_COUNT = 100, 24


def train_scene_model(directory: Path, size: tuple[int, int], crop: tuple[int, int] | None = None) -> tuple[Path, Path]:
    """Train the FCN of docs/results.md on images of ``size`` (width, height), and return its config and checkpoint."""
    write_scenes(directory / 'day', size, _IMAGE_COUNT, night=False)
    config = read_config(get_shipped_configs_directory() / 'examples/fcn_r18_streets.py')
    metainfo, prefix = dict(classes=CLASSES, palette=PALETTE), dict(img_path='images', seg_map_path='labels')
    files = dict(data_root=str(directory / 'day'), data_prefix=prefix, img_suffix='.png')
    crop = crop or config.crop_size
    config.merge_from_dict(
        {
            'model.backbone.init_cfg': None,
            'model.decode_head.num_classes': len(CLASSES),
            'model.data_preprocessor.size': crop,
            'train_dataloader.dataset': dict(files, metainfo=metainfo),
            'train_dataloader.dataset.pipeline.2.scale': size,
            'train_dataloader.dataset.pipeline.3.crop_size': crop,
            'test_dataloader.dataset': dict(files, metainfo=metainfo, pipeline=[LOAD, LABEL, PACK]),
            'train_cfg.max_iters': _MAX_ITERS,
            'work_dir': str(directory / 'work'),
        }
    )
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    write_config(directory / 'config.py', config)
    config.train_dataloader.num_workers = 'auto'
    save_inference_checkpoint(directory / 'model.pth', train_model(config).weights, metainfo)
    return directory / 'config.py', directory / 'model.pth'
