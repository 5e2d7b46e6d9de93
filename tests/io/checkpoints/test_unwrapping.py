from types import SimpleNamespace

import pytest
import torch
from mmengine.hooks import EMAHook
from support import assert_same_weights, build_random_model, make_tiny_model_config
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

from mmseg_osuda import InputError
from mmseg_osuda.io.checkpoints.unwrapping import extract_weights


@pytest.fixture
def model():
    return build_random_model(make_tiny_model_config())


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def perturb_weights(state):
    return {key: value + 1 for key, value in state.items()}


LAYOUTS = {
    'DDP': lambda state: dict(state_dict=add_prefix('module.', state)),
    'compiled in DDP': lambda state: add_prefix('module._orig_mod.', state),
    'DDP compiled': lambda state: add_prefix('_orig_mod.module.module.', state),
    'FSDP': lambda state: add_prefix(
        '_fsdp_wrapped_module.', {key.replace('.', '._fsdp_wrapped_module.'): state[key] for key in state}
    ),
    'mmcv EMA': lambda state: dict(
        state_dict=state | {'ema_' + key.replace('.', '_'): value for key, value in perturb_weights(state).items()}
    ),
    'DeepSpeed': lambda state: dict(module=state, ds_version='0.14', global_steps=9),
    'model': lambda state: dict(ema=perturb_weights(state), model=state, best=torch.tensor(0.5)),
    'model_state_dict': lambda state: dict(model=dict(type='EncoderDecoder'), model_state_dict=state, epoch=3),
    'nested': lambda state: dict(model=dict(state_dict=state)),
    'custom container': lambda state: dict(
        net=state, net_ema=perturb_weights(state), optimizer=dict(state={0: dict(step=torch.ones(1))})
    ),
    'Lightning': lambda state: dict(
        state_dict=add_prefix('model._orig_mod.', state) | {'criterion.weight': torch.ones(5)}
    ),
    'custom prefix': lambda state: add_prefix('net.module.', state),
    'DAFormer': lambda state: (
        add_prefix('ema_model.', perturb_weights(state))
        | add_prefix('model.', state)
        | add_prefix('imnet_model.', perturb_weights(state))
    ),
    'thop': lambda state: state | {key: torch.zeros(1) for key in ('total_ops', 'backbone.layer1.total_params')},
    'metadata among the weights': lambda state: state | dict(epoch=3, meta={}),
}


@pytest.mark.parametrize('layout', LAYOUTS)
def test_extract_weights_unwraps_layout(layout, model):
    state = model.state_dict()
    assert_same_weights(extract_weights(LAYOUTS[layout](state), 'a.pth'), state)


def test_extract_weights_preserves_module_versions_through_torch_wrappers(model):
    state = model.state_dict()
    averaged = AveragedModel(model)
    averaged.module.backbone.layer1 = checkpoint_wrapper(averaged.module.backbone.layer1)
    averaged.module.backbone = torch.compile(averaged.module.backbone)
    assert 'module.backbone._orig_mod.conv1.weight' in averaged.state_dict()
    actual = extract_weights(averaged.state_dict(), 'a.pth')
    assert_same_weights(actual, state)
    assert actual._metadata == state._metadata


def test_extract_weights_returns_averaged_weights_of_ema_hook(model):
    hook, runner = EMAHook(), SimpleNamespace(model=model)
    hook.before_run(runner)
    model.decode_head.conv_seg.bias.data += 1  # Simulate a training step, after which the average lags.
    checkpoint = dict(state_dict=model.state_dict())
    hook.before_save_checkpoint(runner, checkpoint)
    actual = extract_weights(checkpoint, 'a.pth')['decode_head.conv_seg.bias'].clone()
    assert not actual.equal(model.decode_head.conv_seg.bias)
    hook.before_test_epoch(runner)
    assert actual.equal(model.decode_head.conv_seg.bias)


@pytest.mark.parametrize(
    'keys',
    [
        ['backbone.module.weight', 'backbone.model.weight', 'decode_head.ema_in_conv.weight'],
        ['decode_head.sources.0.decode_head.weight'],
        ['backbone.weight', 'refiner.decode_head.weight'],
        ['model.conv1.weight'],
    ],
)
def test_extract_weights_preserves_layer_names_that_resemble_wrappers(keys):
    assert list(extract_weights(dict.fromkeys(keys, torch.ones(1)), 'a.pth')) == keys


@pytest.mark.parametrize(
    'layout, message',
    [
        (lambda state: dict(student=state, teacher=perturb_weights(state)), r'several models \(student, teacher\)'),
        (
            lambda state: add_prefix('student.', state) | add_prefix('teacher.', perturb_weights(state)),
            r'several models \(student., teacher.\)',
        ),
        (lambda state: state | add_prefix('module.', perturb_weights(state)), 'backbone.conv1.weight twice'),
        (lambda state: dict(state_dict={}, meta={}), 'no state dict'),
        (lambda state: dict(epoch=3), 'no state dict'),
        (lambda state: dict(enumerate(state.values())), 'no state dict'),
        (lambda state: list(state.values()), 'no state dict'),
    ],
)
def test_extract_weights_rejects_ambiguous_or_empty_checkpoint(layout, message, model):
    with pytest.raises(InputError, match=f'a.pth holds {message}'):
        extract_weights(layout(model.state_dict()), 'a.pth')
