"""Runs a segmentor's ``encode_decode`` in ONNX Runtime, which folds its norm layers and fuses its operators."""

import io
import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from mmseg.models import BaseSegmentor
from torch import Tensor, nn

from ..models.layers.norm_layers import find_statistics_layers, override_attributes

_OPSET_VERSION = 17
_FATAL_LOG_LEVEL = 4


def is_onnx_runtime_installed() -> bool:
    return all(map(find_spec, ('onnx', 'onnxruntime')))


def import_onnx_runtime() -> ModuleType:
    """Import it with telemetry off. By default it stores a device id and reports usage to Microsoft."""
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')
    onnxruntime = import_module('onnxruntime')
    onnxruntime.disable_telemetry_events()  # Older versions do not read that variable.
    return onnxruntime


def trace_to_onnx(network: nn.Module, image: Tensor, **options: Any) -> bytes:
    """Return the serialized ONNX model of ``network``, whose input is named ``image``.

    Args:
        options: Further arguments of ``torch.onnx.export``.
    """
    graph = io.BytesIO()
    # The tracing exporter takes a second or two. It is the default before torch 2.9, and the only one before 2.5.
    options |= dict(dynamo=False) if torch.__version__ >= '2.5' else {}
    # A failed export would print the whole graph from C++.
    with warnings.catch_warnings(), override_attributes([torch._C], _jit_onnx_log=lambda *values: None):
        warnings.simplefilter('ignore')  # The tracer warns about every size that it takes as a constant.
        torch.onnx.export(network, (image,), graph, input_names=['image'], opset_version=_OPSET_VERSION, **options)
    return graph.getvalue()


def create_session(graph: bytes) -> Any:
    """Return an ONNX Runtime session of ``graph`` on the CPU. It logs nothing: every error is also raised."""
    onnxruntime = import_onnx_runtime()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), _FATAL_LOG_LEVEL
    settings.add_session_config_entry('session.force_spinning_stop', '1')  # Torch needs the cores between runs.
    return onnxruntime.InferenceSession(graph, settings, ['CPUExecutionProvider'])


class _EncodeDecode(nn.Module):
    def __init__(self, segmentor: BaseSegmentor, metainfo: dict) -> None:
        super().__init__()
        self.segmentor, self.metainfo, self.training = segmentor, metainfo, False

    def forward(self, image: Tensor) -> Tensor:
        # Mixed statistics replace a layer's parameters, and the exporter reads those after this call.
        parameters = {layer: dict(layer._parameters) for layer in find_statistics_layers(self.segmentor)}
        output = type(self.segmentor).encode_decode(self.segmentor, image, [self.metainfo])
        for layer, original in parameters.items():
            layer._parameters.update(original)
        return output


class OnnxNetwork:
    """Holds a graph of ``segmentor`` for each input size that it was given while `is_exporting` was set.

    The weights must not change afterwards. Inputs of other sizes run in torch.
    """

    def __init__(self, segmentor: BaseSegmentor) -> None:
        self.is_exporting = True
        self._segmentor, self._norm_layers = segmentor, find_statistics_layers(segmentor)
        self._sessions: dict[Hashable, Any] = {}

    @contextmanager
    def replace_encode_decode(self) -> Iterator[None]:
        vars(self._segmentor)['encode_decode'] = self._encode_decode
        try:
            yield
        finally:
            del vars(self._segmentor)['encode_decode']

    def _encode_decode(self, images: Tensor, batch_img_metas: list[dict]) -> Tensor:
        metainfo = batch_img_metas[0]
        # An augmented view mixes each image's statistics into some norm layers through hooks, which is another graph.
        is_hooked = any(layer._forward_pre_hooks for layer in self._norm_layers)
        key = images.shape[1:], tuple(metainfo['img_shape']), is_hooked
        if key not in self._sessions and self.is_exporting:
            self._sessions[key] = create_session(trace_to_onnx(_EncodeDecode(self._segmentor, metainfo), images[:1]))
        if (session := self._sessions.get(key)) is None:
            return type(self._segmentor).encode_decode(self._segmentor, images, batch_img_metas)
        outputs = [torch.from_numpy(session.run(None, dict(image=i.contiguous().numpy()))[0]) for i in images.split(1)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
