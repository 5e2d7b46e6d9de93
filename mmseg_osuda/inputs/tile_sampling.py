"""Samples the tiles that are trained on instead of large images, and maps answers to them."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from ..utils.file_checks import check_files
from ..utils.virtual_paths import split_tile_path
from .answers import Answer
from .image_set import ImageSet, inspect_image
from .image_statistics import ImageStatistics

_MAX_TILES = 512
_MIN_VALID_FRACTION = 0.5


def sample_tiles(images: ImageSet, required: Collection[Path] = (), max_count: int = _MAX_TILES) -> ImageSet:
    """Return the untiled images, the ``required`` tiles, and a fixed sample of other tiles that are mostly valid."""
    tiles = [tile for file in images.files if images.is_tiled(file) for tile in images.list_tiles(file)]
    if not tiles:
        return images
    images_by_path = {image.path: image for image in images.statistics}
    statistics: dict[Path, ImageStatistics] = {}

    def inspect_tiles(files: Iterable[Path]) -> None:
        if pending := [tile for tile in files if tile not in statistics]:
            results = check_files(lambda tile: inspect_image(images.load_transform, tile)[0], pending, 'Checking tiles')
            statistics.update(zip(pending, results, strict=True))

    def may_have_data(tile: Path) -> bool:
        file, window = split_tile_path(tile)
        return window is None or images_by_path[file].may_have_data(window)

    # Evenly spaced tiles of a grid can all lie in one column.
    shuffled = [tiles[index] for index in np.random.default_rng(0).permutation(len(tiles))]
    shuffled = list(filter(may_have_data, shuffled)) or shuffled  # Decoding a mostly empty mosaic takes minutes.
    for start in range(0, len(shuffled), max_count):
        inspect_tiles(shuffled[start : start + max_count])
        if sum(tile.valid_fraction >= _MIN_VALID_FRACTION for tile in statistics.values()) >= max_count:
            break
    threshold = min(_MIN_VALID_FRACTION, max(tile.valid_fraction for tile in statistics.values()) / 2)
    selected = set([tile.path for tile in statistics.values() if tile.valid_fraction >= threshold][:max_count])
    inspect_tiles(required_tiles := [tile for tile in tiles if tile in required])
    selected.update(tile for tile in required_tiles if statistics[tile].valid_fraction)
    untiled = [image for image in images.statistics if not images.is_tiled(image.path)]
    return images.replace_images(untiled + [statistics[tile] for tile in tiles if tile in selected])


def get_tile_origin(path: Path) -> tuple[Path, int, int]:
    """Return the full image, and the x and y in it of the tile's first pixel."""
    image, window = split_tile_path(path)
    return (image, window.left, window.top) if window else (image, 0, 0)


def locate_pixel(images: ImageSet, file: Path, x: int, y: int) -> tuple[Path, int, int]:
    """Return the tile of ``file`` whose centre is nearest to (x, y), and the x and y in that tile."""

    def compute_distance(tile: Path) -> float:
        _, left, top = get_tile_origin(tile)
        centre = (images.scale.tile or 0) / 2
        return abs(x - left - centre) + abs(y - top - centre)

    tile = min(images.list_tiles(file), key=compute_distance)
    _, left, top = get_tile_origin(tile)
    return tile, x - left, y - top


def map_answers_to_tiles(images: ImageSet, answers: Sequence[Answer]) -> list[Answer]:
    return [Answer(*locate_pixel(images, answer.file, answer.x, answer.y), answer.label) for answer in answers]
