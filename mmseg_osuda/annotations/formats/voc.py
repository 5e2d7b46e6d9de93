"""The Pascal VOC layout for masks, as CVAT's "Segmentation mask 1.1" and LabelMe's ``labelme2voc.py`` write it."""

from ..annotation import Annotation
from ..export import Export

FORMAT_NAME = 'VOC masks'
_PREVIEW_DIRECTORIES = ('SegmentationObject', 'SegmentationClassVisualization', 'SegmentationObjectVisualization')


def find_masks(export: Export) -> list[Annotation]:
    mask_directories = ('SegmentationClass', 'SegmentationClassPNG')
    return export.find_layout_masks(FORMAT_NAME, lambda path: path.name in mask_directories, _PREVIEW_DIRECTORIES)
