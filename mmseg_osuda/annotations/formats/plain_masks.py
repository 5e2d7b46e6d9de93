"""Mask files in no tool's layout, which are named after their images."""

from ..annotation import Annotation
from ..export import JPEG_SUFFIXES, Export, is_exported_image

FORMAT_NAME = 'masks'


def find_masks(export: Export) -> list[Annotation]:
    """Find the unclaimed raster files that are not images, and that end in any ``--label-suffix``."""
    image_names = {path.name for annotation in export.annotations for path in annotation.image_paths}
    files = [
        file
        for file in export.list_unclaimed_files(export.mask_suffixes)
        if export.has_label_suffix(file)
        and file.name not in image_names
        and file not in export.unsupported_files
        and not export.is_image(export, file)
    ]
    masks = [file for file in files if not is_exported_image(file.relative_to(export.root))]
    if export.annotations or export.unsupported_files:  # Beside other labels, a JPEG is an image or a preview.
        lossless_masks = [file for file in masks if file.suffix.lower() not in JPEG_SUFFIXES]
        return export.make_mask_annotations(lossless_masks if not export.options.label_format else masks, FORMAT_NAME)
    return export.make_mask_annotations(masks or files, FORMAT_NAME)
