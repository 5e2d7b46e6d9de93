"""The annotations that ``--previous`` takes over from an earlier run, matched to the current images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ..annotations.sparse_annotations import StoredAnnotations
from ..io.image_files import compute_content_digest
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError, format_truncated_list
from ..utils.virtual_paths import Window, parse_tile_path
from .answers import Answer
from .image_set import ImageSet


@dataclass(frozen=True, eq=False)
class PreviousAnnotations:
    """Positions are those in the full image, because the earlier run may have had other tiles.

    Args:
        mask_entries: For each image, the entries of ``stored`` that have a mask, each with its window in the image.
        shapes: The (height, width) of each image.
    """

    stored: StoredAnnotations
    answers: Sequence[Answer]
    mask_entries: dict[Path, list[tuple[Window, dict]]]
    shapes: dict[Path, tuple[int, ...]]

    def read_mask(self, image: Path, window: Window | None) -> np.ndarray:
        """Return the (H, W) uint8 class indices in a ``window`` of ``image``, or in all of it; 255 is unlabelled."""
        window = window or Window(0, 0, *self.shapes[image])
        mask = np.full((window.height, window.width), IGNORE_INDEX, np.uint8)
        for stored_window, entry in self.mask_entries[image]:
            if overlap := window.intersect(stored_window):
                stored_mask = self.stored.load_mask(entry)
                mask[overlap.shift_origin(window).slices] = stored_mask[overlap.shift_origin(stored_window).slices]
        return mask


def _fits_image(window: Window | None, shape: Sequence[int], image_shape: Sequence[int]) -> bool:
    """Whether an entry's tile lies in the image or, if it is not a tile, its ``shape`` is the image's."""
    return window.intersect(Window(0, 0, *image_shape)) == window if window else tuple(shape) == tuple(image_shape)


def read_previous_annotations(listing: Path, images: ImageSet) -> PreviousAnnotations:
    """Read a run's ``listing``. An image is recognised by its name and content, so it may have been moved.

    An entry without a digest is matched by its path.

    Raises:
        InputError: An annotated image is not among ``images``.
    """
    stored, files_by_name = StoredAnnotations(listing), defaultdict(list)
    for file in images.files:
        files_by_name[file.name].append(file)
    compute_digest = cache(lambda file: compute_content_digest([file]))

    def find_image(path: Path, digest: str | None) -> Path | None:
        candidates = sorted(files_by_name[path.name], key=lambda file: file.resolve() != path.resolve())
        if digest is None:
            return next((file for file in candidates if file.resolve() == path.resolve()), None)
        return next((file for file in candidates if compute_digest(file) == digest), None)

    answers, mask_entries, missing_paths = [], defaultdict(list), []
    for stored_path, entry in stored.entries.items():
        path, window = parse_tile_path(stored_path)
        image = find_image(path, entry.get('image_digest'))
        if image is None or not _fits_image(window, entry['shape'], images.shapes[image]):
            missing_paths.append(path)
            continue
        window = window or Window(0, 0, *entry['shape'])
        answers += [Answer(image, window.left + x, window.top + y, label) for x, y, label in entry['points']]
        if entry['mask']:
            mask_entries[image].append((window, entry))
    if missing_paths:
        raise InputError(
            f'The run of --previous has annotations for {format_truncated_list(dict.fromkeys(missing_paths), 3)}, '
            f'which are not in {images.root} or have changed. Restore those images at those paths and include them in '
            "IMAGES, or omit --previous and pass that run's model.pth as CHECKPOINT."
        )
    return PreviousAnnotations(stored, answers, dict(mask_entries), dict(images.shapes))
