"""The labelled and unlabelled parts of a semi-supervised experiment."""

import random
from typing import Literal

from mmengine.dataset import BaseDataset
from mmseg.registry import DATASETS

from ..utils.errors import InputError, check_choice


@DATASETS.register_module('SeededSplit')
def build_seeded_split(
    dataset: dict, fraction: float, part: Literal['labelled', 'unlabelled'], seed: int = 0
) -> BaseDataset:
    """Build a random ``fraction`` of ``dataset`` (``part='labelled'``), or its complement.

    For the same ``seed``, a smaller fraction is a subset of a larger one.
    """
    check_choice('part', part, ('labelled', 'unlabelled'))
    built_dataset = DATASETS.build(dataset)
    labelled_count = round(fraction * len(built_dataset))
    if not 0 < labelled_count < len(built_dataset):
        raise InputError(
            f'SeededSplit: fraction={fraction} of {len(built_dataset)} images leaves one part empty. '
            'Use a fraction that puts at least one image in each part.'
        )
    # Of Python's random functions, only random() is guaranteed to be reproducible across versions.
    generator = random.Random(seed)
    order = sorted(range(len(built_dataset)), key=lambda _: generator.random())
    built_dataset.get_subset_(sorted(order[:labelled_count] if part == 'labelled' else order[labelled_count:]))
    return built_dataset
