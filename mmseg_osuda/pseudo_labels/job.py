"""The inputs of pseudo-labelling."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmseg.registry import DATASETS

from ..annotations.sparse_annotations import SparseAnnotations, StoredAnnotations
from ..datasets.pseudo_labelled import PseudoLabelDataset
from ..datasets.target_images import TargetImages
from ..migrations import restore_stored_label_settings, restore_stored_names
from ..models.adapters.base import get_adapter_class
from ..models.adapters.labelling_spec import LabellingSettings, LabellingSpec
from ..models.adapters.self_training import SelfTrainingAdapter
from ..models.builder import get_segmentor_config
from ..models.heads.entropy_fusion import SourceSpec
from ..recipes.overrides import find_registered_types
from ..utils.digests import compute_encoder_digest, compute_file_digest, compute_settings_digest, get_file_signatures
from ..utils.errors import InputError
from .encoders.feature_extractor import EncoderPool, resolve_encoder_config
from .encoders.hub import DEFAULT_ENCODER, PREPROCESSOR_FILE_NAME


@dataclass(frozen=True)
class LabellingJob:
    """What is labelled, and by which models.

    Args:
        metainfo: ``classes`` and ``palette``.
        labelled_source: Source images with ground-truth labels.
        annotations: The user's, for parts of ``images``.
        hold_out_count: How many of ``images`` are labelled but not trained on.
    """

    spec: LabellingSpec
    images: TargetImages
    metainfo: Mapping[str, Any]
    labelled_source: BaseDataset | None = None
    annotations: SparseAnnotations | None = None
    hold_out_count: int = 0

    @classmethod
    def from_dataset(cls, spec: LabellingSpec, dataset: PseudoLabelDataset) -> 'LabellingJob':
        return cls(spec, dataset.images, dataset.metainfo, dataset.labelled, dataset.annotations, dataset.hold_out)

    @property
    def settings(self) -> LabellingSettings:
        return self.spec.settings

    @property
    def classes(self) -> list[str]:
        return list(self.metainfo['classes'])

    @cached_property
    def sources(self) -> list[SourceSpec]:
        sources = [SourceSpec(**entry) for entry in self.spec.sources]
        for source in sources:
            if not Path(source.checkpoint).expanduser().is_file():
                raise InputError(f'{source.checkpoint} does not exist. Give the path of a source checkpoint file.')
        return sources

    @cached_property
    def encoders(self) -> EncoderPool:
        return EncoderPool(next(iter(self.spec.encoders), DEFAULT_ENCODER), self.settings.amp)

    def compute_encoder_digests(self) -> dict[str, str | None]:
        """Return each encoder directory's digest and each encoder class's revision, which `compute_digest` omits."""
        digests: dict[str, str | None] = {}
        for config in map(resolve_encoder_config, self.spec.encoders):
            if (name := config.get('name')) and (digest := compute_encoder_digest(name)):
                path = Path(name, PREPROCESSOR_FILE_NAME).expanduser()
                digests |= {name: digest, str(path): compute_file_digest(path) if path.exists() else None}
            for encoder_class in find_registered_types(config['type']):
                if revision := getattr(encoder_class, 'revision', None):
                    digests[encoder_class.__name__] = str(revision)
        return digests

    def compute_digest(self) -> str:
        """Return a digest of everything else that the labels depend on."""
        models = [(source.model, source.classes, compute_file_digest(source.checkpoint)) for source in self.sources]
        paths, spec = list(self.images.paths), self.spec
        if spec.refiner and self.labelled_source is not None:
            infos = map(self.labelled_source.get_data_info, range(len(self.labelled_source)))
            paths += [info[key] for info in infos for key in ('img_path', 'seg_map_path')]
        settings = restore_stored_label_settings(asdict(self.settings))
        refiners = spec.refiners if spec.more_refiners else spec.refiner
        annotations = [self.annotations.compute_digest()] if isinstance(self.annotations, StoredAnnotations) else []
        files, transforms = get_file_signatures(paths, include_mtime=True), restore_stored_names(self.images.transforms)
        return compute_settings_digest([models, self.classes, files, transforms, settings, refiners, *annotations])


def build_pseudo_label_dataset(dataset: Any) -> PseudoLabelDataset:
    """Return a train loader's data set, given it or its config."""
    dataset = DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
    if not isinstance(dataset, PseudoLabelDataset):
        raise InputError('SelfTrainingAdapter trains on a PseudoLabelDataset. Make train_dataloader.dataset one.')
    return dataset


def uses_pseudo_labels(config: Config) -> bool:
    return issubclass(get_adapter_class(config.model), SelfTrainingAdapter)


def read_labelling_job(config: Config) -> LabellingJob | None:
    """Return the job that training with ``config`` would start with, if its adapter trains on pseudo-labels."""
    if not uses_pseudo_labels(config):
        return None
    spec = LabellingSpec.from_arguments(**config.model)
    spec = spec.with_default_source(get_segmentor_config(config), config.get('load_from'))
    return LabellingJob.from_dataset(spec, build_pseudo_label_dataset(config.train_dataloader.dataset))
