"""Roboflow: its names for exported images, and its ``png-mask-semantic`` layout. `coco` reads its COCO export."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ..annotation import Annotation
from ..export import Export

FORMAT_NAME = 'Roboflow masks'
_EXPORTED_NAME = re.compile(
    r'(?P<stem>.+?)(?:_(?P<suffix>jpe?g|png|tiff?|bmp|webp))?\.rf\.[0-9a-z]+(?:\.\w+)?', re.IGNORECASE
)
_MASK_NAME = re.compile(r'(.+\.rf\.[0-9a-z]+)_mask\.png', re.IGNORECASE)


def list_original_paths(path: Path) -> list[Path]:
    """Roboflow exports ``a.png`` as ``a_png.rf.HASH.jpg``."""
    match = _EXPORTED_NAME.fullmatch(path.name)
    return [Path(f'{match["stem"]}.{match["suffix"] or "jpg"}')] if match else []


def find_masks(export: Export) -> list[Annotation]:
    """Find each ``NAME_mask.png``. It lies in one directory with ``NAME.jpg`` and ``_classes.csv``."""
    stems = {
        file: match[1] for file in export.list_unclaimed_files(['.png']) if (match := _MASK_NAME.fullmatch(file.name))
    }
    annotations = []
    for annotation in export.make_mask_annotations(list(stems), FORMAT_NAME):
        path = Path(os.path.abspath(annotation.file)).with_name(f'{stems[annotation.file]}.jpg')
        annotations.append(replace(annotation, image_paths=[path, *list_original_paths(path)]))
    return annotations
