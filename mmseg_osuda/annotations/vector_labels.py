"""Rasterizes the shapes of any format, a window at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio import Affine, features, warp
from rasterio.crs import CRS

from ..io.geotiff import is_georeferenced
from ..io.image_files import MAX_PIXELS
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError, format_truncated_list
from ..utils.virtual_paths import Window
from .annotation import Annotation, Label, Size
from .class_map import ClassMap
from .class_names import is_object_name, normalize_class_name
from .export import translate_parse_errors
from .geometry import Bitmap, Geometry, is_area
from .georeferencing import compute_bounds, compute_shape_bounds, find_intersections, get_shape_crs, read_grid
from .image_matching import Matches

# A pixel centre on a polygon's top or left edge is inside, and one on its bottom or right edge is outside.
_TIE_BREAK = Affine.translation(1e-4, 1e-4)


class _Layer(NamedTuple):
    """An annotation's shapes in one coordinate system, with their class indices and (N, 4) bounds."""

    annotation: Annotation
    shapes: list[tuple[Geometry, int]]
    bounds: np.ndarray


def build_vector_labels(
    matches: Matches, image_sizes: Mapping[Path, Size], class_map: ClassMap, is_partial: bool
) -> tuple[dict[Path, Label], list[str]]:
    """Return each image's label, and the sentences that tell the user how the shapes are read."""
    annotations = list(dict.fromkeys(annotation for group in matches.values() for annotation in group))
    shapes = [shape for annotation in annotations for shape in annotation.shapes or ()]
    indices = _match_class_names(annotations, class_map)
    annotated_classes = {indices[shape.class_name] for shape in shapes if shape.geometry}
    inferred_class = class_map.infer_unannotated_class(annotated_classes, is_partial)
    is_delimited = {annotation: _delimits_objects(annotation, indices) for annotation in annotations}
    build_layer = cache(partial(_build_layer, indices))

    labels = {}
    for image, group in matches.items():
        size, unannotated_class = image_sizes[image], class_map.declared_unannotated_class
        if unannotated_class is None:
            unannotated_class = inferred_class if all(map(is_delimited.get, group)) else IGNORE_INDEX
        layers = [_place_layer(annotation, image, size, build_layer) for annotation in group]
        has_bitmaps = any(np.isinf(layer.bounds).any() for layer, _ in layers)
        is_windowed = not has_bitmaps or size[0] * size[1] > MAX_PIXELS
        labels[image] = Label(
            size, partial(_rasterize_window, layers, unannotated_class), is_windowed, unannotated_class
        )

    sentences = [f'Read from {" and ".join(sorted({annotation.format_name for annotation in annotations}))}.']
    for name, index in indices.items():
        if normalize_class_name(name) != normalize_class_name(class_map.get_name(index)):
            sentences.append(f'"{name}" is {class_map.get_name(index)}.')
    if skipped_count := sum(shape.geometry is None for shape in shapes):
        sentences.append(f'Skipped {skipped_count} object(s) with no outline, such as a bare box or a skeleton.')
    return labels, sentences


def _match_class_names(annotations: Sequence[Annotation], class_map: ClassMap) -> dict[str, int]:
    files = {shape.class_name: annotation.file for annotation in annotations for shape in annotation.shapes or ()}
    indices = {name: class_map.match_name(name) for name in files}
    if None in indices.values():
        # As for a class list: an unnamed model takes the names in order, and a two-class model takes any one object.
        name_lists = {tuple(annotation.class_names) for annotation in annotations}
        names = list(name_lists.pop() if len(name_lists) == 1 else ())
        object_names = list(filter(is_object_name, names or files))
        if len(class_map.classes) == 2 and len(object_names) == 1:
            names = [
                next((name for name in files if normalize_class_name(name) == 'background'), 'background'),
                *object_names,
            ]
        indices |= zip(names, class_map.match_name_list(names), strict=True)
    if unknown := [name for name in files if indices[name] is None]:
        descriptions = format_truncated_list(f'"{name}" in {files[name]}' for name in unknown)
        raise InputError(
            f'The model has no class for {descriptions}. Its classes are {class_map.format_classes()}. Map each name '
            f'to one of those, or to null, in a --class-map file such as {{"{unknown[0]}": '
            f'"{class_map.classes[-1]}"}}.'
        )
    return {
        name: IGNORE_INDEX if index in class_map.ignored_classes else index
        for name, index in indices.items()
        if name in files and index is not None
    }


def _delimits_objects(annotation: Annotation, indices: Mapping[str, int]) -> bool:
    """Whether the annotation shows where each object ends. Points, lines and objects without an outline do not."""
    return not annotation.has_void and all(
        is_area(shape.geometry) or (shape.geometry and indices[shape.class_name] == IGNORE_INDEX)
        for shape in annotation.shapes or ()
    )


def _build_layer(indices: Mapping[str, int], annotation: Annotation, crs: CRS | None, size: Size | None) -> _Layer:
    """Return the shapes in the image's ``crs``, or in the pixels of an image of this ``size``."""
    shapes = [(shape.geometry, indices[shape.class_name]) for shape in annotation.shapes or () if shape.geometry]
    geometries = [geometry for geometry, _ in shapes]
    if crs and (shape_crs := get_shape_crs(annotation, compute_shape_bounds(geometries))) and shape_crs != crs:
        geometries = warp.transform_geom(shape_crs, crs, geometries)
    for position, geometry in enumerate(geometries if size else ()):
        if (
            size and isinstance(geometry, dict) and not is_area(geometry)
        ):  # A point on the far edge is in the last pixel.
            points = np.array(geometry['coordinates'])
            geometries[position] = dict(geometry, coordinates=(points - 0.5 * (points == size[::-1])).tolist())
    shapes = [(geometry, index) for geometry, (_, index) in zip(geometries, shapes, strict=True)]
    return _Layer(annotation, shapes, compute_shape_bounds(geometries))


def _place_layer(
    annotation: Annotation, image: Path, size: Size, build_layer: Callable[..., _Layer]
) -> tuple[_Layer, Affine]:
    """Return the annotation's layer, and the transform from the image's pixels to the layer's coordinates."""
    with translate_parse_errors(annotation.file, annotation.format_name):
        if annotation.is_spatial and (grid := read_grid(image)):
            return build_layer(annotation, grid.crs, None), grid.transform
        if annotation.crs or (annotation.is_spatial and is_georeferenced(image)):
            raise InputError(
                f'{annotation.file} has map coordinates, but {image} has no geotransform. Pass a georeferenced image.'
            )
        height, width = annotation.size or size
        return build_layer(annotation, None, (height, width)), Affine.scale(width / size[1], height / size[0])


def _rasterize_window(layers: Sequence[tuple[_Layer, Affine]], unannotated_class: int, window: Window) -> np.ndarray:
    label = np.full((window.height, window.width), unannotated_class, np.uint8)
    for layer, image_transform in layers:
        transform = image_transform * Affine.translation(window.left, window.top)
        shapes = [layer.shapes[i] for i in find_intersections(layer.bounds, compute_bounds(image_transform, window))]
        with translate_parse_errors(layer.annotation.file, layer.annotation.format_name):
            for (is_bitmap, has_area), group in groupby(shapes, lambda s: (isinstance(s[0], Bitmap), is_area(s[0]))):
                if is_bitmap:
                    for bitmap, index in group:
                        assert isinstance(bitmap, Bitmap)
                        _paint_bitmap(label, bitmap, index, transform)
                else:
                    features.rasterize(
                        list(group), out=label, transform=transform * _TIE_BREAK if has_area else transform
                    )
    return label


def _paint_bitmap(label: np.ndarray, bitmap: Bitmap, index: int, transform: Affine) -> None:
    patch = bitmap.decode()
    rows = np.floor((np.arange(label.shape[0]) + 0.5) * transform.e + transform.f).astype(int) - bitmap.top
    columns = np.floor((np.arange(label.shape[1]) + 0.5) * transform.a + transform.c).astype(int) - bitmap.left
    height, width = patch.shape
    row_slice, column_slice = slice(*rows.searchsorted([0, height])), slice(*columns.searchsorted([0, width]))
    covered = patch[_simplify_indices(rows[row_slice])][:, _simplify_indices(columns[column_slice])]
    np.copyto(label[row_slice, column_slice], np.uint8(index), where=covered)


def _simplify_indices(indices: np.ndarray) -> np.ndarray | slice:
    """Return consecutive ``indices`` as a slice, which selects without a copy."""
    return slice(indices[0], indices[-1] + 1) if len(indices) and (np.diff(indices) == 1).all() else indices
