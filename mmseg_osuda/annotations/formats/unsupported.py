"""Recognises formats that are not read, so that messages can name them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from ..export import Export

_FORMATS_BY_SUFFIX = {
    '.shp': 'a Shapefile, which `ogr2ogr` converts to GeoJSON',
    '.gpkg': 'a GeoPackage, which `ogr2ogr` converts to GeoJSON',
    '.kml': 'KML, which `ogr2ogr` converts to GeoJSON',
    '.npy': 'a NumPy array',
    '.npz': 'a NumPy archive',
    '.mat': 'a MATLAB file',
    '.nii': 'NIfTI',
    '.tfrecord': 'TFRecord',
    '.zip': 'an archive, which is read only if its own path is passed',
}
_FORMATS_BY_KEYS = {
    ('format', 'points'): 'a file of answers, which goes to --answers',
    ('imgHeight', 'objects'): 'Cityscapes polygons',
    ('size', 'objects'): 'Supervisely JSON',
    ('_via_img_metadata',): 'a VGG Image Annotator project',
    ('categories', 'items'): 'Datumaro JSON',
}
_YOLO_LINE = re.compile(rb'\d+([ \t]+[-\d.e]+){4}')
_BRUSH_LAYER_NAME = re.compile(r'task-\d+-annotation-\d+-by-.*\.(png|npy)')


def identify_format(file: Path, content: Any, export: Export) -> str | None:
    """Return what ``file`` is, to follow "FILE is". ``content`` is its parsed JSON or XML, if any."""
    if _BRUSH_LAYER_NAME.fullmatch(file.name):
        return 'a Label Studio brush layer, which does not name its image as the JSON export does'
    if isinstance(content, Element):
        is_video = content.tag == 'annotations' and content.find('track') is not None
        if is_video:
            return '"CVAT for video", not "CVAT for images 1.1"'
        return 'Pascal VOC XML' if content.tag == 'annotation' else None
    if isinstance(content, list) and any(isinstance(task, dict) and 'predictions' in task for task in content):
        return 'a list of tasks to import into Label Studio, not its export of submitted annotations'
    if isinstance(content, dict):
        return next((name for keys, name in _FORMATS_BY_KEYS.items() if content.keys() >= set(keys)), None)
    suffix = file.suffix.lower()
    if suffix == '.txt':
        with suppress(OSError), file.open('rb') as stream:
            return 'YOLO' if _YOLO_LINE.match(stream.read(256)) else None
    return None if suffix in export.mask_suffixes else _FORMATS_BY_SUFFIX.get(suffix)
