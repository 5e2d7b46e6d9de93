import os
from collections import OrderedDict
from pathlib import Path

import addict
import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from safetensors.torch import save_file

from mmseg_osuda import InputError
from mmseg_osuda.io.checkpoints.checkpoint_reader import load_checkpoint_safely, read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint


def test_load_checkpoint_safely_matches_torch_load(source):
    actual, expected = load_checkpoint_safely(source), torch.load(source, 'cpu', weights_only=False)
    torch.testing.assert_close(actual['state_dict'], expected['state_dict'])
    torch.testing.assert_close(actual['optimizer']['state'], expected['optimizer']['state'])
    history = actual['message_hub']['log_scalars']['train/loss']
    assert isinstance(history, HistoryBuffer)
    assert actual['meta'] == expected['meta']
    assert history.statistics('mean') == expected['message_hub']['log_scalars']['train/loss'].mean()


@pytest.mark.parametrize('zipped', [True, False])
def test_read_checkpoint_executes_no_code(zipped, tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'ran'),)

    meta = dict(CLASSES=('a',), PALETTE=np.array([[1, 2, 3]]), extra=MkdirOnUnpickle())
    content = dict(state_dict={'module.w': torch.ones(2)}, meta=meta)
    torch.save(content, tmp_path / 'a.pth', _use_new_zipfile_serialization=zipped)
    weights, dataset_meta = read_checkpoint(tmp_path / 'a.pth')
    assert weights['w'].tolist() == [1, 1]
    assert dataset_meta['palette'] == [[1, 2, 3]]
    assert not (tmp_path / 'ran').exists()


def test_read_checkpoint_requires_trust_variable_for_pickled_model(tmp_path, monkeypatch):
    torch.save(model := torch.nn.Linear(1, 1), tmp_path / 'a.pth')
    with pytest.raises(InputError, match='a.pth.*OSUDA_TRUST_CHECKPOINTS=1'):
        read_checkpoint(tmp_path / 'a.pth')
    monkeypatch.setenv('OSUDA_TRUST_CHECKPOINTS', '1')
    assert read_checkpoint(tmp_path / 'a.pth').weights['bias'] == model.bias


def test_read_checkpoint_supports_safetensors(tmp_path):
    save_file(dict(w=torch.ones(2)), tmp_path / 'a.safetensors')
    assert read_checkpoint(tmp_path / 'a.safetensors').weights['w'].tolist() == [1, 1]


def test_read_checkpoint_rejects_corrupt_and_missing_files(source, tmp_path):
    (tmp_path / 'truncated.pth').write_bytes(source.read_bytes()[:5000])
    (tmp_path / 'page.pth').write_text('<html>Quota exceeded</html>')
    for name in ('truncated.pth', 'page.pth', 'absent.pth'):
        with pytest.raises(InputError, match=name):
            read_checkpoint(tmp_path / name)


@pytest.fixture
def save_and_read(tmp_path):
    def round_trip(content, **options):
        torch.save(content, tmp_path / 'a.pth', **options)
        return read_checkpoint(tmp_path / 'a.pth')

    return round_trip


class TensorSubclass(torch.Tensor):
    pass


def set_attributes(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


SUPPORTED_WEIGHT_TYPES = {
    'parameter': torch.nn.Parameter,
    'parameter with attributes': lambda x: set_attributes(torch.nn.Parameter(x), directory=Path('a')),
    'tensor with attributes': lambda x: set_attributes(x, is_initialised=True),
    'subclass': lambda x: x.as_subclass(TensorSubclass),
    'float16': lambda x: x.half(),
    'bfloat16': lambda x: x.bfloat16(),
    'float8': lambda x: x.to(torch.float8_e4m3fn),
    'numpy': lambda x: x.numpy(),
    'big-endian numpy': lambda x: x.numpy().astype('>f4'),
}


@pytest.mark.parametrize('weight_type', SUPPORTED_WEIGHT_TYPES)
@pytest.mark.parametrize('protocol', [2, 5])
def test_read_checkpoint_converts_weight_to_float32_tensor(weight_type, protocol, save_and_read):
    if weight_type == 'float8' and not hasattr(torch._utils, '_rebuild_tensor_v3'):
        pytest.skip('this torch cannot save float8')
    values = torch.tensor([[0.5, -2.0], [3.0, 0.25]])
    weight = SUPPORTED_WEIGHT_TYPES[weight_type](values.clone())
    actual = save_and_read({'conv.weight': weight}, pickle_protocol=protocol).weights['conv.weight']
    assert type(actual) is torch.Tensor
    assert actual.dtype == torch.float32
    assert actual.equal(values)


UNSUPPORTED_WEIGHT_TYPES = {
    'subclass with a scale': lambda x: set_attributes(x.as_subclass(TensorSubclass), scale=0.1),
    'sparse': lambda x: x.to_sparse(),
    'sparse parameter': lambda x: torch.nn.Parameter(x.to_sparse()),
    'quantised': lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    'meta': lambda x: x.to('meta'),
    'object': lambda x: Path('shard'),
    'text': lambda x: np.array(['a']),
    'None': lambda x: None,
}


@pytest.mark.parametrize(
    'weight_type, trust',
    [
        *((weight_type, '0') for weight_type in UNSUPPORTED_WEIGHT_TYPES),
        *((weight_type, '1') for weight_type in ('sparse', 'quantised', 'meta')),
    ],
)
def test_read_checkpoint_error_names_unsupported_weight(weight_type, trust, save_and_read, monkeypatch):
    monkeypatch.setenv('OSUDA_TRUST_CHECKPOINTS', trust)
    state = {'conv.weight': UNSUPPORTED_WEIGHT_TYPES[weight_type](torch.ones(2, 2)), 'conv.bias': torch.ones(2)}
    with pytest.raises(InputError, match=r'a.pth has weights that are not plain tensors \(conv.weight\)'):
        save_and_read(dict(state_dict=state))


class CustomDict(dict):
    pass


STATE_DICT = {'conv.bias': torch.ones(2)}


@pytest.mark.parametrize('outer', [dict, ConfigDict, addict.Dict])
@pytest.mark.parametrize('inner', [ConfigDict, addict.Dict, OrderedDict, CustomDict])
def test_read_checkpoint_converts_metadata_from_dict_subclasses(outer, inner, save_and_read):
    expected = dict(classes=('a', 'b'), palette=[[1, 2, 3], [4, 5, 6]], label_map={1: 0})
    stored = inner(expected | dict(label_map=inner(expected['label_map'])))
    actual = save_and_read(dict(state_dict=STATE_DICT, meta=outer(dataset_meta=stored))).dataset_meta
    assert actual == expected
    assert type(actual['label_map']) is dict


@pytest.mark.parametrize('trust', ['0', '1'])
def test_read_and_save_retain_only_builtin_metadata(trust, save_and_read, tmp_path, monkeypatch):
    monkeypatch.setenv('OSUDA_TRUST_CHECKPOINTS', trust)
    supported = dict(classes=np.array(['a', 'b'], object), palette=torch.tensor([[1, 2, 3]]), ids=range(2))
    unsupported = dict(root=Path('a'), nested=ConfigDict(files=[Path('a')]), by_file={Path('a'): 1}, cls=Path)
    expected = dict(classes=['a', 'b'], palette=[[1, 2, 3]], ids=[0, 1])
    checkpoint = save_and_read(dict(state_dict=STATE_DICT, meta=dict(dataset_meta=supported | unsupported)))
    assert checkpoint.dataset_meta == expected
    save_inference_checkpoint(
        tmp_path / 'b.pth', STATE_DICT, load_checkpoint_safely(tmp_path / 'a.pth')['meta']['dataset_meta']
    )
    assert torch.load(tmp_path / 'b.pth', weights_only=True)['meta'] == dict(dataset_meta=expected)


@pytest.mark.parametrize('meta', [None, 'text', Path('a'), dict(dataset_meta='cityscapes')])
def test_read_checkpoint_ignores_non_dict_metadata(meta, save_and_read):
    assert save_and_read(dict(state_dict=STATE_DICT, meta=meta)).dataset_meta == {}
