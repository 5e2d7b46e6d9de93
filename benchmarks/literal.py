"""Unoptimized float32 reference implementations of the papers, for `speed.py`. They require a ResNet with BN."""

import copy
import math
from functools import partial
from typing import Any

import cv2
import torch
import torch.nn.functional as F
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmseg_osuda.models.layers.consistency_transforms import ConsistencyTransforms
from mmseg_osuda.models.layers.logits import build_image_metas


def _compute_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.detach().mean((2, 3), keepdim=True), (x.detach().var((2, 3), keepdim=True) + 1e-6).sqrt()


def _stylize(source: Tensor, target: Tensor) -> Tensor:
    """Mix feature statistics (SM-PPM Eq. 3-7)."""
    source_statistics, weight = _compute_statistics(source), torch.rand_like(source[:, :, :1, :1])
    beta, gamma = (
        weight * s + (1 - weight) * (t + torch.randn_like(s) * (t - s).abs() / 10)
        for s, t in zip(source_statistics, _compute_statistics(target), strict=True)
    )
    return gamma * (source - source_statistics[0]) / source_statistics[1] + beta


def _threshold_labels(probs: Tensor, thresholds: Tensor) -> Tensor:
    """Return the classes, with 255 where the confidence is at most the threshold (source-free Eq. 2)."""
    confidence, classes = probs.max(1)
    return classes.masked_fill(confidence <= thresholds[classes], 255)


def _compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, ignore_index=255, reduction='sum') / (labels != 255).sum().clamp_min(1)


@MODELS.register_module()
class LiteralOneShot(EncoderDecoder):
    """A target pass at every step, and a cosine map for each prototype, with its gradient as in the authors' code."""

    def __init__(self, target: str, feature_size: tuple[int, int], patch_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.feature_size, self.patch_size = feature_size, patch_size
        self.target = torch.from_numpy(cv2.imread(target)).movedim(2, 0)

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        labels = torch.cat([sample.gt_sem_seg.data for sample in data_samples])
        resize, layer3_outputs = partial(F.interpolate, mode='bilinear', align_corners=True), []
        with torch.no_grad(), self.backbone.layer3.register_forward_hook(lambda _, __, out: layer3_outputs.append(out)):
            target = self.data_preprocessor(dict(inputs=[self.target]))['inputs']
            patches = F.avg_pool2d(resize(self.backbone(target)[-1], self.feature_size), self.patch_size)
            prototypes = patches[0].flatten(1).T
        with self.backbone.layer3.register_forward_hook(lambda _, __, out: _stylize(out, layer3_outputs[0])):
            features = self.backbone(_stylize(inputs, target))
        logits = resize(self.decode_head(features), labels.shape[1:])
        maps = [F.cosine_similarity(features[-1], prototype[None, :, None, None]) for prototype in prototypes]
        confidence = resize(torch.stack(maps, 1).max(1, keepdim=True).values, labels.shape[1:])[:, 0]
        probs = logits.detach().softmax(1)
        entropy = -(probs * (probs + 1e-30).log()).sum(1) / math.log(probs.shape[1])
        losses = F.cross_entropy(logits, labels, ignore_index=255, reduction='none')
        return dict(loss=((0.5 + confidence * (1 - entropy)) * losses).sum() / (labels != 255).sum())


@MODELS.register_module()
class LiteralSourceFree(EncoderDecoder):
    """The source model relabels each batch. The thresholds are fixed, because computing them is not part of a step."""

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        if 'source' not in vars(self):
            self.__dict__['source'] = copy.deepcopy(self).eval()
        metas, thresholds = build_image_metas(inputs), inputs.new_zeros(self.num_classes)
        with torch.no_grad():
            labels = _threshold_labels(self.source.encode_decode(inputs, metas).softmax(1), thresholds)
        clean_logits = self.encode_decode(inputs, metas)
        transform = ConsistencyTransforms().sample_transform(*inputs.shape[2:])
        soft_targets = transform.transform_output(clean_logits.detach().softmax(1))
        logits = self.encode_decode(transform.transform_input(inputs), metas)
        return dict(
            loss_pseudo_label=_compute_cross_entropy(clean_logits, labels),
            loss_soft=F.cross_entropy(logits, soft_targets),
            loss_hard=_compute_cross_entropy(logits, _threshold_labels(soft_targets, thresholds)),
        )


def _apply_mixed_norm(layer: nn.Module, source_weight: Tensor, x: Tensor) -> Tensor:
    """Normalize with interpolated source and batch statistics (source-free Eq. 1)."""
    mean = source_weight * layer.running_mean + (1 - source_weight) * x.mean((0, 2, 3))
    variance = source_weight * layer.running_var + (1 - source_weight) * x.var((0, 2, 3), unbiased=False)
    scale = layer.weight / (variance + layer.eps).sqrt()
    return (x - mean[:, None, None]) * scale[:, None, None] + layer.bias[:, None, None]


@MODELS.register_module()
class LiteralTestTime(EncoderDecoder):
    """A copy of the model for each image takes one step on lambda and the classifier, and then predicts."""

    def inference(self, inputs: Tensor, batch_img_metas: list[dict]) -> Tensor:
        model, source_weight = copy.deepcopy(self).requires_grad_(False), inputs.new_tensor(0.8).requires_grad_()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.forward = partial(_apply_mixed_norm, layer, source_weight)
        classifier = model.decode_head.requires_grad_().parameters()
        optimizer = torch.optim.SGD([dict(params=classifier), dict(params=[source_weight], lr=1.0)], lr=1e-3)
        with torch.enable_grad():
            logits = model.encode_decode(inputs, batch_img_metas)
            probs = logits.detach().softmax(1)
            confidence, classes = probs.max(1)
            medians = torch.stack([confidence[classes == index].median() for index in range(self.num_classes)])
            _compute_cross_entropy(logits, _threshold_labels(probs, medians.nan_to_num(1).clamp(max=0.9))).backward()
        optimizer.step()
        source_weight.data.clamp_(0, 1)
        return model.encode_decode(inputs, batch_img_metas)
