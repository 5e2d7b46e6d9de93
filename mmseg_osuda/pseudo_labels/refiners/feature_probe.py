"""Refines pseudo-labels with a linear probe on a pretrained encoder. This is not part of either paper."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dataset import BaseDataset
from mmengine.device import get_device
from mmengine.dist import broadcast
from mmseg.registry import MODELS
from torch import Tensor

from ...datasets.image_batch import ImageBatch
from ...datasets.transforms.label_loading import load_unaugmented_sample
from ...evaluation.iou import count_intersection_and_union
from ...evaluation.view_consistency import WEAK_CLASS_SCORE
from ...ops import linear_probe as ops
from ...utils.batching import iterate_batches
from ...utils.devices import move_to_device
from ...utils.errors import format_truncated_list
from ...utils.progress import track_progress
from ...utils.sampling import select_evenly_spaced_indices
from ...utils.sharding import gather_shards, select_shard
from ...utils.threads import map_in_threads
from ..encoders.feature_extractor import EncoderSpec, FeatureExtractor
from ..encoders.hub import DEFAULT_ENCODER
from .base_refiner import RefinerInputs, RefinerResult

# A class is too thin for the token grid if pooling its label to the grid and upsampling it again leaves a lower IoU.
_MIN_ROUND_TRIP_IOU = 0.5
# The features do not separate the classes if the probe's mean recall of its own training targets is lower.
_MIN_RECALL = 0.5
# Fewer target images hold too few of the classes to fit a second probe to.
_MIN_IMAGES_FOR_SECOND_ROUND = 8
_MIN_PROBABILITY = 1e-12


def _count_round_trip(label: Tensor, grid: tuple[int, int], num_classes: int) -> Tensor:
    """Return the (2, K) intersection and union of an (H, W) ``label`` with itself after pooling to ``grid``."""
    fractions = ops.compute_class_fractions(label, grid, num_classes)
    restored = ops.upsample_grid(fractions[None], label.shape)[0].max(0).indices
    return count_intersection_and_union(restored, label, num_classes, 'A label')


def _find_too_thin_classes(counts: Sequence[Tensor]) -> Tensor:
    intersection, union = torch.stack(counts).sum(0)
    return intersection < _MIN_ROUND_TRIP_IOU * union


def _compute_mean_recall(probe: ops.LinearProbe, features: Tensor, targets: Tensor, is_counted: Tensor) -> Tensor:
    correct = F.one_hot(probe.compute_logits(features).argmax(1), len(is_counted)) * targets
    recall = (correct.sum(0) / targets.sum(0))[is_counted].nanmean()
    broadcast(recall)
    return recall


@MODELS.register_module()
@dataclass(frozen=True)
class FeatureProbeRefiner:
    """Relabels the target with a linear probe on a frozen encoder's features.

    The probe is fitted to labelled source images if there are any, and then to those with its own confident labels
    of the target; otherwise to the teacher's confident predictions.

    Args:
        encoder: A DINOv2's hub name or directory, or the config of a registered encoder.
        fit_images: How many images of each domain it is fitted on. Their features stay in memory.
        l2, balance, common_share: As in `fit_probe`, where the last is ``max_frequency``.
        rarity_power: As in `compute_rarity_weights`. The teacher's probabilities are multiplied by those first.
        confident_share: The fraction of each class's predictions that is fitted to.
        teacher_power: The result is the probe's probabilities times the teacher's to this power.
        teacher_weight: Given source labels, the teacher's confident predictions are fitted to as well, with
            this weight. They show the classes' appearance in the target.
        second_round: Whether to refit with the target after fitting on source labels.
        follow_edges: Upsample with a guided filter, not bilinearly.
    """

    encoder: EncoderSpec = DEFAULT_ENCODER
    fit_images: int = 48
    l2: float = 0.1
    balance: float = 0.75
    common_share: float = 1.0
    rarity_power: float = 0.0
    confident_share: float = 0.75
    teacher_power: float = 0.15
    teacher_weight: float = 0.0
    second_round: bool = True
    follow_edges: bool = True

    @torch.no_grad()
    def fit(self, inputs: RefinerInputs) -> RefinerResult:
        extractor, images = (
            inputs.encoders.get_extractor(self.encoder),
            inputs.images.select_evenly_spaced(self.fit_images),
        )
        compute_grid, class_count, source = extractor.encoder.compute_grid, len(inputs.classes), inputs.labelled_source
        device = torch.device(get_device())

        def pool_predictions(batch: ImageBatch) -> Iterator[tuple[Tensor, Tensor, int]]:
            grid = compute_grid(batch.size, batch.size.numel())
            for probs in inputs.predict(batch).split(1):
                counts = _count_round_trip(probs[0].max(0).indices, grid, class_count)
                yield ops.pool_to_tokens(probs, grid), counts, batch.size.numel()

        pooled = images.map_batches(pool_predictions, 'Predicting for the refiner')
        token_probs, counts, (*_, label_pixels) = zip(*pooled, strict=True)
        is_thin = _find_too_thin_classes(counts)
        if source is not None and is_thin.any():  # The shift may have left only speckles of a class that is not thin.
            indices, pairs = self._load_source_shard(source)
            source_counts = [
                _count_round_trip(label, compute_grid(label.shape, label_pixels), class_count) for _, label in pairs
            ]
            is_thin &= _find_too_thin_classes(gather_shards(indices, source_counts))
        is_thin = is_thin.to(device)
        if (~is_thin).sum() < 2:
            return RefinerResult(
                None, ["The classes are too thin for the encoder's grid, so the labels were not refined."]
            )

        features = images.map_batches(extractor.extract_batch, 'Encoding target images')
        encoded = {path: values.to(device) for path, values in zip(images.paths, features, strict=True)}
        teacher_probs = torch.cat(token_probs).to(device)
        rarity = ops.compute_rarity_weights(teacher_probs, self.rarity_power)
        broadcast(rarity)
        source_examples = None if source is None else self._encode_source(extractor, source, label_pixels, class_count)
        probe = self._fit_probe(encoded, ops.reweight_probabilities(teacher_probs, rarity), source_examples, is_thin)
        if probe is None:
            note = "The encoder's features do not tell these classes apart, so the labels were not refined."
            return RefinerResult(None, [note])
        notes, weakness = [], None
        if names := format_truncated_list(compress(inputs.classes, is_thin.tolist())):
            notes.append(f"Too thin for the encoder's grid, so labelled by the source model: {names}.")
        if (consistency := inputs.class_consistency) is not None:
            weakness = ((100 - consistency) / (100 - WEAK_CLASS_SCORE)).clamp(max=1).to(rarity)
        return RefinerResult(_ProbeRefinement(self, extractor, probe, rarity, is_thin, encoded, weakness), notes)

    def _fit_probe(
        self,
        encoded: Mapping[str, Tensor],
        teacher_probs: Tensor,
        source_examples: tuple[Tensor, Tensor] | None,
        is_thin: Tensor,
    ) -> ops.LinearProbe | None:
        """Return the probe, or ``None`` if its recall is too low.

        Args:
            encoded, teacher_probs: Each target image's (h, w, C) features, and the (N, K) probabilities of all tokens.
            source_examples: The source's (M, C) features and (M, K) class fractions.
        """
        fit = partial(ops.fit_probe, l2=self.l2, balance=self.balance, max_frequency=self.common_share)
        target_features = torch.cat([features.flatten(0, 1) for features in encoded.values()])
        confident = ops.select_confident_targets(teacher_probs, self.confident_share)
        features, targets = source_examples or (target_features, confident)
        if source_examples:
            all_features = torch.cat([features, target_features])
            probe = fit(all_features, torch.cat([targets, self.teacher_weight * confident]))
        else:
            probe = fit(features, targets)
        if not _compute_mean_recall(probe, features, targets, ~is_thin) >= _MIN_RECALL:
            return None
        if source_examples and self.second_round and len(encoded) >= _MIN_IMAGES_FOR_SECOND_ROUND:
            probs = self.add_teacher_prior(probe.compute_logits(target_features), teacher_probs).softmax(1)
            probe = fit(all_features, torch.cat([targets, ops.select_confident_targets(probs, self.confident_share)]))
        for tensor in probe:  # Every rank has fitted one, but a GPU's sums are not deterministic.
            broadcast(tensor)
        return probe

    def add_teacher_prior(self, logits: Tensor, teacher_probs: Tensor) -> Tensor:
        return logits + self.teacher_power * teacher_probs.clamp_min(_MIN_PROBABILITY).log()

    def _load_source_shard(self, source: BaseDataset) -> tuple[list[int], Iterator[tuple[np.ndarray, Tensor]]]:
        """Return the indices of this rank's source images, and those images with their labels, unaugmented."""
        indices = select_shard(select_evenly_spaced_indices(len(source), self.fit_images))
        pairs = map_in_threads(partial(load_unaugmented_sample, source), indices)
        pairs = track_progress(pairs, 'Reading source images', len(indices))
        return indices, ((image, torch.from_numpy(label)) for image, label in pairs)

    def _encode_source(
        self, extractor: FeatureExtractor, source: BaseDataset, label_pixels: int, num_classes: int
    ) -> tuple[Tensor, Tensor]:
        """Return the (M, C) features and the (M, K) class fractions of the source images' tokens."""
        (indices, pairs), examples = self._load_source_shard(source), []
        for batch in iterate_batches(pairs, lambda pair: pair[0][..., 0]):
            images, labels = zip(*batch, strict=True)
            grid = extractor.encoder.compute_grid(images[0].shape, label_pixels)
            for features, label in zip(extractor.extract(images, grid), labels, strict=True):
                fractions = ops.compute_class_fractions(move_to_device(label, features.device), grid, num_classes)
                examples.append((features.flatten(0, 1), fractions.flatten(0, 1)))
        all_features, all_fractions = zip(*gather_shards(indices, examples), strict=True)
        return torch.cat(all_features).to(get_device()), torch.cat(all_fractions).to(get_device())


@dataclass(frozen=True)
class _ProbeRefinement:
    """The fitted `FeatureProbeRefiner`.

    Args:
        is_thin: (K,) marks the classes that are left to the teacher.
        encoded: The features of the images that it was fitted on, by path.
        weakness: As in `mix_by_weakness`. Without it, every class is refined in full.
    """

    settings: FeatureProbeRefiner
    extractor: FeatureExtractor
    probe: ops.LinearProbe
    rarity: Tensor
    is_thin: Tensor
    encoded: Mapping[str, Tensor]
    weakness: Tensor | None

    @torch.no_grad()
    def __call__(self, batch: ImageBatch, probs: Tensor) -> Tensor:
        features = dict(self.encoded)
        if missing := ImageBatch([sample for sample in batch.samples if sample.path not in features]):
            features.update(zip(missing.paths, self.extractor.extract_batch(missing), strict=True))
        logits = self.probe.compute_logits(torch.stack([features[path] for path in batch.paths]))
        if self.settings.follow_edges:
            logits = ops.upsample_guided_probabilities(logits, batch.compute_intensities(probs.device)).log()
        else:
            logits = ops.upsample_grid(logits, batch.size)
        is_thin, reweighted = self.is_thin[:, None, None], ops.reweight_probabilities(probs, self.rarity)
        refined = self.settings.add_teacher_prior(logits, reweighted).masked_fill(is_thin, -math.inf).softmax(1)
        refined = torch.where(is_thin, reweighted, refined * (reweighted * ~is_thin).sum(1, keepdim=True))
        return refined if self.weakness is None else ops.mix_by_weakness(probs, refined, self.weakness)
