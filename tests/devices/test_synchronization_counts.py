"""Counts how often the main thread waits for the simulated device. As a script, this module saves the counts."""

import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from devices import simulated_device
from mmengine.model import BaseModel
from mmengine.runner import Runner
from PIL import Image
from support import ROOT, run_command

from mmseg_osuda import adapt, label, predict
from mmseg_osuda.reports.mask_writer import MaskWriter
from mmseg_osuda.utils.batching import MAX_BATCH_SIZE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not simulated_device.IS_SUPPORTED, reason='this torch cannot register a device from Python'),
]


BATCH_COUNT = 3


def record_synchronizations(owner, method_name, counts):
    """Patch a method to append to ``counts`` how often its thread waits in each call."""
    method, totals = getattr(owner, method_name), simulated_device.synchronization_counts

    def run_method(*args, **kwargs):
        initial_count = totals[threading.get_ident()]
        result = method(*args, **kwargs)
        counts.append(totals[threading.get_ident()] - initial_count)
        return result

    return mock.patch.object(owner, method_name, run_method)


def main(directory, config, checkpoint, data, encoder):
    simulated_device.install_device()
    os.environ.pop('OSUDA_CACHE', None)
    (images := directory / 'images').mkdir()
    for index in range(BATCH_COUNT * MAX_BATCH_SIZE):  # They are distinct, so that none is in the feature cache.
        image = np.array(Image.open(data / f'night/images/00{index % 4}.png'))
        Image.fromarray(np.roll(image, index, 1)).save(images / f'{index:03d}.png')
    options = dict(encoder=encoder, options={'model.refiner.fit_images': 4, 'model.labelling.only_refined': False})
    counts = dict(masks=[], steps=[])
    with record_synchronizations(MaskWriter, 'write_images', counts['masks']):
        predict(config, checkpoint, images, directory / 'predict')
        label(config, checkpoint, images, directory / 'label', **options)
    with mock.patch.object(Runner, '_log_env'), record_synchronizations(BaseModel, 'train_step', counts['steps']):
        adapt(config, checkpoint, data / 'night/images', directory / 'adapt', max_iters=2, **options)
    (directory / 'counts.json').write_text(json.dumps(counts))


def test_main_thread_waits_at_most_twice_for_a_batch(user_config, source, data, encoder, tmp_path):
    env = dict(PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / 'tests')]))
    module = 'devices.test_synchronization_counts'
    run_command(sys.executable, '-m', module, tmp_path, user_config, source, data, encoder, env=env)
    counts = json.loads((tmp_path / 'counts.json').read_text())
    predict_count, label_count = counts['masks']
    assert predict_count == 0
    assert 0 < label_count <= 2 * BATCH_COUNT
    assert counts['steps'] == [0, 0]


if __name__ == '__main__':
    main(*map(Path, sys.argv[1:]))
