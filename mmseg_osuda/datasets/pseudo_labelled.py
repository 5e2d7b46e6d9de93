"""Target images with their stored pseudo-labels."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from mmengine.dataset import Compose
from mmseg.registry import DATASETS
from torch.utils.data import Dataset

from ..annotations.sparse_annotations import StoredAnnotations
from ..utils.errors import InputError, check_choice
from ..utils.sampling import select_evenly_spaced_indices
from ..utils.threads import map_in_threads
from .target_images import ImageSource, TargetImages, read_metainfo
from .transforms import mixing
from .transforms.label_loading import load_unaugmented_sample

# Rare classes are pasted from at most this many images, whose labels are counted at start-up.
_MAX_PASTE_IMAGES = 256
# A training sample mixes three images, so decoding them would limit a GPU.
_MAX_CACHED_BYTES = 1 << 30
# The probability that a target sample is taken from the images with mask annotations, if there are any.
_ANNOTATED_PROBABILITY = 0.2


@DATASETS.register_module()
class PseudoLabelDataset(Dataset):
    """The training set of a `SelfTrainingAdapter`.

    Args:
        images: The target images. From a data set, only the image paths and the classes are used.
        load_pipeline: A test pipeline. Pseudo-labels are computed on its output.
        pipeline: Augmentation of an image with its pseudo-label, ending in ``PackSegInputs``.
        collage: Replace each sample's right half with that of a random sample (appendix B).
        metainfo: ``classes`` and ``palette``; by default those of the ``images`` data set.
        labelled: A labelled data set with the same classes, to train on as well.
        labelled_share: The probability that a sample, or half a collage, comes from ``labelled``.
        hold_out: The number of images that are pseudo-labelled but excluded from training, to validate the result.
        paste: Copy one rare class onto each sample, ``'in_place'`` or ``'shifted'`` horizontally.
        paste_labelled: Copy that class from ``labelled``, not from a target image.
        restyle: Move the colour statistics of ``labelled`` samples towards those of a target image.
        known: The path of the `StoredAnnotations` listing for a subset of the images.
    """

    def __init__(
        self,
        images: ImageSource,
        load_pipeline: Sequence[dict] | None = None,
        pipeline: Sequence[dict] = (dict(type='PackSegInputs'),),
        collage: bool = True,
        metainfo: dict | None = None,
        labelled: dict | None = None,
        labelled_share: float = 0.5,
        hold_out: int = 0,
        paste: Literal['none', 'in_place', 'shifted'] = 'none',
        paste_labelled: bool = False,
        restyle: bool = False,
        known: str | None = None,
    ) -> None:
        check_choice('paste', paste, ('none', 'in_place', 'shifted'))
        image_source = DATASETS.build(images) if isinstance(images, dict) else images
        self.metainfo = read_metainfo(image_source, metainfo, type(self).__name__)
        self.images = TargetImages(image_source, load_pipeline, len(self.metainfo['classes']))
        self.hold_out = min(hold_out, len(self.images) - 1)
        self.image_indices = list(range(len(self.images)))
        self.pipeline = Compose(pipeline)
        self.collage = collage
        self.labelled = DATASETS.build(labelled) if labelled else None
        self.labelled_probability = labelled_share
        self.paste, self.paste_labelled, self.match_colours = paste, paste_labelled and bool(labelled), restyle
        self.annotations = StoredAnnotations(known) if known else None
        self.annotated_indices: list[int] = []
        self._cached_samples: list[tuple[dict, np.ndarray]] = []
        self.read_label: Callable[[str], np.ndarray] | None = None
        self.rare_class_sampler: mixing.RareClassSampler | None = None

    def attach_labels(
        self, read_label: Callable[[str], np.ndarray], training_paths: Sequence[str]
    ) -> 'PseudoLabelDataset':
        """Return a copy that trains on ``training_paths``. ``read_label`` maps an image path to its (H, W) label."""
        dataset, index_by_path = copy.copy(self), {path: index for index, path in enumerate(self.images.paths)}
        dataset.read_label, dataset.image_indices = read_label, [index_by_path[path] for path in training_paths]
        annotated_paths = set(self.annotations.mask_paths if self.annotations else ())
        dataset.annotated_indices = [index for index, path in enumerate(training_paths) if path in annotated_paths]
        dataset._cached_samples = dataset._load_leading_images(training_paths)
        if self.paste == 'none':
            return dataset
        image_count, read_paste_label = len(training_paths), lambda index: read_label(training_paths[index])
        if (labelled := self.labelled) is not None and self.paste_labelled:
            image_count, read_paste_label = len(labelled), lambda index: load_unaugmented_sample(labelled, index)[1]
        indices = select_evenly_spaced_indices(image_count, _MAX_PASTE_IMAGES)
        dataset.rare_class_sampler = mixing.RareClassSampler(read_paste_label, indices, len(self.metainfo['classes']))
        return dataset

    def _load_leading_images(self, paths: Sequence[str]) -> list[tuple[dict, np.ndarray]]:
        """Return the first images, up to `_MAX_CACHED_BYTES`, with their labels. Forked workers share their memory."""
        assert self.read_label is not None
        pairs, byte_count = [], 0
        loaded = self.images.select_paths(paths).iterate_loaded()
        for results, label in zip(loaded, map_in_threads(self.read_label, paths), strict=True):
            results.pop('photo', None)
            byte_count += label.nbytes + sum(value.nbytes for value in results.values() if type(value) is np.ndarray)
            if byte_count > _MAX_CACHED_BYTES:
                break
            pairs.append((results, label))
        return pairs

    def __len__(self) -> int:
        return len(self.image_indices)

    def get_data_info(self, index: int) -> dict[str, Any]:
        return dict(img_path=self.images.paths[self.image_indices[index]])

    def __getitem__(self, index: int) -> mixing.Sample:
        sample = self._load_random_domain_sample(index)
        if self.collage:
            other_index = (index + np.random.randint(1, max(len(self), 2))) % len(self)
            mixing.apply_collage(sample, self._load_random_domain_sample(other_index))
        if self.rare_class_sampler and self.rare_class_sampler.classes:
            class_index, other_index = self.rare_class_sampler.sample_class_and_image()
            load_sample = self._load_source_sample if self.paste_labelled else self._load_target_sample
            mixing.paste_class(sample, load_sample(other_index), class_index, self.paste == 'shifted')
        return sample

    def _load_random_domain_sample(self, index: int) -> mixing.Sample:
        if self.labelled is not None and np.random.rand() < self.labelled_probability:
            return self._load_source_sample(np.random.randint(len(self.labelled)))
        if self.annotated_indices and np.random.rand() < _ANNOTATED_PROBABILITY:
            index = np.random.choice(self.annotated_indices)
        return self._load_target_sample(index)

    def _load_source_sample(self, index: int) -> mixing.Sample:
        assert self.labelled is not None
        sample = self.labelled[index]
        if self.match_colours:
            mixing.match_colour_statistics(sample, self.images[np.random.choice(self.image_indices)].inputs)
        return sample

    def _load_target_sample(self, index: int) -> mixing.Sample:
        if self.read_label is None:
            raise InputError('PseudoLabelDataset has no labels. Use it with a SelfTrainingAdapter as the model.')
        if index < len(self._cached_samples):
            results, label = copy.deepcopy(self._cached_samples[index])  # A transform may work in place.
        else:
            image_index = self.image_indices[index]
            results, label = self.images.load(image_index), self.read_label(self.images.paths[image_index])
        if label.shape != (size := results['img'].shape[:2]):
            raise InputError(
                f'{results["img_path"]} has changed size since it was labelled, from {label.shape} to {size}. '
                'Run the command again.'
            )
        return self.pipeline(dict(results, gt_seg_map=label, seg_fields=['gt_seg_map']))
