"""``--devices``: two ranks on a CPU give what one process gives, and a failure stops them all."""

import multiprocessing
import os
import time
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.dist import barrier, get_rank
from mmseg.models import FCNHead
from mmseg.registry import MODELS
from PIL import Image
from support import make_labelled_arguments

from mmseg_osuda import InputError, adapt, evaluate, label, predict
from mmseg_osuda.utils import sharding
from mmseg_osuda.utils.devices import use_device
from mmseg_osuda.utils.ranks import run_on_ranks, start_ranks

requires_two_cores = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason='needs a core for each rank')


def list_ranks():
    return [child for child in multiprocessing.active_children() if child.name.startswith('SpawnProcess')]


def assert_same_masks(directory, expected_directory):
    names = sorted(path.name for path in expected_directory.glob('*.png'))
    assert names
    assert sorted(path.name for path in directory.glob('*.png')) == names
    masks, expected = (np.stack([Image.open(d / name) for name in names]) for d in (directory, expected_directory))
    assert (masks == expected).mean() > 0.9999  # Batches of other sizes round differently.


def select_all_shards(monkeypatch, assigners, items):
    shards = []
    for rank, assigner in enumerate(assigners):
        monkeypatch.setattr(sharding, 'get_dist_info', lambda rank=rank: (rank, len(assigners)))
        shards.append([items[index] for index in assigner.select_indices(items)])
    return shards


def test_shards_keep_earlier_assignments_and_stay_balanced(monkeypatch):
    assigners = [sharding.ShardAssigner(), sharding.ShardAssigner()]
    assert select_all_shards(monkeypatch, assigners, 'ace') == [['a', 'e'], ['c']]
    assert select_all_shards(monkeypatch, assigners, 'abcdef') == [['a', 'd', 'e'], ['b', 'c', 'f']]
    assert select_all_shards(monkeypatch, assigners, 'ae') == [['a'], ['e']]
    assert select_all_shards(monkeypatch, assigners, 'c') == [[], ['c']]


@pytest.mark.parametrize('count, message', [(0, 'at least 1'), (10_000, 'this machine has')])
def test_impossible_device_count_is_refused(count, message, user_config, source, data, tmp_path):
    with pytest.raises(InputError, match=message):
        predict(user_config, source, data / 'night/images', tmp_path / 'out', devices=count)
    assert not (tmp_path / 'out').exists()


@requires_two_cores
@pytest.mark.slow
def test_predict_on_two_ranks_matches_one(user_config, source, data, tmp_path, capfd):
    @MODELS.register_module(force=True)
    class LocallyRegisteredHead(FCNHead):
        pass

    options = dict(device='cpu', options={'model.decode_head.type': 'LocallyRegisteredHead'})
    for count in (1, 2):
        paths = predict(
            user_config, source, data / 'night/images', tmp_path / str(count), True, devices=count, **options
        )
    assert paths == sorted((tmp_path / '2/masks').iterdir())
    assert_same_masks(tmp_path / '2/masks', tmp_path / '1/masks')
    assert not list_ranks()
    assert not capfd.readouterr().out


def test_commands_ignore_the_callers_process_group(user_config, source, data, tmp_path):
    arguments = user_config, source, data / 'night/images'
    expected = evaluate(*arguments, data / 'night/labels')
    with mock.patch.multiple(torch.distributed, is_initialized=lambda: True, get_world_size=lambda group=None: 2):
        assert all(path.exists() for path in predict(*arguments, tmp_path))
        assert evaluate(*arguments, data / 'night/labels') == expected


@pytest.mark.slow
@requires_two_cores
@pytest.mark.parametrize('has_labels', [False, True])
def test_label_on_two_ranks_matches_one(has_labels, user_config, source, data, encoder, tmp_path):
    options = dict(encoder=encoder, device='cpu')
    if has_labels:
        options |= make_labelled_arguments('source', data / 'day')
        options.update(target_labels=sorted((data / 'night/labels').iterdir())[:3], teachers=[(user_config, source)])
    for count in (1, 2):
        label(user_config, source, data / 'night/images', tmp_path / str(count), devices=count, **options)
    assert_same_masks(tmp_path / '2/masks', tmp_path / '1/masks')
    assert sorted(os.listdir(tmp_path / '2')) == sorted(os.listdir(tmp_path / '1'))


@pytest.mark.slow
@requires_two_cores
@pytest.mark.parametrize('method', ['source-and-target', 'one-shot', 'sm-ppm'])
def test_adapt_on_two_ranks_matches_labels_and_source_scores(method, user_config, source, data, encoder, tmp_path):
    options = make_labelled_arguments('source', data / 'day') | make_labelled_arguments('val', data / 'night')
    images = data / 'night/images' if method == 'source-and-target' else data / 'night/images/000.png'
    options.update(method=method, encoder=encoder, max_iters=2, device='cpu')
    one, two = (adapt(user_config, source, images, tmp_path / str(n), devices=n, **options) for n in (1, 2))
    if method != 'sm-ppm':
        assert_same_masks(tmp_path / '2/work/pseudo_labels', tmp_path / '1/work/pseudo_labels')
    assert two.summary['validation']['before']['miou'] == pytest.approx(one.summary['validation']['before']['miou'])
    assert two.summary['iterations'] == 2
    first, second = (torch.load(result.model, weights_only=True)['state_dict'] for result in (one, two))
    assert list(second) == list(first)
    assert 'GPU number: 2' in next((tmp_path / '2/work').glob('*/*.log')).read_text()


@pytest.mark.slow
@requires_two_cores
@pytest.mark.parametrize('failure, message', [('error', 'a.png is damaged'), ('exit', 'exited unexpectedly')])
def test_failure_of_one_rank_stops_the_others(failure, message):
    def fail_on_second_rank():
        if get_rank() == 0:
            time.sleep(600) if failure == 'exit' else barrier()
        elif failure == 'exit':
            os._exit(1)
        raise InputError('a.png is damaged')

    with pytest.raises(InputError, match=message), use_device('cpu'), start_ranks(2, 'cpu'):
        run_on_ranks(fail_on_second_rank)
    assert not list_ranks()
