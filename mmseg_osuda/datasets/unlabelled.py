"""Training crops of unlabelled target images, alone or paired with source crops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.dataset import BaseDataset, Compose
from mmseg.registry import DATASETS
from torch.utils.data import Dataset

from ..ops.mean_teacher import compute_rare_class_probabilities
from ..utils.errors import InputError
from ..utils.progress import track_progress
from ..utils.threads import map_in_threads
from .target_images import ImageSource, TargetImages, read_metainfo
from .transforms.label_loading import load_labelled_sample
from .transforms.mixing import Sample

_MAX_CROP_ATTEMPTS = 10


@DATASETS.register_module()
class UnlabelledDataset(Dataset):
    """Target images with a placeholder label, which is 0 at every pixel that holds data, and otherwise 255.

    Args:
        images, load_pipeline, pipeline, metainfo: As in `PseudoLabelDataset`.
    """

    def __init__(
        self,
        images: ImageSource,
        load_pipeline: Sequence[dict] | None = None,
        pipeline: Sequence[dict] = (dict(type='PackSegInputs'),),
        metainfo: dict | None = None,
    ) -> None:
        image_source = DATASETS.build(images) if isinstance(images, dict) else images
        self.metainfo = read_metainfo(image_source, metainfo, type(self).__name__)
        self.images, self.pipeline = TargetImages(image_source, load_pipeline), Compose(pipeline)

    def __len__(self) -> int:
        return len(self.images)

    def get_data_info(self, index: int) -> dict[str, Any]:
        return dict(img_path=self.images.paths[index])

    def __getitem__(self, index: int) -> Sample:
        return self.pipeline(self.images.load_with_placeholder(index))


class SourceClassSampler:
    """DAFormer's rare class sampling: draws a class, the rarer the likelier, and then a source crop that shows it.

    Args:
        temperature: As in `compute_rare_class_probabilities`.
        min_fraction: An image or a crop shows a class if that covers more than this fraction of it.
    """

    def __init__(
        self, dataset: BaseDataset, class_count: int, temperature: float = 0.01, min_fraction: float = 0.0015
    ) -> None:
        def count_pixels(index: int) -> np.ndarray:
            return np.bincount(load_labelled_sample(dataset, index)[1].ravel(), minlength=256)

        histograms = map_in_threads(count_pixels, range(len(dataset)))
        counts = np.stack(list(track_progress(histograms, 'Counting source classes', len(dataset))))
        self._dataset, self._min_fraction = dataset, min_fraction
        self._shows_class = counts[:, :class_count] > min_fraction * counts.sum(1, keepdims=True)
        probabilities = compute_rare_class_probabilities(torch.tensor(counts.sum(0)[:class_count] / 1), temperature)
        self._weights = probabilities.numpy() * self._shows_class.any(0)
        if not self._weights.any():
            raise InputError(f'No class covers {min_fraction} of a source image. Lower min_fraction.')

    def sample_crop(self) -> Sample:
        class_index = np.random.choice(len(self._weights), p=self._weights / self._weights.sum())
        image_index = int(np.random.choice(np.flatnonzero(self._shows_class[:, class_index])))
        for _ in range(_MAX_CROP_ATTEMPTS):
            sample = self._dataset[image_index]
            if (sample['data_samples'].gt_sem_seg.data == class_index).float().mean() > self._min_fraction:
                break
        return sample


@DATASETS.register_module()
class DomainPairDataset(UnlabelledDataset):
    """The training set of a `MeanTeacherAdapter`. A batch of B target crops is preceded by B crops to mix them with.

    Args:
        labelled: The source data set, from which those are drawn. Without it they are other target crops.
        rare_class_sampling: Arguments of `SourceClassSampler`, to draw source crops by class.
    """

    def __init__(self, labelled: dict | None = None, rare_class_sampling: dict | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.labelled, self.sampler = DATASETS.build(labelled) if labelled else None, None
        if self.labelled is not None and rare_class_sampling is not None:
            self.sampler = SourceClassSampler(self.labelled, len(self.metainfo['classes']), **rare_class_sampling)

    def _sample_donor(self) -> Sample:
        dataset = self if self.labelled is None else self.labelled
        sample = self.sampler.sample_crop() if self.sampler else dataset[np.random.randint(len(dataset))]
        sample['data_samples'].set_metainfo(dict(is_source=self.labelled is not None))
        return sample

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        """Return the samples of one batch. Torch's ``DataLoader`` calls this in place of `__getitem__`."""
        return [self._sample_donor() for _ in indices] + [self[index] for index in indices]
