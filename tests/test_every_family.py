"""Compares predictions with stock MMSeg for one config of each model family, with only its sizes changed."""

import re
from contextlib import suppress
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmseg.apis import inference_model, init_model
from mmseg.models.decode_heads.ham_head import NMF2D
from PIL import Image
from stock_models import STOCK_CONFIGS_DIRECTORY, iterate_dicts, read_stock_config
from torch import nn

from mmseg_osuda import InputError, predict
from mmseg_osuda.apis.export import export
from mmseg_osuda.inference.onnx_network import create_session
from mmseg_osuda.io.config_files import write_config
from mmseg_osuda.models.builder import build_segmentor, load_segmentor_weights

WIDTH_DIVISOR = 8  # A ResNet then starts with 8 channels, the fewest that run in channels-last memory.
WIDTH_KEY_PATTERN = re.compile(r'channels|embed_dim|num_feats|out_dims|output_dims')
CROP = (64, 64)
IMAGE_SIZES = dict(scale=(128, 64), crop_size=CROP, size=CROP, stride=(48, 48), img_size=CROP)
ADE, CITY = '4xb4-80k_ade20k-512x512', '4xb2-40k_cityscapes-512x1024'
QUERIES = dict(num_queries=8, sos_token_num=8)  # A sum over many random queries gives one class everywhere.
HRNET = {
    f'backbone.extra.stage{n}': dict(num_modules=1, num_blocks=[1] * n, num_channels=[8, 16, 24, 32][:n])
    for n in (1, 2, 3, 4)
}
FOUR_LAYERS = {'backbone': dict(num_layers=4, out_indices=(0, 1, 2, 3))}

# Values: a config in the family's directory, and the sizes that `make_reduced_config` does not reduce correctly.
FAMILIES = {
    'ann': (f'ann_r50-d8_{CITY}', {}),
    'apcnet': (f'apcnet_r50-d8_{CITY}', {}),
    'beit': ('beit-base_upernet_8xb2-160k_ade20k-640x640', FOUR_LAYERS),
    'bisenetv1': ('bisenetv1_r18-d32-in1k-pre_4xb4-160k_cityscapes-1024x1024', {}),
    'bisenetv2': ('bisenetv2_fcn_4xb4-160k_cityscapes-1024x1024', {}),
    'ccnet': (f'ccnet_r50-d8_{CITY}', {}),
    'cgnet': ('cgnet_fcn_4xb4-60k_cityscapes-680x680', {'backbone.num_blocks': (2, 2)}),
    'convnext': (
        'convnext-tiny_upernet_8xb2-amp-160k_ade20k-512x512',
        {'backbone.arch': dict(_delete_=True, depths=[1] * 4, channels=[12, 24, 48, 96])},
    ),
    'danet': (f'danet_r50-d8_{CITY}', {}),
    'ddrnet': ('ddrnet_23_in1k-pre_2xb6-120k_cityscapes-1024x1024', {}),
    'deeplabv3': ('deeplabv3_r18-d8_4xb2-80k_cityscapes-769x769', {}),
    'deeplabv3plus': ('deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024', {}),
    'dmnet': (f'dmnet_r50-d8_{CITY}', {}),
    'dnlnet': (f'dnl_r50-d8_{CITY}', {}),
    'dpt': ('dpt_vit-b16_8xb2-160k_ade20k-512x512', FOUR_LAYERS),
    'emanet': ('emanet_r50-d8_4xb2-80k_cityscapes-769x769', {}),
    'encnet': (f'encnet_r50-d8_{CITY}', {}),
    'erfnet': (
        'erfnet_fcn_4xb4-160k_cityscapes-512x1024',
        # The first width includes the image's three channels.
        {'backbone': dict(enc_downsample_channels=(4, 8, 16), enc_stage_non_bottlenecks=(1, 4))},
    ),
    'fastfcn': (f'fastfcn_r50-d32_jpu_psp_{ADE}', {}),
    'fastscnn': ('fast_scnn_8xb4-160k_cityscapes-512x1024', {}),
    'fcn': ('fcn_r18-d8_4xb2-80k_cityscapes-512x1024', {}),
    'gcnet': (f'gcnet_r50-d8_{CITY}', {}),
    'hrnet': (f'fcn_hr18s_{CITY}', HRNET | {'decode_head': dict(in_channels=[8, 16, 24, 32], channels=16)}),
    'icnet': ('icnet_r18-d8-in1k-pre_4xb2-80k_cityscapes-832x832', {}),
    'isanet': (f'isanet_r50-d8_{CITY}', {}),
    'knet': ('knet-s3_r50-d8_fcn_8xb2-adamw-80k_ade20k-512x512', {}),
    'mae': ('mae-base_upernet_8xb2-amp-160k_ade20k-512x512', FOUR_LAYERS),
    'mask2former': (
        'mask2former_r50_8xb2-90k_cityscapes-512x1024',
        {'decode_head.pixel_decoder.encoder.num_layers': 1, 'decode_head.transformer_decoder.num_layers': 1},
    ),
    'maskformer': ('maskformer_r50-d32_8xb2-160k_ade20k-512x512', {'decode_head.transformer_decoder.num_layers': 1}),
    'mobilenet_v2': ('mobilenet-v2-d8_fcn_4xb2-80k_cityscapes-512x1024', {'backbone.widen_factor': 1 / WIDTH_DIVISOR}),
    'mobilenet_v3': (
        'mobilenet-v3-d8-s_lraspp_4xb4-320k_cityscapes-512x1024',
        {'decode_head.in_channels': (16, 16, 576)},
    ),
    'nonlocal_net': (f'nonlocal_r50-d8_{CITY}', {}),
    'ocrnet': (f'ocrnet_r101-d8_{CITY}', {'backbone.depth': 50}),
    'pidnet': ('pidnet-m_2xb6-120k_1024x1024-cityscapes', {}),
    'point_rend': ('pointrend_r50_4xb2-80k_cityscapes-512x1024', {'test_cfg.subdivision_num_points': 512}),
    'poolformer': (
        'fpn_poolformer_s12_8xb4-40k_ade20k-512x512',
        {'backbone.arch': dict(_delete_=True, layers=[1] * 4, embed_dims=[8, 16, 40, 64])},
    ),
    'psanet': (f'psanet_r50-d8_{CITY}', {'decode_head.mask_size': (9, 9)}),
    'pspnet': ('pspnet_r18-d8_4xb2-80k_cityscapes-512x1024', {}),
    'resnest': ('resnest_s101-d8_fcn_4xb2-80k_cityscapes-512x1024', {'backbone.depth': 50}),
    'san': ('san-vit-b16_voc12aug-640x640', {'text_encoder.num_layers': 1}),
    'segformer': ('segformer_mit-b0_8xb1-160k_cityscapes-1024x1024', {}),
    'segmenter': ('segmenter_vit-t_mask_8xb1-160k_ade20k-512x512', {'backbone.num_layers': 2}),
    'segnext': ('segnext_mscan-t_1xb16-adamw-160k_ade20k-512x512', {'backbone.depths': [1] * 4}),
    'sem_fpn': ('fpn_r50_4xb2-80k_cityscapes-512x1024', {}),
    'setr': ('setr_vit-l-mla_8xb1-160k_ade20k-512x512', FOUR_LAYERS),
    'stdc': ('stdc1_in1k-pre_4xb12-80k_cityscapes-512x1024', {}),
    'swin': ('swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512', {'backbone.depths': [2] * 4}),
    'twins': ('twins_svt-s_uperhead_8xb2-160k_ade20k-512x512', {'backbone.depths': [2] * 4}),
    'unet': ('unet-s5-d16_fcn_4xb4-40k_drive-64x64', {}),
    'upernet': (f'upernet_r18_{ADE}', {}),
    'vit': ('vit_deit-b16_upernet_8xb2-80k_ade20k-512x512', FOUR_LAYERS),
}
NOT_SEGMENTORS = {'vpd': 'it estimates depth', 'dsdl': 'it is a data format'}
LARGE_SCALES = {'mobilenet_v3': (784, 392)}  # Its head pools 49x49 features at stride 8.
# DMHead views its input, and PSAMask is a compiled op.
CONTIGUOUS_FAMILIES = {'dmnet', 'psanet'}
# docs/export.md names these.
FIXED_SIZE_FAMILIES = {'isanet'}
UNEXPORTABLE_FAMILIES = {'ccnet', 'dmnet', 'psanet', 'segnext', *(['icnet'] if torch.__version__ < '2.2' else [])}


def reduce_width(width):
    if isinstance(width, list | tuple):
        return type(width)(map(reduce_width, width))
    return width // WIDTH_DIVISOR if isinstance(width, int) and width % WIDTH_DIVISOR == 0 else width


def make_reduced_config(name):
    file, sizes = FAMILIES[name]
    config = read_stock_config(f'{name}/{file}')
    image_sizes = IMAGE_SIZES | dict(scale=LARGE_SCALES.get(name, IMAGE_SIZES['scale']))
    for node in iterate_dicts(config._cfg_dict):
        node.update({key: size for key, size in image_sizes.items() if isinstance(node.get(key), list | tuple)})
    for node in iterate_dicts(config.model):
        if str(node.get('type')).startswith('ResNe'):  # The configs leave these two at their defaults.
            node.update(stem_channels=node.get('stem_channels', 64), base_channels=64)
        node.update({key: count for key, count in QUERIES.items() if key in node})
        node.update({key: reduce_width(value) for key, value in node.items() if WIDTH_KEY_PATTERN.search(key)})
    config.merge_from_dict({f'model.{key}': value for key, value in sizes.items()})
    return config


def init_stock_model(config_file, checkpoint=None):
    return revert_sync_batchnorm(init_model(str(config_file), checkpoint, 'cpu'))


def make_random_image(seed, size):
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize(size)


def standardise_layer(layer, inputs, output):
    """Rescale ``layer`` so that ``output`` has zero channel means and unit variance, and return the new output."""
    axis = 1 if isinstance(layer, nn.Conv2d) else -1
    values = output.movedim(axis, -1).flatten(0, -2)
    centred = values - values.mean(0)
    if len(values) >= QUERIES['num_queries'] and centred.std() > 1e-4:
        layer.bias.sub_(values.mean(0)).div_(centred.std())
        layer.weight.div_(centred.std())
    return layer.forward(*inputs)


@torch.no_grad()
def randomise_weights(model):
    """Randomise the weights so that every layer affects the output, and masks contain several classes."""
    for name, weight in model.named_parameters():
        noise = torch.randn_like(weight)
        if weight.dim() < 2:
            weight += 0.1 * noise
        else:
            weight.copy_(noise if re.search('query_|token_embed', name) else noise * weight[0].numel() ** -0.5)
        if name.endswith('bn3.weight'):  # Unscaled, a ResNet's random blocks amplify rounding errors.
            weight *= 0.2
    # ConvNeXt's subclass of LayerNorm has its channels on another axis.
    affine = [
        layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear) or type(layer) is nn.LayerNorm
    ]
    hooks = [layer.register_forward_hook(standardise_layer) for layer in affine if layer.bias is not None]
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 1.0
    inference_model(model, [np.array(make_random_image(seed, (192, 96))) for seed in range(4)])
    # Standardise within a single image too.
    inference_model(model.eval(), np.array(make_random_image(0, (192, 96)))[..., ::-1])
    for hook in hooks:
        hook.remove()
    for name, weight in model.named_parameters():
        if 'cls_embed' in name:  # Each of MaskFormer's queries then predicts one class, as after training.
            weight *= 8


pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, scope='module')
def seed_bases_and_block_downloads():
    """Seed SegNeXt's head, which samples new bases per image even at inference, and forbid downloads."""
    build_bases = NMF2D._build_bases

    def build_seeded_bases(module, batch_size, *args, **kwargs):
        torch.manual_seed(0)
        return build_bases(module, 1, *args, **kwargs).repeat(batch_size, 1, 1)

    block_downloads = mock.patch('torch.hub.download_url_to_file', side_effect=AssertionError('a download was started'))
    with mock.patch.object(NMF2D, '_build_bases', build_seeded_bases), block_downloads:
        yield


def find_missing_dependency(error, config_file):
    """Describe the missing package or compiled op that caused ``error``, or return ``None``."""
    if isinstance(error, ImportError) or 'Please install' in str(error):
        return str(error.__cause__ or error).splitlines()[0]
    # Without MMDetection, MaskFormerHead gets another base class, which rejects its arguments.
    if isinstance(error, TypeError) and 'mmdet.' in config_file.read_text() and not find_spec('mmdet'):
        return 'mmdet is not installed'
    return None


@pytest.fixture(scope='module', params=[*FAMILIES, *NOT_SEGMENTORS])
def family(request, tmp_path_factory):
    """The family's files and stock model. Skips the test if stock MMSeg lacks a package or an op."""
    name, file = request.param, tmp_path_factory.mktemp('family') / 'config.py'
    if name in NOT_SEGMENTORS:
        pytest.skip(f'{name} is not a segmentor: {NOT_SEGMENTORS[name]}')
    torch.manual_seed(0)
    try:
        write_config(file, make_reduced_config(name))
        randomise_weights(model := init_stock_model(file))
    except Exception as error:
        if reason := find_missing_dependency(error, file):
            pytest.skip(f'stock MMSeg cannot run {name} here: {reason}')
        raise
    checkpoint = str(file.with_name('model.pth'))
    torch.save(dict(state_dict=model.state_dict(), meta=dict(dataset_meta={})), checkpoint)
    model = init_stock_model(file, checkpoint)  # Rebuilt, because SAN caches outputs of the earlier weights.
    return SimpleNamespace(name=name, files=(file, checkpoint), config=Config.fromfile(file), model=model)


def test_families_cover_every_shipped_config_directory():
    shipped = {file.parent.name for file in STOCK_CONFIGS_DIRECTORY.glob('*/*.py')} - {'_base_'}
    assert shipped == {*FAMILIES, *NOT_SEGMENTORS}


def test_predict_matches_stock_mmseg_mask(family, tmp_path):
    images, expected = tmp_path / 'images', {}
    images.mkdir()

    def add_image(name, image):
        expected[name] = inference_model(family.model, np.array(image)[..., ::-1]).pred_sem_seg.data[0].numpy()
        image.save(images / name)

    add_image('even.png', make_random_image(0, (192, 96)))
    with suppress(RuntimeError, AssertionError):  # In stock MMSeg, some models take only sizes divisible by 2**n.
        add_image('odd.png', make_random_image(0, (141, 83)))
    masks = predict(*family.files, images, tmp_path / 'out')

    class_fractions = np.bincount(expected['even.png'].ravel()) / expected['even.png'].size
    assert class_fractions.max() < 0.9, 'a nearly uniform mask would match trivially'
    first_id = int(any(transform.get('reduce_zero_label') for transform in family.config.test_pipeline))
    assert {mask.name for mask in masks} == set(expected)
    for mask in masks:
        mismatch_fraction = np.mean(np.array(Image.open(mask)) != expected[mask.name] + first_id)
        assert mismatch_fraction < 0.001, f'{mismatch_fraction:.2%} of {mask.name} differs'


def test_build_segmentor_memory_format_preserves_batch_logits(family):
    """Merging the batch and channel axes by ``.view`` fails only with two images or more."""
    segmentor = load_segmentor_weights(build_segmentor(family.config.model), family.model.state_dict())
    segmentor.cfg = family.model.cfg
    batch = [np.array(make_random_image(seed, (192, 96))) for seed in range(2)]
    for actual, expected in zip(inference_model(segmentor, batch), inference_model(family.model, batch), strict=True):
        logits = expected.seg_logits.data
        assert (actual.seg_logits.data - logits).abs().mean() < 1e-3 * logits.std()
    is_contiguous = all(weight.is_contiguous() for weight in segmentor.parameters())
    assert is_contiguous == (family.name in CONTIGUOUS_FAMILIES)


def test_exported_graph_matches_stock_mmseg_mask(family, tmp_path):
    """`export` does not check the graph on this image, or at this size unless the size is fixed."""
    if family.name == 'san':
        pytest.skip('the exporter takes minutes on SAN')
    path, image = tmp_path / 'model.onnx', np.array(make_random_image(5, size := (192, 96)))
    if family.name in UNEXPORTABLE_FAMILIES | FIXED_SIZE_FAMILIES:
        with pytest.raises(InputError, match='does not export'):
            export(*family.files, path, size=size if family.name in UNEXPORTABLE_FAMILIES else None)
    if family.name not in UNEXPORTABLE_FAMILIES:
        export(*family.files, path, size=size if family.name in FIXED_SIZE_FAMILIES else None)
        [mask] = create_session(path.read_bytes()).run(None, dict(image=image))
        expected = inference_model(family.model, image[..., ::-1]).pred_sem_seg.data[0].numpy()
        assert np.mean(mask != expected) < 0.001
