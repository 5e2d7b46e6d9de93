"""``adapt --method`` for the field's standard methods."""

import pytest
from support import make_labelled_arguments

from mmseg_osuda import adapt
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config


@pytest.mark.parametrize(
    'method, has_source', [('dacs', False), ('mic', True), ('fda', True), ('tent', False), ('cotta', False)]
)
def test_method_saves_trained_stock_model(method, has_source, user_config, source, data, tmp_path):
    arguments = make_labelled_arguments('source', data / 'day') if has_source else {}
    result = adapt(user_config, source, data / 'night/images', tmp_path, method=method, max_iters=2, **arguments)
    before, after = read_checkpoint(source).weights, read_checkpoint(result.model).weights
    assert list(after) == list(before)
    assert not after['backbone.bn1.weight'].equal(before['backbone.bn1.weight'])
    assert after['backbone.conv1.weight'].equal(before['backbone.conv1.weight']) == (method == 'tent')


def test_baselines_train_on_as_many_crops_as_the_default(user_config, source, data, tmp_path):
    budgets = []
    for method in ('source-free', 'mic', 'tent'):
        options = dict(method=method, encoder='none', config_only=True)
        config = read_config(adapt(user_config, source, data / 'night/images', tmp_path / method, **options).config)
        budgets.append((config.train_cfg.max_iters, config.train_dataloader.batch_size))
    assert budgets == [budgets[0]] * 3
