"""Collects the user's answers and target labels as `SparseAnnotations`, and saves them in a run's directory."""

from functools import cache
from pathlib import Path

import numpy as np

from ..annotations.sparse_annotations import SparseAnnotations
from ..inputs.adaptation_inputs import AdaptationInputs
from ..io.image_files import compute_content_digest
from ..io.mask_files import save_mask
from ..utils.digests import compute_file_digest, compute_settings_digest
from ..utils.files import write_json
from ..utils.virtual_paths import get_backing_file


def compute_annotation_digest(inputs: AdaptationInputs) -> str | None:
    if not inputs.annotated_files:
        return None
    root, label_files = inputs.target.root, inputs.target_labels.label_files if inputs.target_labels else []
    points = [(answer.file.relative_to(root).as_posix(), answer.x, answer.y, answer.label) for answer in inputs.answers]
    previous = inputs.target_labels and inputs.target_labels.previous
    previous_digests = [previous.stored.compute_digest()] if previous else []
    return compute_settings_digest([points, list(map(compute_file_digest, label_files)), *previous_digests])


def collect_annotations(inputs: AdaptationInputs) -> SparseAnnotations:
    """Return the annotations of the target images and tiles. Masks are read from the user's files on demand."""
    files = {str(file.absolute()): file for file in inputs.annotated_files}
    has_mask, entries = set(inputs.densely_annotated_files), []
    for path, file in files.items():
        answers = (answer for answer in inputs.answers if answer.file == file and answer.label is not None)
        points = [(answer.x, answer.y, answer.label) for answer in answers]
        entries.append(dict(img_path=path, shape=inputs.target.shapes[file], points=points, mask=file in has_mask))

    def load_mask(entry: dict) -> np.ndarray:
        assert inputs.target_labels is not None
        return inputs.target_labels.load(files[entry['img_path']])

    return SparseAnnotations(entries, load_mask)


def write_annotation_listing(listing: Path, inputs: AdaptationInputs) -> None:
    """Save the annotations as `StoredAnnotations` reads them."""
    annotations, entries = collect_annotations(inputs), []
    compute_digest = cache(lambda file: compute_content_digest([file]))  # A raster has many tiles.
    for index, entry in enumerate(annotations.entries.values()):
        mask_path = f'{listing.stem}/{index:06d}.png' if entry['mask'] else None
        if mask_path:
            save_mask(listing.parent / mask_path, annotations.load_mask(entry), inputs.source_model.classes.palette)
        image_digest = compute_digest(get_backing_file(entry['img_path']))
        entries.append(dict(entry, mask=mask_path, image_digest=image_digest))
    write_json(listing, entries)
