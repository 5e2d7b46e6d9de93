"""GeoTIFFs, mosaics of the generated scenes, and a simulated full disk."""

import resource
from contextlib import contextmanager

import numpy as np
import rasterio
from PIL import Image
from rasterio.transform import from_origin

GEOREFERENCE = dict(crs='EPSG:32633', transform=from_origin(368_000, 5_808_000, 0.05, 0.05))


def make_mosaic(directory, subdirectory='images', rows=4, columns=4):
    """Tile the directory's scenes into a grid, repeating them as needed."""
    scenes = [np.array(Image.open(path)) for path in sorted((directory / subdirectory).iterdir())]
    return np.vstack(
        [np.hstack([scenes[(r * columns + c) % len(scenes)] for c in range(columns)]) for r in range(rows)]
    )


def write_geotiff(path, pixels, attributes=None, **profile):
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    size = dict(count=len(bands), height=bands.shape[1], width=bands.shape[2], dtype=bands.dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, 'w', **size, **(dict(driver='GTiff') | GEOREFERENCE | profile)) as file:
        file.write(bands)
        for name, value in (attributes or {}).items():
            setattr(file, name, value)
    return path


def read_mask(path):
    if path.suffix == '.png':
        return np.array(Image.open(path))
    with rasterio.open(path) as file:
        return file.read(1)


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond ``max_bytes`` fail, as on a full disk. Python ignores SIGXFSZ."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
