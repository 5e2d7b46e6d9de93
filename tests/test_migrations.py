"""Unit tests of each migration. tests/apis/test_stored_run.py resumes complete stored runs."""

from copy import deepcopy
from pathlib import Path

import pytest
from mmengine.config import Config
from mmseg.registry import TRANSFORMS

from mmseg_osuda import InputError, migrations
from mmseg_osuda.recipes.recipe import load_recipe
from mmseg_osuda.recipes.recipe_settings import read_selection_settings
from mmseg_osuda.utils.digests import compute_settings_digest
from mmseg_osuda.utils.files import read_json, write_json

STORED_TYPES = ['LoadPhoto', 'ImageSteps', 'RandomColours', 'LoadOwnLabel', 'LoadOwnTiles']
PREPROCESSOR = dict(mean=[1, 2, 3], std=[4, 5, 6], bgr_to_rgb=True)


@pytest.mark.parametrize('stored_type', STORED_TYPES)
def test_migrate_config_renames_nested_types_reversibly(stored_type):
    values = dict(dataset=dict(pipeline=[dict(type='Resize'), (dict(type=stored_type, name=stored_type),)]))
    stored = Config(deepcopy(values))
    migrated = migrations.migrate_config(stored)
    [transform] = migrated.dataset.pipeline[1]
    assert transform.type != stored_type
    assert TRANSFORMS.get(transform.type) is not None
    assert transform.name == stored_type
    assert stored.to_dict() == values
    assert migrations.restore_stored_names(migrated.to_dict()) == values


@pytest.mark.parametrize('runner_type, expected', [(None, 'AdaptationRunner'), ('CustomRunner', 'CustomRunner')])
def test_migrate_config_adds_missing_runner_type(runner_type, expected):
    stored = dict(default_hooks=dict(strict_load=dict(type='StrictLoadHook')))
    stored.update(dict(runner_type=runner_type) if runner_type else {})
    assert migrations.migrate_config(stored)['runner_type'] == expected
    assert stored.get('runner_type') == runner_type


@pytest.mark.parametrize('default_hooks', [None, dict(strict_load=None), dict(timer=dict(type='IterTimerHook'))])
def test_migrate_config_returns_stock_config_unchanged(default_hooks):
    config = Config(dict(model=dict(type='EncoderDecoder'), default_hooks=default_hooks))
    assert migrations.migrate_config(config) is config


@pytest.mark.parametrize(
    'method',
    ['source-free', 'multi-source', 'one-shot', 'source-and-target', 'self-training', 'sm-ppm', 'norm-update'],
)
def test_migrate_selection_settings_adds_the_settings_of_the_method(method):
    migrated = migrations.migrate_selection_settings(Config(), method)
    assert read_selection_settings(migrated) == load_recipe(method).selection


def test_migrate_selection_settings_keeps_saved_settings():
    config = Config(dict(selection=dict(by_consistency=False)))
    assert migrations.migrate_selection_settings(config, 'source-free').selection == dict(by_consistency=False)


def test_migrate_request_fills_only_unrecorded_keys():
    stored = dict(configs='a', seed=3, options='b')
    request = dict(models='c', seed=4, target_labels='d', options='e')
    assert migrations.migrate_request(stored, request, {}) == dict(models='c', seed=3, target_labels=None, options='b')


def test_migrate_request_accepts_digest_of_changeable_options():
    options = {'train_dataloader.num_workers': 2}
    stored, request = dict(options=compute_settings_digest(options)), dict(options=compute_settings_digest({}))
    assert migrations.migrate_request(stored, request, options) == request
    assert migrations.migrate_request(stored, request, {'train_dataloader.num_workers': 3}) == stored


def check_resumable(stored_request, preprocessor=PREPROCESSOR, loader=(), options=()):
    config = Config(dict(model=dict(segmentor=dict(data_preprocessor=PREPROCESSOR))))
    model = dict(data_preprocessor=preprocessor)
    migrations.check_run_resumable(Path('out'), stored_request, config, model, dict(loader), dict(options))


def test_check_run_resumable_refuses_changed_normalisation():
    changed = dict(PREPROCESSOR, bgr_to_rgb=False)
    with pytest.raises(
        InputError, match="Cannot resume out: data_preprocessor.bgr_to_rgb=False differs from the run's"
    ):
        check_resumable({}, changed)
    check_resumable({})
    check_resumable({}, changed, options={'model.segmentor.data_preprocessor.bgr_to_rgb': True})
    check_resumable(dict(models='digest'), changed)


def test_check_run_resumable_refuses_high_bit_depth():
    with pytest.raises(InputError, match='12-bit images as nearly black'):
        check_resumable({}, loader=dict(value_range=[0, 4095]))
    check_resumable(dict(models='digest'), loader=dict(value_range=[0, 4095]))


def test_migrate_source_hold_out_writes_only_a_missing_listing(tmp_path):
    path = tmp_path / 'source_held_out.json'
    migrations.migrate_source_hold_out(path)
    assert read_json(path) == []
    write_json(path, ['a.png'])
    migrations.migrate_source_hold_out(path)
    assert read_json(path) == ['a.png']


def test_migrate_label_manifest_adds_evenly_spaced_hold_out():
    images = list('abcdef')
    assert migrations.migrate_label_manifest(dict(images=images), 2, dict(encoder='digest')) == dict(
        images=images,
        hold_out=2,
        held_out=[1, 4],
        trained_on=[0, 2, 3, 5],
        agreement=[],
        teachers=[],
        encoders=dict(encoder='digest'),
    )


def test_migrate_label_manifest_keeps_recorded_values():
    manifest = dict(images=list('abc'), hold_out=1, held_out=[0], trained_on=[2], agreement=[0.5], teachers=[{}])
    manifest.update(encoders=dict(encoder='stored'))
    assert migrations.migrate_label_manifest(manifest, 2, dict(encoder='current')) == manifest


@pytest.mark.parametrize('guard', [None, dict(kept='source', reason='a reason')])
def test_migrate_summary_derives_selection_from_guard(guard):
    migrated = migrations.migrate_summary(dict(guard=guard, validation=dict(before=1, after=2)))
    assert migrated['selection'] == (guard and dict(guard, chosen_by='guard'))
    assert migrated['source_domain'] is None
    assert migrated['validation'] == dict(before=1, after=2, adapted=None)


def test_migrate_summary_keeps_recorded_values():
    summary = dict(guard=None, selection=dict(chosen_by='recipe'), source_domain=dict(images=1), validation=None)
    summary['rejected'] = dict(name='Student')
    assert migrations.migrate_summary(summary) == summary
