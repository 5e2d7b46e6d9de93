"""MMSeg's shipped configs, reduced to the five classes and the size of the generated scenes."""

from importlib.util import find_spec

import pytest
from mmengine.config import Config
from support import META

from mmseg_osuda.compat import get_mmseg_tools_directory

STOCK_CONFIGS_DIRECTORY = get_mmseg_tools_directory().parent / 'configs'
CROP = (64, 64)
RESNET = dict(stem_channels=4, base_channels=4)
NARROW_R18 = {'backbone': RESNET, 'decode_head.in_channels': 32, 'auxiliary_head.in_channels': 16}
WIDTHS = [8, 16, 32, 64]
UPERNET = {'decode_head.in_channels': WIDTHS, 'auxiliary_head.in_channels': 32}
HRNET = {
    f'backbone.extra.stage{n}': dict(num_modules=1, num_blocks=[1] * n, num_channels=WIDTHS[:n]) for n in (1, 2, 3, 4)
}
SIGMOID = dict(out_channels=1, loss_decode=[dict(type='CrossEntropyLoss', use_sigmoid=True), dict(type='DiceLoss')])

# Values: the config's name, its model overrides, and any required package besides MMSeg.
MODELS = {
    'FCN': (
        'fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024',
        NARROW_R18 | {'decode_head.loss_decode': dict(_delete_=True, type='LovaszLoss', reduction='none')},
    ),
    'PSPNet': ('pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024', NARROW_R18),
    'DeepLabV3+': (
        'deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024',
        NARROW_R18 | {'decode_head.c1_in_channels': 4},
    ),
    'UNet': (
        'unet/unet-s5-d16_fcn_4xb4-ce-1.0-dice-3.0-40k_drive-64x64',
        {'backbone.base_channels': 2, 'decode_head': dict(SIGMOID, in_channels=2), 'auxiliary_head.in_channels': 4},
    ),
    'HRNet with OCR': (
        'ocrnet/ocrnet_hr18s_4xb2-40k_cityscapes-512x1024',
        HRNET | {f'decode_head.{n}.in_channels': WIDTHS for n in (0, 1)} | {'decode_head.1.ocr_channels': 8},
    ),
    'UPerNet with Swin': (
        'swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512',
        UPERNET | {'backbone': dict(embed_dims=8, depths=[1] * 4, num_heads=[1] * 4)},
    ),
    'UPerNet with ConvNeXt': (
        'convnext/convnext-tiny_upernet_8xb2-amp-160k_ade20k-512x512',
        UPERNET | {'backbone.arch': dict(_delete_=True, depths=[1] * 4, channels=WIDTHS)},
        'mmpretrain',
    ),
    'SegFormer': (
        'segformer/segformer_mit-b0_8xb1-160k_cityscapes-1024x1024',
        {'backbone': dict(embed_dims=2, num_layers=[1] * 4), 'decode_head.in_channels': [2, 4, 10, 16]},
    ),
    'Segmenter': (
        'segmenter/segmenter_vit-t_mask_8xb1-160k_ade20k-512x512',
        {
            'backbone': dict(img_size=CROP, embed_dims=12, num_layers=2),
            'decode_head': dict(in_channels=12, embed_dims=12, num_layers=1),
        },
    ),
    'BiSeNetV2': (
        'bisenetv2/bisenetv2_fcn_4xb4-160k_cityscapes-1024x1024',
        {'backbone': dict(detail_channels=(4, 4, 128), semantic_expansion_ratio=1)},
    ),
    'PIDNet': (
        'pidnet/pidnet-s_2xb6-120k_1024x1024-cityscapes',
        {'backbone': dict(channels=4, ppm_channels=8), 'decode_head.in_channels': 16},
    ),
    'Mask2Former': (
        'mask2former/mask2former_r50_8xb2-90k_cityscapes-512x1024',
        {
            'backbone': dict(RESNET, depth=18),
            'decode_head': dict(in_channels=[4, 8, 16, 32], num_queries=6),
            'decode_head.pixel_decoder.encoder.num_layers': 1,
            'decode_head.transformer_decoder.num_layers': 1,
        },
        'mmdet',
    ),
}


def read_stock_config(file):
    return Config(Config.fromfile(STOCK_CONFIGS_DIRECTORY / f'{file}.py').to_dict())


def iterate_dicts(node):
    """Yield every dict in a config, in post-order."""
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ():
        yield from iterate_dicts(child)
    if isinstance(node, dict):
        yield node


def shrink_sizes(node, classes):
    """Override only the sizes in ``node``. Any other change could hide a failure on the original config."""
    overrides = dict(scale=(100, 75), crop_size=CROP, size=CROP, stride=(48, 48))
    overrides.update(num_classes=classes, class_weight=[0.5 + n for n in range(classes)])
    if 'Head' in str(node.get('type')):
        overrides.update(channels=8)
    node.update({key: value for key, value in overrides.items() if node.get(key) is not None})


def make_stock_config(name):
    """Return the full config, including its pipelines, and its class names."""
    file, changes, *packages = MODELS[name]
    for package in packages:
        if find_spec(package) is None:
            pytest.skip(f'{package} is not installed')
    config = read_stock_config(file)
    classes = ('background', 'road') if name == 'UNet' else META['classes']
    for node in iterate_dicts(config._cfg_dict):
        shrink_sizes(node, len(classes))
    config.merge_from_dict({f'model.{key}': value for key, value in changes.items()})
    config.test_dataloader.dataset.metainfo = dict(classes=classes, palette=META['palette'][: len(classes)])
    return config, classes
