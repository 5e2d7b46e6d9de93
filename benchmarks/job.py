"""Times the commands against an earlier commit, MMSeg's inferencer and two ranks. See docs/speed.md."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from PIL import Image, ImageOps

from benchmarks.cases import write_scenes
from benchmarks.process import CLI_SCRIPT, PRINT_PEAK_MEMORY, ROOT, Timing, time_script
from benchmarks.scene_model import train_scene_model
from benchmarks.stock_models import CONFIGS, write_stock_model

BASELINE = 'cb067c7'
SIZE = (720, 360)
# Four crops for each image, which a set of 150 images or more gets by default.
_SHORT_SCHEDULE = '--cfg-options', 'schedule.least_crops=0', 'schedule.least=1'
# This writes only masks, numbered in input order. `predict` also writes overlays.
INFERENCER_SCRIPT = f"""
import pathlib, sys
from mmengine import Config
from mmseg.apis import MMSegInferencer
config, checkpoint, images, out = sys.argv[1:]
config = Config.fromfile(config)
if 'test_dataloader' not in config:
    config.test_dataloader = dict(dataset=dict(pipeline=config.test_pipeline))
config.setdefault('visualizer', dict(type='SegLocalVisualizer', name='visualizer'))
MMSegInferencer.visualize = lambda *arguments, **options: None
files = sorted(map(str, pathlib.Path(images).iterdir()))
MMSegInferencer(config, checkpoint)(files, out_dir=out, pred_out_dir='masks'){PRINT_PEAK_MEMORY}
"""


def check_out_commit(commit: str, directory: Path) -> Path:
    directory.mkdir()
    archive = subprocess.run(['git', 'archive', commit], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(['tar', '-x'], cwd=directory, input=archive, check=True)
    return directory


def compare_adapt(inputs: tuple[Path, ...], directory: Path, baseline: str) -> None:
    current = time_script('adapt', CLI_SCRIPT, 'adapt', *inputs, '--out', directory / 'adapted')
    print('   ', *(line for line in current.output.splitlines() if line.startswith(('This should', 'Kept'))))
    if baseline != 'none':
        checkout = check_out_commit(baseline, directory / 'baseline')
        reference = time_script(
            f'adapt at {baseline}', CLI_SCRIPT, 'adapt', *inputs, '--out', directory / 'old', checkout=checkout
        )
        print(f'    {reference.seconds / current.seconds:.2f} times as fast')


def compute_pixel_agreement(current: Path, reference: Path) -> float:
    pairs = zip(sorted(current.glob('*.png')), sorted(reference.glob('*.png')), strict=True)
    return float(np.mean([(np.array(Image.open(a)) == np.array(Image.open(b))).mean() for a, b in pairs]))


def compare_predict(inputs: tuple[Path, ...], directory: Path) -> tuple[Timing, Timing]:
    stock = time_script('MMSegInferencer', INFERENCER_SCRIPT, *inputs, directory / 'stock')
    current = time_script('predict', CLI_SCRIPT, 'predict', *inputs, '--out', directory / 'predicted')
    agreement = compute_pixel_agreement(directory / 'predicted/masks', directory / 'stock/masks')
    print(f'    {stock.seconds / current.seconds:.2f} times as fast; {agreement:.3%} of the pixels agree')
    return stock, current


def compare_adapted_prediction(inputs: tuple[Path, ...], directory: Path) -> None:
    plain, adapted = (
        time_script(f'predict {flag}', CLI_SCRIPT, 'predict', *inputs, '--out', directory / f'a{flag}', *flag.split())
        for flag in ('', '--adapt')
    )
    print(f'    {adapted.seconds / plain.seconds:.2f} times as long as predict')


def compare_ranks(inputs: tuple[Path, ...], directory: Path, command: str) -> None:
    """Time ``command`` on one rank and on two, with one thread each."""
    seconds, masks = [], []
    for count in (1, 2):
        out = directory / f'{command}_{count}'
        arguments: tuple = command, *inputs, '--out', out, '--devices', count
        arguments += _SHORT_SCHEDULE if command == 'adapt' else ()
        seconds.append(time_script(f'{command} --devices {count}', CLI_SCRIPT, *arguments, thread_count=count).seconds)
        masks.append(out / ('work/pseudo_labels' if command == 'adapt' else 'masks'))
    print(f'    {seconds[0] / seconds[1]:.2f} times as fast; {compute_pixel_agreement(*masks):.4%} of the pixels agree')


def copy_images(source: Path, directory: Path, count: int, scale: float) -> Path:
    """Write ``count`` of the images in ``source`` at this ``scale``. They are repeated if there are too few."""
    directory.mkdir()
    for index, file in enumerate(islice(cycle(sorted(source.iterdir())), count)):
        path = directory / f'{index:06d}{file.suffix}'
        shutil.copy(file, path) if scale == 1 else ImageOps.scale(Image.open(file), scale).save(path)
    return directory


def main() -> None:
    comparisons: dict[str, Callable[[tuple[Path, ...], Path], object]] = {
        'predict': compare_predict,
        'predict-adapt': compare_adapted_prediction,
        'adapt': lambda inputs, directory: compare_adapt(inputs, directory, arguments.baseline),
        **{f'{name}-ranks': partial(compare_ranks, command=name) for name in ('predict', 'label', 'adapt')},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--count', type=int, default=60, help='the number of images')
    parser.add_argument('--given', nargs=3, type=Path, metavar=('CONFIG', 'CHECKPOINT', 'IMAGES'), help='inputs to use')
    parser.add_argument('--scale', type=float, default=1, help='a factor on the size of the images')
    parser.add_argument('--model', choices=CONFIGS, help='use this shipped config, with random weights')
    parser.add_argument('--baseline', default=BASELINE, help='a commit, or none')
    parser.add_argument('--only', nargs='+', choices=comparisons, default=comparisons)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        if arguments.given:
            *model, source = (path.absolute() for path in arguments.given)
            images = copy_images(source, directory / 'images', arguments.count, arguments.scale)
        else:
            size = round(SIZE[0] * arguments.scale), round(SIZE[1] * arguments.scale)
            write_scenes(directory / 'night', size, arguments.count, night=True)
            model, images = list(train_scene_model(directory, size)), directory / 'night/images'
        if arguments.model:
            model = list(write_stock_model(arguments.model, min(images.iterdir()), directory))
        for name in arguments.only:
            comparisons[name]((*model, images), directory)


if __name__ == '__main__':
    main()
