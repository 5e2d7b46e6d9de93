"""Times one config's steps through the Runner: ``python -m benchmarks.measure CONFIG RESULT.json``.

After each step it prints `PAUSE_MESSAGE`, and waits for a line on stdin.
"""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_osuda.engine.hooks.allocator_hook import KeepFreedMemoryHook
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.models.adapters.base import Adapter
from mmseg_osuda.utils.files import write_json
from mmseg_osuda.utils.precision import autocast_bf16

WARM_UP_STEPS = 3
PAUSE_MESSAGE = 'Paused until the next line on stdin'


def read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def get_peak_megabytes() -> float:
    """Return the peak memory of the tensors on a GPU, or else of the process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e6
    # getrusage is unsuitable: a child inherits its parent's peak.
    return int(re.findall(r'VmHWM:\s*(\d+)', Path('/proc/self/status').read_text())[0]) * 1024 / 1e6


class StepTimerHook(Hook):
    """Times everything between two calls of ``pause``, including data loading, the metric and the other hooks."""

    priority = 'LOWEST'

    def __init__(self, pause: Callable[[], Any]) -> None:
        self.pause, self.start = pause, read_clock()
        self.steps: list[float] = []

    def _after_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.steps.append(read_clock() - self.start)
        self.pause()
        self.start = read_clock()


def measure_steps(path: str, pause: Callable[[], Any] = list) -> dict[str, Any]:
    config, timer = read_config(path), StepTimerHook(pause)
    runner = Runner.from_cfg(config)
    runner.register_hook(timer)
    model = runner.model
    if config.get('floor'):  # A supervised baseline, with the adapters' precision, memory format and allocator.
        runner.register_hook(KeepFreedMemoryHook())
        model.to(memory_format=torch.channels_last)
        model.predict = autocast_bf16(model.data_preprocessor.device.type)(model.predict)
    elif not isinstance(model, Adapter):  # Restore torch's default format, which our backbone changes.
        model.to(memory_format=torch.contiguous_format)
    runner.train() if config.get('train_cfg') else runner.test()
    result = dict(steps=timer.steps[WARM_UP_STEPS:], megabytes=get_peak_megabytes(), refresh=0.0)
    if hasattr(model, 'target_pass'):  # A median step has no target pass, so its cost is amortized over the steps.
        with runner.optim_wrapper.optim_context(model.train()):
            start = read_clock()
            model.target_pass.observe_targets()
            result['refresh'] = (read_clock() - start) / model.target_pass.options.target_interval
    return result


if __name__ == '__main__':
    write_json(Path(sys.argv[2]), measure_steps(sys.argv[1], lambda: input(PAUSE_MESSAGE + '\n')))
