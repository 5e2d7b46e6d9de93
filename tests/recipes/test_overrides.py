from functools import reduce

import pytest

from mmseg_osuda import InputError, adapt
from mmseg_osuda.io.config_files import read_config


@pytest.mark.parametrize(
    'options, message',
    [
        ({'optim_wraper.optimizer.lr': 1}, 'Did you mean optim_wrapper'),
        ({'optim_wrapper.optimizer.learning_rate': 1}, 'nothing reads optim_wrapper.optimizer.learning_rate'),
        ({'optim_wrapper': dict(optimiser=dict(lr=1))}, 'Did you mean optim_wrapper.optimizer'),
        ({'model.labelling.priors': 1}, 'Did you mean model.labelling.prior'),
        ({'model.refiner.L2': 1}, 'nothing reads model.refiner.L2'),
        ({'model.norm_stat': 'frozen'}, 'Did you mean model.norm_stats'),
        ({'model.segmentor.backbone.frozen': 1}, 'nothing reads model.segmentor.backbone.frozen'),
        ({'train_dataloader.batchsize': 1}, 'Did you mean train_dataloader.batch_size'),
        ({'train_dataloader.dataset.colage': False}, 'Did you mean train_dataloader.dataset.collage'),
        ({'default_hooks.checkpoints.interval': 1}, 'Did you mean default_hooks.checkpoint'),
        ({'param_scheduler.1.pow': 1}, 'nothing reads param_scheduler.1.pow'),
        ({'param_scheduler.7.power': 1}, 'does not fit'),
        ({'schedule.min': 1}, 'nothing reads schedule.min'),
        ({'optim_wrapper.clip_grad.maxnorm': 1}, 'Did you mean optim_wrapper.clip_grad.max_norm'),
        ({'optim_wrapper.paramwise_cfg.custom_keys.head.lr_mul': 1}, 'head.lr_mult'),
        ({'default_hooks.checkpoint.every': 1}, 'nothing reads default_hooks.checkpoint.every'),
        ({'optim_wrapper.optimizer.type': 'Adamw'}, 'nothing is registered'),
        ({'schedule.least': 'x'}, "schedule.least='x' has the wrong type"),
        ({'schedul.least': 1}, 'Did you mean schedule'),
        ({'augment.colors': 0}, 'Did you mean augment.colours'),
        ({'by_size.label_one_in': 0}, 'by_size.label_one_in=0 is invalid'),
        ({'train_dataloader.batch_size': 'x'}, "train_dataloader.batch_size='x' is invalid"),
        ({'work_dir': 'shared'}, 'Use --out'),
        ({'method.uses_encoder': False}, 'Use --method'),
        ({'lr': 1}, 'nothing reads lr'),
    ],
    ids=str,
)
def test_adapt_refuses_invalid_option_before_writing(options, message, encoder, user_config, source, data, tmp_path):
    with pytest.raises(InputError, match=message):
        adapt(user_config, source, data / 'night/images', tmp_path / 'out', encoder=encoder, options=options)
    assert not (tmp_path / 'out').exists()


def test_adapt_accepts_keys_absent_from_the_recipe(encoder, user_config, source, data, tmp_path):
    options = {
        'compile': False,
        'model.norm_stats': 'frozen',
        'model.channels_last': False,
        'model.labelling.amp': False,
        'model.refiner.follow_edges': False,
        'model.segmentor.backbone.frozen_stages': 1,
        'optim_wrapper.dtype': 'float32',
        'optim_wrapper.clip_grad.max_norm': 1,
        'optim_wrapper.paramwise_cfg.custom_keys.head.lr_mult': 2,
        'optim_wrapper.optimizer.eps': 1e-6,
        'train_dataloader.pin_memory': False,
        'train_dataloader.dataset.collage': False,
        'default_hooks.checkpoint.save_optimizer': False,
        'default_hooks.cache.type': 'EmptyCacheHook',
        'randomness.deterministic': False,
        'param_scheduler.1.eta_min': 1e-6,
        'model.labelling.only_refined': False,
    }
    result = adapt(user_config, source, data / 'day/images', tmp_path, encoder=encoder, options=options, max_iters=2)
    config = read_config(result.config)
    for key, value in options.items():
        assert reduce(lambda node, part: node[int(part) if part.isdecimal() else part], key.split('.'), config) == value
    assert result.summary['iterations'] == 2
