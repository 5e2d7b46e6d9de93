"""Scores labelled chips one by one, and joined into one large image. See docs/results.md."""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from mmseg_osuda import evaluate


def write_mosaic(files: list[Path], path: Path) -> None:
    """Write a square number of equally sized images as one PNG."""
    side, chips = math.isqrt(len(files)), [np.array(Image.open(file)) for file in files]
    rows = [np.hstack(chips[start : start + side]) for start in range(0, len(chips), side)]
    path.parent.mkdir()
    Image.fromarray(np.vstack(rows)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ('config', 'checkpoint', 'images', 'labels'):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    model, images = (arguments.config, arguments.checkpoint), sorted(arguments.images.iterdir())
    images = images[: math.isqrt(len(images)) ** 2]
    labels = [arguments.labels / f'{image.stem}.png' for image in images]
    print(f'{len(images)} chips: {evaluate(*model, images, labels, quiet=True).miou:.1f}')
    with tempfile.TemporaryDirectory() as temporary:
        directories = Path(temporary, 'images'), Path(temporary, 'labels')
        for files, directory in zip((images, labels), directories, strict=True):
            write_mosaic(files, directory / 'joined.png')
        print(f'Joined, in tiles: {evaluate(*model, *directories, scale=1, quiet=True).miou:.1f}')


if __name__ == '__main__':
    main()
