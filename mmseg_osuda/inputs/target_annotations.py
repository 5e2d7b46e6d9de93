"""The labels of ``--target-labels``, which cover a few of the target images, fully or in part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..annotations.label_set import LabelSet
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import format_truncated_list
from ..utils.logger import logger
from ..utils.virtual_paths import Window, make_tile_path, split_tile_path
from .answers import Answer
from .image_set import ImageSet
from .previous_annotations import PreviousAnnotations


@dataclass(frozen=True, eq=False)
class TargetAnnotations:
    """The union of the label sets. Where several label one pixel, the last wins, and all win over ``previous``."""

    label_sets: Sequence[LabelSet]
    previous: PreviousAnnotations | None = None

    @cached_property
    def files(self) -> list[Path]:
        """The images that have a labelled pixel."""
        files = [file for label_set in self.label_sets for file in label_set.labels]
        return list(dict.fromkeys([*(self.previous.mask_entries if self.previous else ()), *files]))

    @property
    def label_files(self) -> list[Path]:
        return [file for label_set in self.label_sets for file in label_set.export.list_label_files()]

    def load(self, file: Path) -> np.ndarray:
        """Return the (H, W) uint8 class indices of an image or a tile, at its displayed size; 255 is unlabelled."""
        image, window = split_tile_path(file)
        previous = self.previous
        labels = [previous.read_mask(image, window)] if previous and image in previous.mask_entries else []
        labels += (
            label_set.read(image, window or Window(0, 0, *label_set.image_sizes[image]))
            for label_set in self.label_sets
            if image in label_set.labels
        )
        merged, *later_labels = labels
        for label in later_labels:
            merged = np.where(label == IGNORE_INDEX, merged, label)
        return merged

    def _overrides_answer(self, answer: Answer) -> bool:
        """Whether a new label gives the pixel of ``answer`` another class."""
        if not any(answer.file in label_set.labels for label_set in self.label_sets):
            return False
        pixel = make_tile_path(answer.file, Window(answer.y, answer.x, 1, 1))
        return TargetAnnotations(self.label_sets).load(pixel)[0, 0] not in (answer.label, IGNORE_INDEX)

    @cached_property
    def _overridden_answers(self) -> set[Answer]:
        return set(filter(self._overrides_answer, self.previous.answers if self.previous else ()))

    def list_previous_answers(self) -> list[Answer]:
        """Return the previous run's answers that no new label overrides."""
        answers = self.previous.answers if self.previous else ()
        return [answer for answer in answers if answer not in self._overridden_answers]

    def log_overrides(self, images: ImageSet) -> None:
        """Warn about the images in which a new label changes an annotation of the previous run."""
        if (previous := self.previous) is None:
            return
        changed = {answer.file for answer in self._overridden_answers}
        for file in previous.mask_entries:
            for tile in images.list_tiles(file):
                mask = previous.read_mask(*split_tile_path(tile))
                if ((mask != IGNORE_INDEX) & (mask != self.load(tile))).any():
                    changed.add(file)
        if changed:
            logger.warning(
                f'Warning: --target-labels changes annotations of the previous run in '
                f'{format_truncated_list(sorted(changed))}. Remove any unchecked pre-labels from the export.'
            )

    def list_annotated_tiles(self, images: ImageSet) -> list[Path]:
        """Return `files`, with the tiles that have a labelled pixel in place of each large image."""
        return [
            tile
            for file in self.files
            for tile in images.list_tiles(file)
            if tile == file or (self.load(tile) != IGNORE_INDEX).any()
        ]
