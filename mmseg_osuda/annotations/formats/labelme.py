"""LabelMe: one JSON file for each image, or the directory that ``labelme_export_json`` makes of one."""

import base64
import io
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..annotation import Annotation, Shape, parse_path, parse_size
from ..export import Export
from ..geometry import Bitmap, Geometry, make_box, make_ellipse, make_points, make_polygon, parse_points

FORMAT_NAME = 'LabelMe JSON'


def read_document(file: Path, content: Any, export: Export) -> list[Annotation] | None:
    if not isinstance(content, dict) or 'shapes' not in content:
        return None
    # The file's own name still matches after it and its image are renamed together.
    paths = [file.parent / parse_path(content['imagePath'])] if content.get('imagePath') else []
    paths = [Path(os.path.abspath(path)) for path in (*paths, file.with_suffix(''))]
    shapes = [Shape(str(shape['label']), _parse_geometry(shape)) for shape in content['shapes']]
    size = parse_size(content.get('imageHeight'), content.get('imageWidth'))
    return [Annotation(file, FORMAT_NAME, paths, shapes, size)]


def _parse_geometry(shape: Mapping[str, Any]) -> Geometry | None:
    shape_type, points = shape.get('shape_type') or 'polygon', parse_points(shape['points'])
    if shape_type == 'rectangle' and len(points) == 2:
        return make_box(points)
    if shape_type in ('polygon', 'rectangle', 'oriented_rectangle'):
        return make_polygon(points)
    if shape_type == 'circle':
        centre, rim_point = points
        return make_ellipse(centre, np.linalg.norm(rim_point - centre).repeat(2))
    if shape_type in ('line', 'linestrip', 'point'):
        return make_points(points, is_line=shape_type != 'point')
    if shape_type == 'mask':
        left, top = points[0].round().astype(int).tolist()
        return Bitmap(partial(_decode_png, base64.b64decode(shape['mask'])), left, top)
    return None


def _decode_png(data: bytes) -> np.ndarray:
    with Image.open(io.BytesIO(data)) as image:
        return np.asarray(image) > 0


def find_masks(export: Export) -> list[Annotation]:
    """Find each ``NAME_json/label.png``, whose ids are those of the ``label_names.txt`` beside it."""
    annotations = []
    for file in export.list_unclaimed_files(['.png']):
        if file.name == 'label.png' and (class_list := file.with_name('label_names.txt')).is_file():
            export.claim_files(filter(Path.is_file, map(file.with_name, ['img.png', 'label_viz.png'])))
            image_path = Path(os.path.abspath(file.parent).removesuffix('_json'))
            annotations.append(Annotation(file, 'LabelMe masks', [image_path], class_list=class_list))
    return annotations
