"""Times the default job and an SM-PPM run on a GPU, without network access or data. See docs/speed.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from safetensors.torch import save_file

from benchmarks.cases import prepare_cases, write_scenes
from benchmarks.job import compare_predict
from benchmarks.process import CLI_SCRIPT, PRINT_PEAK_MEMORY, Timing, time_script
from benchmarks.scene_model import train_scene_model
from mmseg_osuda import InputError
from mmseg_osuda.io.config_files import write_config
from mmseg_osuda.pseudo_labels.encoders import DEFAULT_ENCODER, find_encoder
from mmseg_osuda.pseudo_labels.encoders.dinov2 import VisionTransformer
from mmseg_osuda.utils.files import write_json

SIZE, CROP, SM_PPM_STEPS = (2048, 1024), (512, 1024), 500
SM_PPM_SCRIPT = f"""
import sys, time
from mmengine.runner import Runner
from mmseg_osuda.io.config_files import read_config
runner = Runner.from_cfg(read_config(sys.argv[1]))
print('Start-up: 1/1, done', file=sys.stderr, flush=True)
runner.train()
print('Training: 1/1, done', file=sys.stderr, flush=True){PRINT_PEAK_MEMORY}
"""


def find_or_create_encoder(directory: Path) -> str:
    """Return the default encoder if it is downloaded, else the path of an equally sized one with random weights."""
    try:
        return find_encoder(DEFAULT_ENCODER).name
    except InputError:
        config = dict(model_type='dinov2', patch_size=14, num_hidden_layers=12, num_attention_heads=6, mlp_ratio=4)
        config.update(layer_norm_eps=1e-6)
    network = VisionTransformer(config, channels=384, num_positions=1370, num_registers=0)
    for name, weight in network.named_parameters():
        if name.endswith(('scale', 'token', 'positions')):
            torch.nn.init.normal_(weight, std=0.02)
    write_json(directory / 'config.json', config)
    save_file(network.state_dict(), directory / 'model.safetensors')
    return str(directory)


@contextmanager
def record_utilisation() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that receives the time and the first GPU's utilisation in percent, five times a second."""
    readings: list[tuple[float, float]] = []
    if not torch.cuda.is_available():
        yield readings
        return
    command = ['nvidia-smi', '--id=0', '--query-gpu=utilization.gpu', '--format=csv,noheader,nounits', '--loop-ms=200']
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = ((time.perf_counter(), float(line)) for line in process.stdout or ())
        threading.Thread(target=readings.extend, args=(lines,), daemon=True).start()
        try:
            yield readings
        finally:
            process.terminate()


def print_stages(name: str, timing: Timing, readings: list[tuple[float, float]]) -> None:
    print(f'| {name} | {timing.seconds:.0f} | |')
    for phase, seconds in timing.phases.items():
        intervals = [(start, end) for other, start, end in timing.intervals if other == phase]
        values = [value for moment, value in readings if any(start <= moment < end for start, end in intervals)]
        print(f'| - {phase} | {seconds:.1f} | {f"{sum(values) / len(values):.0f}%" if values else ""} |')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--count', type=int, default=500, help='number of images for the default job')
    parser.add_argument('--scale', type=float, default=1, help='scale factor of the sizes and the step count')
    arguments = parser.parse_args()
    size, crop = ((round(a * arguments.scale), round(b * arguments.scale)) for a, b in (SIZE, CROP))
    steps = round(SM_PPM_STEPS * arguments.scale)
    with tempfile.TemporaryDirectory() as temporary, record_utilisation() as readings:
        directory = Path(temporary)
        write_scenes(directory / 'night', size, arguments.count, night=True)
        one_shot = prepare_cases('deeplabv2_r101', directory / 'papers', arguments.scale, 1)['one_shot']
        inputs = *train_scene_model(directory, size, crop), directory / 'night/images'
        encoder = find_or_create_encoder(directory / 'encoder')
        one_shot.train_cfg.max_iters = steps
        write_config(directory / 'sm_ppm.py', one_shot)
        always_train = '--encoder', encoder, '--cfg-options', 'model.labelling.only_refined=False'
        images = f'{arguments.count} images of {size[0]}x{size[1]}, ResNet-18'
        stock, predicted = compare_predict(inputs, directory)
        rows = {
            f'adapt, {images}': time_script(
                'adapt', CLI_SCRIPT, 'adapt', *inputs, '--out', directory / 'a', *always_train
            ),
            f'predict, {images}': predicted,
            f'MMSegInferencer, {images}': stock,
            f'SM-PPM, {steps} steps, ResNet-101': time_script('SM-PPM', SM_PPM_SCRIPT, directory / 'sm_ppm.py'),
        }
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else 'No GPU'
    weights = 'pretrained' if encoder == DEFAULT_ENCODER else 'random'
    print(
        f'\n{device_name}, {os.cpu_count()} CPU cores, torch {torch.__version__}; the encoder has {weights} weights\n'
    )
    print('| Job | Seconds | GPU utilisation |\n| --- | --- | --- |')
    for name, timing in rows.items():
        print_stages(name, timing, readings)


if __name__ == '__main__':
    main()
