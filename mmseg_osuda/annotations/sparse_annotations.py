"""The user's ground-truth labels for parts of the target images.

A run stores them as a JSON list with an object for each image: its ``img_path``, its ``shape`` as (height, width), its
``points`` as (x, y, class), and its ``mask``: null, or a PNG's path relative to the list's directory. An
optional ``image_digest`` identifies the image's file by its content.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from ..io.image_files import open_image
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.digests import compute_file_digest, compute_settings_digest
from ..utils.files import read_json
from ..utils.placement import Placement


class SparseAnnotations:
    """Points and partial masks, by image path.

    Args:
        entries: The objects of the list.
        load_mask: Returns the (H, W) uint8 mask of an entry that has one.

    Attributes:
        mask_paths: The images that have a mask, and not only points.
    """

    def __init__(self, entries: Sequence[dict], load_mask: Callable[[dict], np.ndarray]) -> None:
        self.entries, self.load_mask = {entry['img_path']: entry for entry in entries}, load_mask
        self.paths = list(self.entries)
        self.mask_paths = [path for path, entry in self.entries.items() if entry['mask']]

    def render_label(self, path: str, size: tuple[int, ...], placement: Placement | None = None) -> np.ndarray:
        """Return an image's uint8 classes in a pipeline output of this ``size``; 255 where it is unannotated."""
        label, placement = np.full(size, IGNORE_INDEX, np.uint8), placement or Placement()
        if (entry := self.entries.get(path)) is None:
            return label
        if entry['mask']:
            mask = self.load_mask(entry)
            annotated = np.nonzero(mask != IGNORE_INDEX)  # Downsampling alone would lose thin strokes.
            label[placement.map_pixel_to_output(annotated, mask.shape, size)] = mask[annotated]
            resized = placement.warp_array(mask, size, IGNORE_INDEX, cv2.INTER_NEAREST_EXACT)
            label = np.where(resized == IGNORE_INDEX, label, resized)
        for x, y, class_index in entry['points']:
            label[placement.map_pixel_to_output((y, x), entry['shape'], size)] = class_index
        return label


class StoredAnnotations(SparseAnnotations):
    """Those in the JSON file ``listing``."""

    def __init__(self, listing: str | Path) -> None:
        self._directory = Path(listing).parent
        super().__init__(read_json(Path(listing)), self._read_mask)

    def _read_mask(self, entry: dict) -> np.ndarray:
        with open_image(self._directory / entry['mask']) as image:
            return np.array(image)

    def compute_digest(self) -> str:
        masks = [compute_file_digest(self._directory / self.entries[path]['mask']) for path in self.mask_paths]
        return compute_settings_digest([self.entries, masks])
