"""Runs each command on the simulated device. As a script, this module makes the calls and saves their tracebacks."""

import json
import os
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from devices import simulated_device
from devices.calls import CALLS, CommandPaths, run_on_device
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmseg.models import SegDataPreProcessor
from support import CONFIGS, ROOT, run_command

from mmseg_osuda.inference import batch_predictor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not simulated_device.IS_SUPPORTED, reason='this torch cannot register a device from Python'),
]

# Values: the class and the method to disable during `predict`, and the expected error message.
FAULTS = {
    'images left on the CPU': (SegDataPreProcessor, 'cast_data', simulated_device.MIXED_DEVICES_MESSAGE),
    'a model left on the CPU': (BaseModel, 'to', 'convolutions ran on'),
    'a mask left on the device': (simulated_device.SimulatedTensor, 'cpu', 'needs .cpu()'),
}


def disable_transfer(owner, method):
    """Patch a device transfer method to be a no-op."""
    stack = ExitStack()
    if owner is SegDataPreProcessor:
        stack.enter_context(mock.patch.object(owner, method, lambda self, data: data))
        stack.enter_context(mock.patch.object(batch_predictor, 'move_to_device', lambda tensor, device: tensor))
    else:
        stack.enter_context(mock.patch.object(owner, method, lambda self, *args, **kwargs: self))
    return stack


def capture_traceback(name, paths):
    try:
        run_on_device(simulated_device.DEVICE_NAME, name, paths)
    except Exception:
        return traceback.format_exc()
    return None


def main(directory, *inputs):
    simulated_device.install_device()
    with mock.patch.object(Runner, '_log_env'):  # It takes seconds.
        failures = {name: capture_traceback(name, CommandPaths(*inputs, directory / name)) for name in CALLS}
    for fault, (owner, method, _) in FAULTS.items():
        with disable_transfer(owner, method):
            failures[fault] = capture_traceback('predict', CommandPaths(*inputs, directory / fault))
    (directory / 'failures.json').write_text(json.dumps(failures))


@pytest.fixture(scope='module')
def failures(user_config, source, data, encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp('simulated_device')
    env = dict(PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / 'tests')]))
    run_command(
        sys.executable, '-m', 'devices.test_simulated_device', directory, user_config, source, data, encoder, env=env
    )
    return json.loads((directory / 'failures.json').read_text())


def test_calls_cover_every_recipe():
    recipes = {f'adapt by {path.stem}' for path in CONFIGS.glob('recipes/*.py')}
    assert recipes == {name for name in CALLS if name.startswith('adapt by')}


@pytest.mark.parametrize('name', CALLS)
def test_command_runs_on_simulated_device(name, failures):
    assert failures[name] is None, failures[name]


@pytest.mark.parametrize('fault', FAULTS)
def test_simulated_device_detects_injected_fault(fault, failures):
    *_, expected_message = FAULTS[fault]
    assert expected_message in (failures[fault] or 'no error')


if __name__ == '__main__':
    main(*map(Path, sys.argv[1:]))
