"""Runs refiners on given probabilities, without a teacher."""

import torch
from mmengine.device import get_device

from mmseg_osuda.datasets.image_batch import ImageBatch
from mmseg_osuda.pseudo_labels.encoders.feature_extractor import EncoderPool
from mmseg_osuda.pseudo_labels.generation import generate_pseudo_labels
from mmseg_osuda.pseudo_labels.job import read_labelling_job
from mmseg_osuda.pseudo_labels.refiners.base_refiner import RefinerInputs


def make_refiner_inputs(images, predict_sample, classes, encoder=None, **fields):
    """``predict_sample`` returns one `ImageSample`'s (1, K, H, W) probabilities."""

    def predict(batch):
        return torch.cat([predict_sample(sample) for sample in batch.samples])

    return RefinerInputs(images, predict, classes, EncoderPool(encoder, amp=False), **fields)


def apply_to_images(refinement, inputs):
    """Return the refined probabilities of all the images, after checking that batching does not change them."""
    samples = [inputs.images[index] for index in range(len(inputs.images))]
    batched, *single = (
        refinement(batch, inputs.predict(batch).to(get_device())).cpu()
        for batch in (ImageBatch(samples), *(ImageBatch([sample]) for sample in samples))
    )
    torch.testing.assert_close(batched, torch.cat(single), rtol=0, atol=2e-3)  # Features are rounded to float16.
    return batched


def generate_labels(config):
    return generate_pseudo_labels(read_labelling_job(config), config.work_dir)
