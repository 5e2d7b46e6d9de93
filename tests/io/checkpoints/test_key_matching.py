import copy

import pytest
import torch
from mmseg.models import EncoderDecoder
from support import assert_same_weights, build_random_model, make_tiny_model_config

from mmseg_osuda import InputError
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.checkpoints.key_matching import match_weights
from mmseg_osuda.models.builder import load_segmentor_weights

BIAS = 'decode_head.conv_seg.bias'


@pytest.mark.parametrize(
    'key',
    [
        'data_preprocessor.mean',
        'auxiliary_head.conv_seg.weight',
        'decode_head.loss_decode.class_weight',
        'discriminator.0.weight',
    ],
)
def test_match_weights_omits_keys_unused_in_inference(key):
    state = build_random_model(make_tiny_model_config(), seed=1).state_dict()
    assert_same_weights(
        match_weights(build_random_model(make_tiny_model_config()), state | {key: torch.ones(3)}), state
    )


@pytest.mark.parametrize(
    'key, value, problem',
    [
        ('neck.0.weight', torch.ones(3), 'not in the model'),
        ('backbone.layer1.2.conv1.weight', torch.ones(3), 'not in the model'),
        (BIAS, torch.ones(5, dtype=torch.int8), 'not floating-point'),
        (BIAS, torch.ones(6), 'wrong shape'),
    ],
)
def test_match_weights_rejects_mismatch_without_modifying_model(key, value, problem):
    model = build_random_model(make_tiny_model_config())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=f'{problem}: {key}'):
        match_weights(model, build_random_model(make_tiny_model_config(), seed=1).state_dict() | {key: value})
    assert_same_weights(model.state_dict(), before)


class KeyRenamingSegmentor(EncoderDecoder):
    def _load_from_state_dict(self, state_dict, *args):
        if 'decode_head.old_bias' in state_dict:
            state_dict[BIAS] = state_dict.pop('decode_head.old_bias')
        super()._load_from_state_dict(state_dict, *args)


@pytest.mark.parametrize('use_adapter', [False, True])
def test_match_weights_supports_key_renaming_on_load(use_adapter):
    config = make_tiny_model_config(type=KeyRenamingSegmentor)
    state = build_random_model(config, seed=1).state_dict()
    old_state = {key.replace(BIAS, 'decode_head.old_bias'): value for key, value in state.items()}
    model = build_random_model(dict(type='TwoViewAdapter', segmentor=config) if use_adapter else config)
    assert_same_weights(match_weights(model, old_state), state)
    assert_same_weights(load_segmentor_weights(model, old_state).state_dict(), state)


def test_match_weights_resizes_mmpretrain_vit_position_embedding():
    models = pytest.importorskip('mmpretrain.models')
    arch = dict(embed_dims=8, num_layers=1, num_heads=1, feedforward_channels=8)
    small, large = (models.VisionTransformer(arch, img_size=size) for size in (32, 64))
    matched = match_weights(large, small.state_dict())
    large.load_state_dict(small.state_dict())
    assert_same_weights(matched, large.state_dict())


class VersionedSegmentor(EncoderDecoder):
    """Version 1 stored the negated bias."""

    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, metadata, *args):
        if metadata.get('version', 1) < 2:
            state_dict[BIAS] = -state_dict[BIAS]
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


@pytest.mark.parametrize('version, sign', [(1, -1), (2, 1)])
def test_module_versions_are_preserved_by_read_match_and_save(version, sign, tmp_path):
    config = make_tiny_model_config(type=VersionedSegmentor)
    state = build_random_model(config, seed=1).state_dict()
    state._metadata['']['version'] = version
    torch.save(state, tmp_path / 'a.pth')
    save_inference_checkpoint(
        tmp_path / 'b.pth', match_weights(build_random_model(config), read_checkpoint(tmp_path / 'a.pth').weights), {}
    )
    model = load_segmentor_weights(
        build_random_model(config), torch.load(tmp_path / 'b.pth', weights_only=True)['state_dict']
    )
    assert model.decode_head.conv_seg.bias.equal(sign * state[BIAS])
    assert state[BIAS].any()
