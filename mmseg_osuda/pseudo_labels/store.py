"""Pseudo-labels on disk.

``manifest.json`` is written last, so a directory without it is incomplete. It holds the format version, a digest
of all that the labels depend on, the images in order, and the other fields of `PseudoLabelSet`.
The image at index N has the label ``N.png``: a palette PNG of the test pipeline's output size.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor

from ..io.image_files import open_image
from ..io.mask_files import save_mask
from ..migrations import migrate_label_manifest
from ..utils.files import read_json, write_json

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class PseudoLabelSet:
    """The result of pseudo-labelling. Images are identified by their paths.

    Args:
        files: Each image's label. It is empty if there is nothing to train on.
        thresholds: Eq. 2's, for each class.
        class_frequencies: Each class's fraction of the pixels.
        hold_out_paths, training_paths: A near-duplicate of a held-out image is in neither.
        notes, refiner_declined, agreement: As in `Labeller`.
        teachers: The `Teacher`'s candidates.
        statistics: The norm statistics that the student starts with, if any.
        candidate_statistics: The first source model's norm statistics, by index in ``teachers``.
    """

    files: dict[str, Path]
    thresholds: list[float]
    class_frequencies: list[float]
    hold_out_paths: list[str]
    training_paths: list[str]
    notes: list[str]
    refiner_declined: bool
    agreement: list[float]
    teachers: list[dict]
    statistics: dict[str, Tensor]
    candidate_statistics: dict[int, dict[str, Tensor]]

    def read_label(self, image_path: str) -> np.ndarray:
        with open_image(self.files[image_path]) as label:
            return np.array(label)


class PseudoLabelStore:
    """The ``directory`` of the labels that a job with these digests and this ``hold_out_count`` generates."""

    def __init__(
        self, directory: Path, digest: str, hold_out_count: int, encoder_digests: Mapping[str, str | None]
    ) -> None:
        self.directory = directory
        self._header: dict[str, Any] = dict(
            format=_FORMAT_VERSION, digest=digest, hold_out=hold_out_count, encoders=encoder_digests
        )
        self._manifest_path, self._statistics_path = directory / 'manifest.json', directory / 'statistics.safetensors'

    def _get_path(self, index: int, suffix: str = '.png') -> Path:
        return self.directory / f'{index:06d}{suffix}'

    def _read_manifest(self) -> dict:
        return migrate_label_manifest(
            read_json(self._manifest_path), self._header['hold_out'], self._header['encoders']
        )

    def is_complete(self) -> bool:
        if not self._manifest_path.exists() or read_json(self._manifest_path).get('format') != _FORMAT_VERSION:
            return False
        manifest = self._read_manifest()
        is_current = all(manifest[key] == value for key, value in self._header.items())
        return is_current and all(self._get_path(index).exists() for index in range(len(manifest['images'])))

    def read(self) -> PseudoLabelSet:
        manifest = self._read_manifest()
        images, candidate_statistics = manifest['images'], {}
        for index, teacher in enumerate(manifest['teachers']):
            is_initial = teacher['chosen'] and not manifest['agreement']  # Its statistics are the student's.
            if (path := self._statistics_path if is_initial else self._get_candidate_path(index)).exists():
                candidate_statistics[index] = load_file(path)
        return PseudoLabelSet(
            files={image: self._get_path(index) for index, image in enumerate(images)},
            thresholds=manifest['thresholds'],
            class_frequencies=manifest['class_shares'],
            hold_out_paths=[images[index] for index in manifest['held_out']],
            training_paths=[images[index] for index in manifest['trained_on']],
            notes=manifest['notes'],
            refiner_declined=manifest['refiner_declined'],
            agreement=manifest['agreement'],
            teachers=manifest['teachers'],
            statistics=load_file(self._statistics_path) if self._statistics_path.exists() else {},
            candidate_statistics=candidate_statistics,
        )

    def _get_candidate_path(self, index: int) -> Path:
        return self.directory / f'candidate_{index}.safetensors'

    def clear(self) -> None:
        self._manifest_path.unlink(missing_ok=True)
        if self.directory.exists():
            shutil.rmtree(self.directory)
        self.directory.mkdir(parents=True)

    def write_draft(self, index: int, classes: Tensor, confidence_bins: Tensor) -> None:
        """Store an (H, W) prediction until the thresholds, which depend on every image, are known."""
        stacked = torch.cat([classes, confidence_bins]).byte().cpu().numpy()
        self._get_path(index, '.draft').write_bytes(cv2.imencode('.png', stacked)[1])

    def pop_draft(self, index: int) -> tuple[Tensor, Tensor]:
        path = self._get_path(index, '.draft')
        stacked = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        path.unlink()
        classes, confidence_bins = torch.from_numpy(stacked).long().chunk(2)
        return classes, confidence_bins

    def put(self, index: int, label: Tensor, palette: Sequence[Sequence[int]]) -> None:
        save_mask(self._get_path(index), label.byte().numpy(), palette)

    def write_statistics(self, statistics: dict[str, Tensor], candidates: Sequence[dict[str, Tensor]]) -> None:
        paths = [self._statistics_path, *map(self._get_candidate_path, range(len(candidates)))]
        for path, tensors in zip(paths, [statistics, *candidates], strict=True):
            if tensors:
                path.write_bytes(save(tensors))

    def write_manifest(self, **fields: Any) -> None:
        write_json(self._manifest_path, self._header | fields)
