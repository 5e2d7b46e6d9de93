"""Measures the main thread's work outside tensor operations, which a GPU would wait for. See docs/speed.md."""

import argparse
import ctypes
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from mmseg_osuda.pseudo_labels.encoders.hub import DEFAULT_ENCODER

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.cases import write_scenes
from mmseg_osuda import adapt, predict
from mmseg_osuda.datasets.transforms import tracked_compose
from mmseg_osuda.reports import mask_writer
from mmseg_osuda.utils import progress

SIZE = (2048, 1024)
_CALIBRATION_CALLS = 10_000
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class OperationTimer(TorchFunctionMode):
    """Sums the CPU time that this thread spends inside torch's functions."""

    seconds, overhead_seconds = 0.0, 0.0

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        start_time = time.thread_time()
        result = function(*args, **(kwargs or {}))
        self.seconds += time.thread_time() - start_time + self.overhead_seconds
        return result

    def calibrate(self) -> None:
        """Measure what this mode itself adds to each call, while it is active."""
        tensor, start_time = torch.empty(1), time.thread_time() - self.seconds
        for _ in range(_CALIBRATION_CALLS):
            tensor.dim()
        self.overhead_seconds = (time.thread_time() - self.seconds - start_time) / _CALIBRATION_CALLS


@contextmanager
def record_stages() -> Iterator[dict[str, list[float]]]:
    """Yield, for each progress bar's name, the main thread's seconds outside torch and the number of images."""
    stages: dict[str, list[float]] = defaultdict(lambda: [0, 0])

    @contextmanager
    def time_stage(phase: str, total: int) -> Iterator[Callable[[], None]]:
        start_time = time.thread_time() - timer.seconds
        yield lambda: None
        stages[phase][0] += time.thread_time() - timer.seconds - start_time
        stages[phase][1] += total

    with (
        OperationTimer() as timer,
        mock.patch.object(tracked_compose, 'get_device', lambda: 'cuda'),  # So that transforms run in threads.
        mock.patch.object(progress, 'show_progress', time_stage),
        mock.patch.object(mask_writer, 'show_progress', time_stage),
    ):
        timer.calibrate()
        yield stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('config', type=Path)
    parser.add_argument('checkpoint', type=Path)
    parser.add_argument('--count', type=int, default=6, help='the number of images')
    parser.add_argument('--encoder', default=DEFAULT_ENCODER)
    arguments = parser.parse_args()
    for parameter, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0)):  # Freeing a tensor is as cheap as on a GPU.
        ctypes.CDLL(None).mallopt(parameter, value)
    torch.set_num_threads(max(torch.get_num_threads(), 2))  # With one, a CPU run starts no threads.
    with tempfile.TemporaryDirectory() as temporary, record_stages() as stages:
        directory, model = Path(temporary), (arguments.config, arguments.checkpoint)
        write_scenes(directory / 'night', SIZE, arguments.count, night=True)
        images = directory / 'night/images'
        options: dict[str, Any] = {'model.labelling.only_refined': False, 'model.labelling.amp': False}
        options['model.refiner.fit_images'] = arguments.count // 2  # The others are encoded as they are labelled.
        predict(*model, images, directory / 'predicted', quiet=True)
        adapt(
            *model, images, directory / 'adapted', max_iters=1, encoder=arguments.encoder, options=options, quiet=True
        )
    for phase, (seconds, count) in stages.items():
        print(f'{phase:<32}{1000 * seconds / count:6.1f} ms for each of {count} images')


if __name__ == '__main__':
    main()
