"""Measures step time and memory against the papers' reference implementations and plain training. See docs/speed.md."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import torch
from mmengine.config import Config

from benchmarks.cases import prepare_cases
from benchmarks.measure import PAUSE_MESSAGE, WARM_UP_STEPS
from mmseg_osuda.io.config_files import write_config
from mmseg_osuda.utils.files import read_json, write_json
from mmseg_osuda.utils.precision import has_native_bf16

# The step time of the SM-PPM authors' code over that of plain float32 training. A slower baseline inflates speedups.
MAX_REFERENCE_RATIO = 1.75


def compute_ratios(cases: dict[str, dict[str, float]]) -> dict[str, float]:
    def divide(first: str, second: str, quantity: str = 'seconds') -> float:
        return cases[first][quantity] / cases[second][quantity]

    literal = divide('one_shot_literal', 'one_shot_plain_fp32')
    capped_ratio = min(literal, MAX_REFERENCE_RATIO)
    return dict(
        one_shot_speedup=capped_ratio * divide('one_shot_plain_fp32', 'one_shot'),
        one_shot_speedup_fp32=capped_ratio * divide('one_shot_plain_fp32', 'one_shot_fp32'),
        one_shot_over_floor=divide('one_shot', 'one_shot_floor'),
        one_shot_memory=divide('one_shot', 'one_shot_literal', 'megabytes'),
        one_shot_literal_over_plain_fp32=literal,
        source_free_speedup=divide('source_free_literal', 'source_free'),
        source_free_over_floor=divide('source_free', 'source_free_floor') / 2,
        test_time_speedup=divide('test_time_literal', 'test_time'),
        test_time_over_inference=divide('test_time', 'test_time_floor'),
        two_views_over_inference=divide('test_time_two_views', 'test_time_floor'),
    )


def measure_interleaved(configs: dict[str, Config], directory: Path) -> dict[str, Any]:
    """Run each case in a new process, one step at a time in round-robin order, so system load affects all alike."""

    def wait_for_pause(name: str) -> bool:
        log = ''
        for line in processes[name].stdout:
            if PAUSE_MESSAGE in line:
                return True
            log += line
        if processes[name].wait():
            sys.exit(f'{name} failed:\n{log}')
        return False

    with ExitStack() as stack:
        processes: dict[str, Any] = {}
        for name, config in configs.items():
            write_config(directory / f'{name}.py', config)
            command = [sys.executable, '-m', 'benchmarks.measure', f'{directory / name}.py', f'{directory / name}.json']
            pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            processes[name] = stack.enter_context(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        paused = deque(filter(wait_for_pause, processes))
        while paused:
            print(file=processes[name := paused.popleft()].stdin, flush=True)
            if wait_for_pause(name):
                paused.append(name)
    return {name: read_json(directory / f'{name}.json') for name in configs}


def run_benchmark(model: str, scale: float, steps: int, alone: bool) -> dict[str, Any]:
    print(f"{model}, at {scale} of the papers' resolution")
    cases = {}
    with tempfile.TemporaryDirectory() as temporary:
        configs = prepare_cases(model, Path(temporary), scale, WARM_UP_STEPS + steps)
        for _, group in groupby(configs.items(), lambda case: case[0] if alone else case[0].split('_')[0]):
            for name, result in measure_interleaved(dict(group), Path(temporary)).items():
                cases[name] = dict(result, seconds=statistics.median(result['steps']) + result['refresh'])
                print(f'  {name:<34}{cases[name]["seconds"]:7.3f} s {result["megabytes"]:7.0f} MB', flush=True)
    for name, value in compute_ratios(cases).items():
        print(f'  {name:<34}{value:7.2f}')
    return dict(compute_ratios(cases), model=model, scale=scale, cases=cases)


def main() -> None:
    cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--json', type=Path, metavar='FILE', help='output file for the results')
    parser.add_argument('--steps', type=int, default=20 if cuda else 7, help='timed steps for each case')
    parser.add_argument('--scale', type=float, default=1 if cuda else 0.5, help="factor of the papers' resolution")
    parser.add_argument('--alone', action='store_true', default=cuda, help='one case at a time, in less memory')
    arguments = parser.parse_args()
    results = run_benchmark('deeplabv2_r101', arguments.scale, arguments.steps, arguments.alone)
    results['small_model'] = run_benchmark('deeplabv2_r18', arguments.scale / 2, 3 * arguments.steps, arguments.alone)
    device = torch.cuda.get_device_name() if cuda else f'CPU, {torch.get_num_threads()} threads'
    results.update(device=device, bf16=has_native_bf16('cuda' if cuda else 'cpu'), torch=torch.__version__)
    if arguments.json:
        write_json(arguments.json, results)


if __name__ == '__main__':
    main()
