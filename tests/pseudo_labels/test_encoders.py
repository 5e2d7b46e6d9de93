"""DINOv2, where its files come from, and the cache of its features."""

import errno
import json
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mmseg_osuda import InputError
from mmseg_osuda.pseudo_labels.encoders import DEFAULT_ENCODER, dinov2, find_encoder
from mmseg_osuda.pseudo_labels.encoders.disk_cache import DiskCache
from mmseg_osuda.pseudo_labels.encoders.feature_extractor import FeatureExtractor

CPU, GRID = torch.device('cpu'), (3, 5)
PINNED = 'ed25f3a31f01632728cabb09d1542f84ab7b0056'


def make_image(seed=0, shape=(12, 20, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def encode(directory, image=None, grid=GRID, amp=False):
    """Encode as a new run would: with a new extractor, which shares only the disk cache."""
    return FeatureExtractor(directory, CPU, amp).extract([make_image() if image is None else image], grid)[0]


@torch.no_grad()
def run_network(directory, inputs):
    """Return the (h, w, C) float32 features of a (3, H, W) normalised image."""
    encoder = dinov2.DINOv2Encoder(str(directory))
    encoder.prepare(CPU, use_bfloat16=False)
    return encoder(inputs[None])[0].movedim(0, 2)


def list_files(directory):
    return sorted(path for path in directory.rglob('*') if path.is_file())


def change_config(directory, **changes):
    config = directory / 'config.json'
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv('OSUDA_CACHE', str(tmp_path / 'cache'))
    monkeypatch.delenv('OSUDA_CACHE_GB', raising=False)
    return tmp_path / 'cache'


@pytest.fixture
def encoder_copy(encoder, tmp_path):
    return shutil.copytree(encoder, tmp_path / 'encoder')


@pytest.fixture
def forward():
    """Counts the images that reach the network."""
    network = dinov2.VisionTransformer
    with mock.patch.object(network, 'forward', autospec=True, side_effect=network.forward) as spy:
        yield spy


@pytest.mark.parametrize('grid', [(3, 5), (8, 8), (9, 11)], ids=['fewer', 'as_learned', 'more'])
@pytest.mark.parametrize('variant', ['Dinov2', 'Dinov2WithRegisters'])
def test_dinov2_matches_transformers(variant, grid, tmp_path):
    transformers = pytest.importorskip('transformers')
    sizes = dict(hidden_size=12, num_hidden_layers=2, num_attention_heads=3, mlp_ratio=2, image_size=32, patch_size=4)
    reference = getattr(transformers, f'{variant}Model')(getattr(transformers, f'{variant}Config')(**sizes)).eval()
    for weight in reference.parameters():
        weight.data.normal_(0, 0.5)
    reference.save_pretrained(tmp_path)
    bgr = make_image(shape=(4 * grid[0], 4 * grid[1], 3))
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    rgb = (torch.from_numpy(bgr).flip(2) / 255 - mean) / std
    leading = 1 + getattr(reference.config, 'num_register_tokens', 0)
    expected = reference(rgb.permute(2, 0, 1)[None]).last_hidden_state[0, leading:].view(*grid, 12)
    torch.testing.assert_close(run_network(tmp_path, rgb.permute(2, 0, 1)), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(encode(tmp_path, bgr, grid).float(), expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    'preprocessor, normalise',
    [
        (dict(image_mean=[0.1, 0.5, 0.9], image_std=0.25), lambda x: (x / 255 - torch.tensor([0.1, 0.5, 0.9])) / 0.25),
        (dict(do_normalize=False, rescale_factor=0.01), lambda x: x / 100),
        (dict(do_rescale=False, image_mean=[9, 9, 9], image_std=[50, 50, 50]), lambda x: (x - 9) / 50),
    ],
)
def test_normalisation_is_read_from_the_preprocessor_config(preprocessor, normalise, encoder_copy):
    bgr = make_image(shape=(6, 10, 3))
    encode(encoder_copy, bgr)  # The cached features must not be served.
    (encoder_copy / 'preprocessor_config.json').write_text(json.dumps(preprocessor))
    expected = run_network(encoder_copy, normalise(torch.from_numpy(bgr).flip(2).float()).permute(2, 0, 1))
    torch.testing.assert_close(encode(encoder_copy, bgr).float(), expected, rtol=2e-3, atol=1e-4)


def test_batch_matches_single_images_and_encodes_only_cache_misses(encoder, forward, monkeypatch):
    images = [make_image(0), make_image(1, (30, 50, 3)), make_image(2), make_image(1, (30, 50, 3))]
    encode(encoder, images[0])
    batched = FeatureExtractor(encoder, CPU, amp=False).extract(images, GRID)
    assert [len(call.args[1]) for call in forward.call_args_list] == [1, 2]
    monkeypatch.setenv('OSUDA_CACHE_GB', '0')
    torch.testing.assert_close(batched, torch.stack([encode(encoder, image) for image in images]))


def test_greyscale_and_float_images_match_their_bgr_equivalent(encoder):
    grey, features = make_image(shape=(6, 10)), partial(encode, encoder)
    expected = features(np.dstack([grey] * 3), GRID)
    for image in (grey, grey[..., None], grey.astype(np.float32), np.dstack([grey] * 3).astype(np.float64)):
        torch.testing.assert_close(features(image, GRID), expected)


def test_encoding_preserves_the_rng_state(encoder):
    before = torch.get_rng_state()
    encode(encoder)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize('name', ['config.json', 'model.safetensors'])
@pytest.mark.parametrize('content', [None, 'A pointer to the real file.', '[1]'])
def test_missing_or_damaged_file_is_refused(name, content, encoder_copy):
    (encoder_copy / name).unlink()
    if content:
        (encoder_copy / name).write_text(content)
    with pytest.raises(InputError, match='missing or damaged.*--encoder DIR.*--encoder none'):
        find_encoder(str(encoder_copy))


def test_weights_that_mismatch_the_config_are_refused(encoder_copy):
    change_config(encoder_copy, num_hidden_layers=1, num_attention_heads=2, mlp_ratio=4)
    with pytest.raises(InputError, match='missing or damaged'):
        encode(encoder_copy)


@pytest.mark.parametrize('change', [dict(model_type='vit'), dict(use_swiglu_ffn=True)])
def test_unsupported_architecture_is_refused(change, encoder_copy):
    change_config(encoder_copy, **change)
    with pytest.raises(InputError, match='not supported'):
        find_encoder(str(encoder_copy))


@pytest.fixture
def download(encoder, tmp_path, monkeypatch):
    """Stands in for the hub, and for its client's cache: puts a model there as the newest commit of ``name``."""
    hub = tmp_path / 'hub'
    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_CACHE', str(hub))
    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_OFFLINE', True)

    def put(name, commit):
        repository = hub / f'models--{name.replace("/", "--")}'
        shutil.copytree(encoder, repository / 'snapshots' / commit)
        (repository / 'refs').mkdir(exist_ok=True)
        (repository / 'refs' / 'main').write_text(commit)

    return put


def test_default_encoder_is_pinned_and_other_names_follow_the_hub(download):
    revisions = {DEFAULT_ENCODER: set(), 'someone/dinov2': set()}
    for name, seen_revisions in revisions.items():
        for commit in (PINNED, 'f' * 40):
            download(name, commit)
            seen_revisions.add(dinov2.DINOv2Encoder(name).revision)
    assert find_encoder(DEFAULT_ENCODER).commit == PINNED
    assert [len(seen_revisions) for seen_revisions in revisions.values()] == [1, 2]


def test_cached_default_encoder_opens_offline(download, encoder):
    download(DEFAULT_ENCODER, PINNED)
    with mock.patch.object(huggingface_hub, 'hf_hub_download', side_effect=ConnectionError):
        assert torch.equal(encode(DEFAULT_ENCODER), encode(encoder))


def test_unavailable_hub_name_is_refused(download):
    with pytest.raises(InputError, match=f'{DEFAULT_ENCODER} is missing'):
        find_encoder(DEFAULT_ENCODER)


def test_cache_hit_loads_no_weights_and_matches_a_miss(encoder, cache, monkeypatch):
    monkeypatch.setenv('OSUDA_CACHE_GB', '0')
    off = encode(encoder)
    assert not cache.exists()
    monkeypatch.delenv('OSUDA_CACHE_GB')
    miss = encode(encoder)
    with mock.patch.object(dinov2, 'load_file', side_effect=AssertionError('The weights were loaded.')):
        hit = encode(encoder)
    for features in (miss, hit):
        torch.testing.assert_close(features, off, rtol=0, atol=0, check_stride=True)


def test_cache_key_ignores_paths_and_memory_layout(encoder, encoder_copy, forward):
    encode(encoder)
    encode(encoder_copy, np.asfortranarray(make_image()))
    assert forward.call_count == 1


def test_cache_key_covers_all_that_changes_the_features(encoder_copy, forward, monkeypatch):
    def is_cache_miss(**arguments):
        forward.reset_mock()
        encode(encoder_copy, **arguments)
        return forward.called

    assert is_cache_miss()
    assert not is_cache_miss()
    retouched = make_image()
    retouched[-1, -1, -1] ^= 1
    assert is_cache_miss(image=retouched)
    assert is_cache_miss(image=make_image().reshape(20, 12, 3))
    assert is_cache_miss(grid=(5, 3))
    monkeypatch.setattr(
        'mmseg_osuda.pseudo_labels.encoders.feature_extractor.has_native_bf16', lambda device_type: True
    )
    assert is_cache_miss(amp=True)
    change_config(encoder_copy, layer_norm_eps=0.1)
    assert is_cache_miss()
    weights = {key: value + 1 for key, value in load_file(encoder_copy / 'model.safetensors').items()}
    save_file(weights, encoder_copy / 'model.safetensors')
    assert is_cache_miss()


@pytest.mark.parametrize(
    'damage',
    [lambda data: b'', lambda data: bytes(4), lambda data: data[:-2], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=['empty', 'zeros', 'cut_short', 'one_bit'],
)
def test_damaged_cache_entry_is_rewritten(damage, encoder, cache):
    expected = encode(encoder)
    [entry] = list_files(cache)
    content = entry.read_bytes()
    entry.write_bytes(damage(content))
    assert torch.equal(encode(encoder), expected)
    assert entry.read_bytes() == content


def test_cache_is_off_without_a_configured_directory(encoder, tmp_path, monkeypatch):
    for variable in ('OSUDA_CACHE', 'XDG_CACHE_HOME', 'HOME'):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    encode(encoder)
    assert len(list_files(tmp_path / 'OSUDA_CACHE/features')) == 1
    monkeypatch.setenv('OSUDA_CACHE', '')
    encode(encoder)
    assert len(list_files(tmp_path)) == 1


def test_cache_files_are_private(encoder, cache):
    encode(encoder)
    [entry] = list_files(cache)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, entry.parent)] == [0o600, 0o700]


@pytest.mark.parametrize('size', ['ten', '-1', 'nan'])
def test_invalid_cache_limit_is_refused(size, encoder, monkeypatch):
    monkeypatch.setenv('OSUDA_CACHE_GB', size)
    with pytest.raises(InputError, match=f"OSUDA_CACHE_GB is '{size}'"):
        encode(encoder)


@pytest.mark.parametrize(('gigabytes', 'entry_count'), [('0.0000035', 3), ('0.0000005', 0)])
def test_cache_limit_is_in_gigabytes(gigabytes, entry_count, encoder, cache, monkeypatch):
    """An entry here is a little over 1,000 bytes."""
    monkeypatch.setenv('OSUDA_CACHE_GB', gigabytes)
    for seed in range(5):
        encode(encoder, make_image(seed))
    assert len(list_files(cache)) == entry_count


@pytest.mark.parametrize(
    ('owner', 'call', 'code'),
    [(Path, 'mkdir', errno.EROFS), (Path, 'write_bytes', errno.ENOSPC), (os, 'utime', errno.EROFS)],
)
def test_cache_tolerates_a_read_only_or_full_disk(owner, call, code, encoder, cache, forward):
    expected = encode(encoder)
    with mock.patch.object(owner, call, side_effect=OSError(code, os.strerror(code))):
        assert torch.equal(encode(encoder), expected)
        assert forward.call_count == 1
        assert encode(encoder, make_image(1)).shape == expected.shape
    assert not list(cache.rglob('.partial-*'))


def test_cache_leaves_free_disk_space(encoder, cache, monkeypatch):
    monkeypatch.setattr(shutil, 'disk_usage', lambda path: SimpleNamespace(free=10**8))
    encode(encoder)
    assert not list_files(cache)


def test_cache_evicts_the_least_recently_used_entry(cache):
    directory = DiskCache(cache, limit=3500)
    for key in 'abcad':
        if directory.get(key) is None:
            directory.put(key, bytes(1000))
        time.sleep(0.02)  # File times are coarse.
    assert [key for key in 'abcd' if directory.get(key)] == ['a', 'c', 'd']


def test_cache_deletes_only_its_own_files(cache):
    cache.mkdir()
    others = [cache / name for name in ('.partial-0.png', f'{"0" * 64}.safetensors', 'notes.txt')]
    stale_temporary_file = cache / '.partial-0.osuda-features'
    for file in (*others, stale_temporary_file):
        file.write_bytes(bytes(5000))
    DiskCache(cache, limit=1500).put('z', bytes(1000))
    assert list_files(cache) == [*others, cache / 'z.osuda-features']


def test_full_cache_keeps_its_limit_with_few_scans(cache):
    directory = DiskCache(cache, limit=30_000)
    with mock.patch.object(directory, '_scan_entries', wraps=directory._scan_entries) as scan:
        for index in range(600):
            directory.put(str(index), bytes(96))
            if index % 7 == 0:
                assert min(index, 280) < len(os.listdir(cache)) <= 300
    assert scan.call_count <= 600 / 15


def test_concurrent_cache_writers_never_read_a_wrong_entry(cache):
    def read_and_write(seed):
        directory, matches = DiskCache(cache, limit=50_000), []
        for index in np.random.default_rng(seed).integers(8, size=200):
            content = bytes([index]) * 10_000
            if stored := directory.get(str(index)):
                matches.append(stored == content)
            else:
                directory.put(str(index), content)
        return matches

    with ThreadPoolExecutor(4) as pool:
        assert [set(matches) for matches in pool.map(read_and_write, range(4))] == [{True}] * 4
    assert not list(cache.glob('.partial-*'))


def test_blockwise_attention_matches_reference():
    query, key, value = torch.randn(3, 2, 3, 300, 8, dtype=torch.float64)
    expected = torch.einsum('bhqc,bhkc->bhqk', query, key).div(8**0.5).softmax(3) @ value
    torch.testing.assert_close(dinov2.attend_in_blocks(query, key, value), expected)
