"""The command calls that every device must support, and a recorder of the device that runs their convolutions."""

import json
import os
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from support import META, make_labelled_arguments

from mmseg_osuda import adapt, ask, evaluate, label, predict

ITERATION_COUNT = 2


@dataclass(frozen=True)
class CommandPaths:
    """The fixtures `user_config`, `source`, `data` and `encoder`, and an empty directory."""

    config: Path
    checkpoint: Path
    data: Path
    encoder: Path
    directory: Path

    @property
    def out(self):
        return self.directory / 'out'

    @property
    def arguments(self):
        return self.config, self.checkpoint, self.data / 'night/images', self.out

    @property
    def source_arguments(self):
        return make_labelled_arguments('source', self.data / 'day')

    def write_answers(self):
        points = [
            {'image': f'00{index % 5}.png', 'x': 12 * index, 'y': 9 * index, 'class': name}
            for index, name in enumerate(2 * list(META['classes']))
        ]
        path = self.directory / 'answers.json'
        path.write_text(json.dumps(dict(format=1, classes=META['classes'], points=points)))
        return path


def run_short_adaptation(paths, max_iters=ITERATION_COUNT, **kwargs):
    return adapt(*paths.arguments, encoder=paths.encoder, max_iters=max_iters, **kwargs)


def make_recipe_call(name, uses_source_data=False):
    return lambda paths: run_short_adaptation(
        paths, method=name, **(paths.source_arguments if uses_source_data else {})
    )


TRAINING_CALLS = {
    'adapt by source-free': make_recipe_call('source-free'),
    'adapt by self-training': make_recipe_call('self-training'),
    'adapt by source-and-target': make_recipe_call('source-and-target', uses_source_data=True),
    'adapt by one-shot': make_recipe_call('one-shot', uses_source_data=True),
    'adapt by sm-ppm': make_recipe_call('sm-ppm', uses_source_data=True),
    'adapt by dacs': make_recipe_call('dacs'),
    'adapt by mic': make_recipe_call('mic', uses_source_data=True),
    'adapt by fda': make_recipe_call('fda', uses_source_data=True),
    'adapt by tent': make_recipe_call('tent'),
    'adapt by cotta': make_recipe_call('cotta'),
    'adapt by multi-source': lambda paths: run_short_adaptation(paths, teachers=[(paths.config, paths.checkpoint)]),
    'adapt with answers and validation': lambda paths: run_short_adaptation(
        paths, answers=paths.write_answers(), **make_labelled_arguments('val', paths.data / 'day')
    ),
}
MASK_CALLS = {
    'label': lambda paths: label(*paths.arguments, encoder=paths.encoder),
    'predict': lambda paths: predict(*paths.arguments),
    'predict --adapt': lambda paths: predict(*paths.arguments, adapt=True),
}
CALLS = {
    **TRAINING_CALLS,
    **MASK_CALLS,
    'adapt by norm-update': lambda paths: adapt(*paths.arguments, method='norm-update'),
    'ask': lambda paths: ask(*paths.arguments, questions=5, encoder=paths.encoder),
    'evaluate': lambda paths: evaluate(*paths.arguments[:3], paths.data / 'night/labels'),
}


class ConvolutionCall(NamedTuple):
    device: str
    dtype: torch.dtype
    requires_grad: bool


@contextmanager
def record_convolutions():
    """Yield a list that receives a `ConvolutionCall` for every forward pass of a convolution layer."""
    convolutions = []

    def record(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            convolutions.append(ConvolutionCall(output.device.type, output.dtype, output.requires_grad))

    with torch.nn.modules.module.register_module_forward_hook(record):
        yield convolutions


def run_on_device(device, name, paths):
    """Run ``CALLS[name]`` with an empty feature cache, assert that it ran on ``device``, and return its result."""
    paths.directory.mkdir(exist_ok=True)
    with (
        mock.patch('mmengine.device.utils.DEVICE', device),
        mock.patch.dict(os.environ, OSUDA_CACHE=str(paths.directory / 'features')),
        record_convolutions() as convolutions,
    ):
        result = CALLS[name](paths)
    devices = [convolution.device for convolution in convolutions]
    assert set(devices) == {device}, f'{devices.count(device)} of {len(devices)} convolutions ran on {device}'
    if name in TRAINING_CALLS:
        assert result.summary['iterations'] == ITERATION_COUNT
        assert any(convolution.requires_grad for convolution in convolutions)
        weights = torch.load(result.model, weights_only=True)['state_dict'].values()
        assert all(type(weight) is torch.Tensor for weight in weights)
        assert all(weight.is_cpu for weight in weights)
        assert all(weight.isfinite().all() for weight in weights)
    return result
