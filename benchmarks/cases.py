"""The data and the configs that `speed.py` measures."""

import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope

from mmseg_osuda.apis.demo_scenes import draw_scene
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import get_shipped_configs_directory, read_config
from mmseg_osuda.models.builder import build_segmentor
from mmseg_osuda.utils.threads import map_in_threads

# The papers' (width, height) of a source image, of SM-PPM's target image, and of the source-free paper's.
SIZES = dict(source=(1280, 760), one_shot=(2048, 1024), target=(1024, 512))
LOAD, LABEL, PACK = dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'), dict(type='PackSegInputs')


def write_scenes(directory: Path, size: tuple[int, int], count: int, night: bool) -> None:
    """Write generated scenes with pixel noise, so that they are as slow to decode as camera images."""
    for name in ('images', 'labels'):
        (directory / name).mkdir(parents=True)

    def write_scene(index: int) -> None:
        rng, name = np.random.default_rng([index, night]), f'{index:05d}.png'
        image, label = (cv2.resize(x, size, interpolation=cv2.INTER_NEAREST) for x in draw_scene(rng, night))
        cv2.imwrite(str(directory / 'images' / name), image ^ rng.integers(8, size=image.shape, dtype=np.uint8))
        cv2.imwrite(str(directory / 'labels' / name), label)

    list(map_in_threads(write_scene, range(count)))


def write_model(name: str, path: Path, **changes: Any) -> Config:
    """Save random weights for a shipped model, and return its config. Speed does not depend on their values."""
    init_default_scope('mmseg')
    config = read_config(get_shipped_configs_directory() / '_base_' / 'models' / f'{name}.py')
    config.merge_from_dict({'model.backbone.init_cfg': None, **changes})
    torch.manual_seed(0)
    save_inference_checkpoint(path, build_segmentor(config.model).state_dict(), {})
    return config


def prepare_cases(name: str, directory: Path, scale: float, steps: int) -> dict[str, Config]:
    """Write the inputs for one model, and return the config of each case. A case's name starts with its method."""
    for split, (width, height) in SIZES.items():
        size = round(width * scale), round(height * scale)
        write_scenes(directory / split, size, dict(source=4, one_shot=1, target=steps)[split], split != 'source')
    model = write_model(name, directory / 'model.pth').model
    metainfo = dict(classes=[str(index) for index in range(model.decode_head.num_classes)])
    images = dict(images=str(directory / 'target' / 'images'), metainfo=metainfo)
    patch = max(round(32 * scale), 1)  # The paper's 4x8 prototypes, at any scale.
    matching = dict(
        target=str(directory / 'one_shot/images/00000.png'), feature_size=(4 * patch, 8 * patch), patch_size=patch
    )

    def build_dataset(split: str) -> dict[str, Any]:
        prefix = dict(img_path='images', seg_map_path='labels')
        files = dict(data_root=str(directory / split), data_prefix=prefix, img_suffix='.png')
        return dict(files, type='BaseSegDataset', metainfo=metainfo, pipeline=[LOAD, LABEL, PACK])

    def build_case(model: dict, **settings: Any) -> Config:
        config = read_config(get_shipped_configs_directory() / '_base_' / 'default_runtime.py')
        config.merge_from_dict(
            dict(
                model=model,
                load_from=str(directory / 'model.pth'),
                work_dir=tempfile.mkdtemp(dir=directory),
                **settings,
            )
        )
        config.custom_imports.imports.append('benchmarks.literal')
        config.default_hooks.checkpoint = None
        return config

    def build_loader(dataset: dict, sampler: str) -> dict[str, Any]:
        return dict(dataset=dataset, sampler=dict(type=sampler), num_workers=4 * torch.cuda.is_available())

    def build_train_case(model: dict, dataset: dict, amp: bool = True, **settings: Any) -> Config:
        optimizer = dict(type='SGD', lr=1e-6, momentum=0.9, weight_decay=5e-4)
        return build_case(
            model,
            train_dataloader=build_loader(dataset, 'InfiniteSampler'),
            train_cfg=dict(type='IterBasedTrainLoop', max_iters=steps),
            optim_wrapper=dict(type='AmpOptimWrapper' if amp else 'OptimWrapper', optimizer=optimizer),
            **settings,
        )

    def build_test_case(model: dict, **settings: Any) -> Config:
        loop = dict(test_cfg=dict(type='TestLoop'), test_evaluator=dict(type='ExactIoUMetric'))
        return build_case(
            model, test_dataloader=build_loader(build_dataset('target'), 'DefaultSampler'), **loop, **settings
        )

    source, target = build_dataset('source'), build_dataset('target')
    one_shot = dict(type='OneShotAdapter', segmentor=model, **matching)
    source_free = dict(type='SelfTrainingAdapter', segmentor=model, student_init='source')
    return dict(
        one_shot_literal=build_train_case(dict(model, type='LiteralOneShot', **matching), source, amp=False),
        one_shot_plain_fp32=build_train_case(model, source, amp=False),
        one_shot_fp32=build_train_case(one_shot, source, amp=False),
        one_shot=build_train_case(one_shot, source),
        one_shot_floor=build_train_case(model, source, floor=True),
        source_free_literal=build_train_case(dict(model, type='LiteralSourceFree'), target, amp=False),
        source_free=build_train_case(source_free, dict(images, type='PseudoLabelDataset')),
        source_free_floor=build_train_case(model, target, floor=True),
        test_time_literal=build_test_case(dict(model, type='LiteralTestTime')),
        test_time=build_test_case(dict(type='TestTimeAdapter', segmentor=model)),
        test_time_two_views=build_test_case(dict(type='TwoViewAdapter', segmentor=model, flip=True)),
        test_time_floor=build_test_case(model, floor=True),
    )
