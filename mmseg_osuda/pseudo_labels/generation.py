"""Labels the target images once, before the student trains. The images are sharded over the ranks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.device import get_device
from mmengine.dist import all_reduce, barrier, broadcast_object_list, is_main_process
from torch import Tensor

from ..datasets.image_batch import ImageBatch, ImageSample
from ..inference.prediction import compute_upsampled_argmax
from ..models.layers.norm_layers import copy_statistics
from ..ops import thresholds as ops
from ..ops.cross_entropy import IGNORE_INDEX
from ..utils.errors import InputError
from ..utils.sharding import gather_shards
from ..utils.threads import map_in_threads
from .encoders.disk_cache import use_feature_cache
from .hold_out import ImageDescriptor, describe_image, split_hold_out
from .job import LabellingJob
from .labeller import Labeller, fit_labeller
from .source_ranking import select_initial_source
from .store import PseudoLabelSet, PseudoLabelStore
from .teacher import Teacher, build_teacher


def generate_pseudo_labels(job: LabellingJob, work_dir: str | Path, teacher: Teacher | None = None) -> PseudoLabelSet:
    """Return the labels in ``work_dir``, which are generated first unless they are still valid.

    Args:
        teacher: The job's, if the caller has built it. Otherwise it is freed before the student trains.
    """
    if len(job.classes) > IGNORE_INDEX:
        raise InputError(f'The data set has {len(job.classes)} classes. Labels are 8-bit, which allows {IGNORE_INDEX}.')
    directory = Path(work_dir, 'pseudo_labels')
    store = PseudoLabelStore(directory, job.compute_digest(), job.hold_out_count, job.compute_encoder_digests())
    is_complete = [is_main_process() and store.is_complete()]
    broadcast_object_list(is_complete)
    if not is_complete[0]:
        if is_main_process():
            store.clear()
        barrier()
        with use_feature_cache(Path(work_dir)):
            _fill_store(store, job, fit_labeller(job, teacher or build_teacher(job)))
    return store.read()


def _fill_store(store: PseudoLabelStore, job: LabellingJob, labeller: Labeller) -> None:
    fields: dict[str, Any] = dict(images=[], thresholds=[], class_shares=[], held_out=[], trained_on=[])
    if not (labeller.refiner_declined and job.settings.only_refined):
        fields = _write_labels(store, job, labeller)
    barrier()
    if is_main_process():
        teacher = labeller.teacher
        initial_model = teacher.ensemble.sources[select_initial_source(job.sources, labeller.agreement)]
        store.write_statistics(
            copy_statistics(initial_model), teacher.selection.statistics if teacher.selection else []
        )
        fields.update(notes=labeller.notes, refiner_declined=labeller.refiner_declined, agreement=labeller.agreement)
        store.write_manifest(**fields, teachers=teacher.describe_candidates())
    barrier()


def _quantize_batch(batch: ImageBatch, probs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, H, W) classes and confidence bins, at the size of the model's input."""
    classes, bins = ops.quantize_predictions(probs)
    if (size := batch.samples[0].model_inputs.shape[1:]) == batch.size:
        return classes, bins
    classes = torch.stack([compute_upsampled_argmax(maps, size, False) for maps in probs.split(1)])
    return classes.long(), F.interpolate(bins[None].float(), size)[0].long()


def _write_labels(store: PseudoLabelStore, job: LabellingJob, labeller: Labeller) -> dict[str, Any]:
    """Apply Eq. 2 to this rank's images, and return the manifest's fields for the labels of all ranks."""
    images, class_count, palette = job.images, len(job.classes), job.metainfo['palette']
    # No-data pixels are counted in a further row.
    histogram = torch.zeros(class_count + 1, ops.CONFIDENCE_BINS + 1, dtype=torch.int64, device=get_device())
    has_thresholds, indices = job.settings.threshold != 0, {path: index for index, path in enumerate(images.paths)}
    rank_indices, shard = images.select_rank_shard()

    def iterate_predictions() -> Iterator[tuple[ImageSample, Tensor, Tensor]]:
        for batch in shard.iterate_batches('Labelling'):
            classes, bins = _quantize_batch(batch, labeller(batch))
            no_data = batch.compute_no_data_masks(classes)
            counted = classes.masked_fill(no_data, class_count)
            histogram.add_(ops.compute_confidence_histogram(counted, bins, class_count + 1))
            yield from zip(batch.samples, classes.masked_fill(no_data, IGNORE_INDEX).byte(), bins.byte(), strict=True)

    def save_prediction(prediction: tuple[ImageSample, Tensor, Tensor]) -> ImageDescriptor | None:
        sample, device_classes, bins = prediction
        classes = device_classes.cpu()  # Only this thread waits for the device.
        if has_thresholds:
            store.write_draft(indices[sample.path], classes, bins.cpu())
        else:
            store.put(indices[sample.path], classes, palette)
        return describe_image(sample.path, sample.display_image, classes) if job.hold_out_count else None

    def threshold_draft(index: int) -> None:
        classes, bins = store.pop_draft(index)
        label = ops.apply_thresholds(classes.clamp(max=class_count - 1), bins, thresholds)
        store.put(index, label.masked_fill(classes == IGNORE_INDEX, IGNORE_INDEX), palette)

    rank_descriptors = list(map_in_threads(save_prediction, iterate_predictions()))
    all_reduce(histogram)
    histogram = histogram[:class_count]
    thresholds = ops.compute_class_thresholds(histogram.cpu(), job.settings.threshold, job.settings.per_class)
    list(map_in_threads(threshold_draft, rank_indices if has_thresholds else ()))
    held_out: list[int] = []
    trained_on = list(range(len(images)))
    if job.hold_out_count:
        descriptors = gather_shards(rank_indices, filter(None, rank_descriptors))
        annotated = {indices[path] for path in (job.annotations.mask_paths if job.annotations else ())}
        held_out, trained_on = split_hold_out(descriptors, job.hold_out_count, annotated)
    return dict(
        images=images.paths,
        thresholds=[threshold / ops.CONFIDENCE_BINS for threshold in thresholds.tolist()],
        class_shares=(histogram.sum(1) / histogram.sum()).tolist(),
        held_out=held_out,
        trained_on=trained_on,
    )
