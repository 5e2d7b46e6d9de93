"""Measures peak memory with many classes, and with very large images. See docs/speed.md."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import cv2
import numpy as np
import rasterio
import torch
from rasterio.windows import Window

from benchmarks.cases import write_scenes
from benchmarks.process import CLI_SCRIPT, time_script
from mmseg_osuda.apis import demo_scenes
from mmseg_osuda.apis.demo import train_source
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import read_config, write_config

CLASS_COUNT = 150
_UNUSED_BIAS = -10.0


def add_unused_classes(model: tuple[Path, Path], directory: Path) -> tuple[Path, Path]:
    """Write a copy of ``model`` with Cityscapes' crop size and extra classes that it never predicts."""
    config, weights = read_config(model[0]), read_checkpoint(model[1]).weights
    config.model.decode_head.num_classes = CLASS_COUNT
    config.model.data_preprocessor.update(size=(512, 1024), size_divisor=None)
    config.train_dataloader.dataset.metainfo = metainfo = dict(classes=list(map(str, range(CLASS_COUNT))))
    for key in [key for key in weights if key.startswith('decode_head.branches')]:
        shape = CLASS_COUNT - len(demo_scenes.CLASSES), *weights[key].shape[1:]
        padding = weights[key].new_full(shape, _UNUSED_BIAS if key.endswith('bias') else 0)
        weights[key] = torch.cat([weights[key], padding])
    write_config(directory / 'many.py', config)
    save_inference_checkpoint(directory / 'many.pth', weights, metainfo)
    return directory / 'many.py', directory / 'many.pth'


def draw_scene_row(width: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    images = [demo_scenes.draw_scene(rng, night=False)[0] for _ in range(width // demo_scenes.WIDTH + 1)]
    return np.hstack(images)[:, :width]


def write_geotiff(path: Path, side: int) -> None:
    georeference = dict(crs='EPSG:32633', transform=rasterio.Affine.scale(0.1, -0.1))
    with rasterio.open(
        path, 'w', driver='GTiff', height=side, width=side, count=3, dtype='uint8', **georeference
    ) as file:
        row = np.moveaxis(draw_scene_row(side), 2, 0)
        for top in range(0, side, demo_scenes.HEIGHT):
            part = np.roll(row[:, : side - top], top, 2)
            file.write(part, window=Window(0, top, side, part.shape[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--sides', type=int, nargs='*', default=[5000, 10_000, 20_000], help='GeoTIFF sides, in pixels')
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        demo_scenes.write_scenes(directory / 'data' / 'day', 32, seed=0, night=False)
        model = train_source(directory, 150)
        write_scenes(directory / 'wide', (2048, 1024), 6, night=False)
        inputs = (*add_unused_classes(model, directory), directory / 'wide/images')
        always_train = '--max-iters', 3, '--cfg-options', 'model.labelling.only_refined=False'
        time_script('adapt, 150 classes', CLI_SCRIPT, 'adapt', *inputs, '--out', directory / 'a', *always_train)
        time_script('predict --adapt, 150 classes', CLI_SCRIPT, 'predict', *inputs, '--out', directory / 'b', '--adapt')
        cv2.imwrite(str(directory / 'big.png'), np.tile(draw_scene_row(8000), (84, 1, 1))[:8000, :, ::-1])
        time_script(
            'predict, PNG of 8000', CLI_SCRIPT, 'predict', *model, directory / 'big.png', '--out', directory / 'c'
        )
        inputs = (*model, directory / 'big.tif')
        for side in arguments.sides:
            write_geotiff(directory / 'big.tif', side)
            time_script(f'predict, GeoTIFF of {side}', CLI_SCRIPT, 'predict', *inputs, '--out', directory / f'{side}')
        if arguments.sides:
            time_script('adapt, on the last', CLI_SCRIPT, 'adapt', *inputs, '--out', directory / 'd', *always_train)


if __name__ == '__main__':
    main()
