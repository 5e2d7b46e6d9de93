"""The output directory of `predict` and `label`, whose masks a user may have corrected."""

from pathlib import Path

from ...io.image_files import is_output_directory
from ..annotation import Annotation
from ..export import Export

FORMAT_NAME = 'predicted masks'
_PREVIEW_DIRECTORIES = ('overlays', 'confidence', 'label-studio')


def _is_mask_directory(path: Path) -> bool:
    return path.name == 'masks' and (is_output_directory(path.parent) or path.with_name('overlays').is_dir())


def find_masks(export: Export) -> list[Annotation]:
    return export.find_layout_masks(FORMAT_NAME, _is_mask_directory, _PREVIEW_DIRECTORIES)
