"""The commands support every config that MMSeg's test loop supports, with the same masks and mIoU."""

import sys

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.runner import Runner
from mmseg.datasets import LoadAnnotations
from mmseg.models import EncoderDecoder
from mmseg.registry import DATASETS, MODELS, TRANSFORMS
from PIL import Image
from support import (
    ALWAYS_TRAIN,
    HALVE,
    LABEL,
    LOAD,
    MEAN,
    META,
    PACK,
    STD,
    UNET,
    make_labelled_arguments,
    make_tiny_model_config,
    save_random_checkpoint,
    write_modified_config,
)

from mmseg_osuda import InputError, adapt, evaluate, label, predict
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.utils.global_state import preserve_global_state

pytestmark = pytest.mark.slow

PIPELINE = 'test_dataloader.dataset.pipeline'
FLIP = dict(type='RandomFlip', prob=1.0)


def register_transform(cls):
    TRANSFORMS.register_module(module=cls, force=True)
    return dict(type=cls.__name__)


@register_transform
class HalveFirstChannel:
    def __call__(self, results):
        results['img'][..., 0] //= 2  # In place.
        return results


@register_transform
class Letterbox:
    """Halves the image and centres it in a square, in one transform that sets no metadata."""

    def __call__(self, results):
        results['img'] = np.pad(cv2.resize(results['img'], (64, 48)), ((8, 8), (0, 0), (0, 0)))
        return results


@register_transform
class MergeTreesIntoSky:
    def __call__(self, results):
        results['gt_seg_map'][results['gt_seg_map'] == 3] = 0
        return results


@register_transform
class DarkenRequiringLabel:
    """An image transform that was written for training, and expects a label."""

    def __call__(self, results):
        results['img'] = (results['img'] * 0.8).astype(np.uint8)
        results['gt_seg_map'] = np.ascontiguousarray(results['gt_seg_map'])
        return results


@register_transform
class LoadReversedLabel:
    def __call__(self, results):
        results['gt_seg_map'] = 4 - np.array(Image.open(results['seg_map_path']))
        return results


@register_transform
class LoadWithoutCars(LoadAnnotations):
    def _load_seg_map(self, results):
        super()._load_seg_map(results)
        results['gt_seg_map'][results['gt_seg_map'] == 4] = 255


@register_transform
class Rotate90:
    def __call__(self, results):
        return dict(results, img=np.rot90(results['img']).copy())


@register_transform
class CropTopByContent:
    """The number of cropped rows depends on the image content."""

    def __call__(self, results):
        return dict(results, img=results['img'][int(results['img'][0, 0, 0]) // 8 :].copy())


@register_transform
class RotateAndInvert:
    def __call__(self, results):
        return dict(results, img=255 - np.rot90(results['img']))


@register_transform
class LoadReversedLabelIfPresent:
    def __call__(self, results):
        if results.get('seg_map_path') and results['sample_idx'] >= 0:
            results['gt_seg_map'] = 4 - np.array(Image.open(results['seg_map_path']))
        return results


@MODELS.register_module(force=True)
class ForwardOverridingSegmentor(EncoderDecoder):
    def forward(self, inputs, data_samples=None, mode='tensor'):
        return super().forward(inputs / 2, data_samples, mode)


@MODELS.register_module(force=True)
class StepOverridingSegmentor(EncoderDecoder):
    def test_step(self, data):
        return super().test_step(dict(data, inputs=[image // 2 for image in data['inputs']]))


@register_transform
class RaiseValueError:
    def __call__(self, results):
        raise ValueError('two\nlines')


@MODELS.register_module(force=True)
class PostprocessOverridingSegmentor(EncoderDecoder):
    def postprocess_result(self, seg_logits, data_samples=None):
        return super().postprocess_result(seg_logits[:, :4], data_samples)


def make_tta_pipeline(*choices):
    return [LOAD, dict(type='TestTimeAug', transforms=[*choices, [LABEL], [PACK]])]


def run_mmseg_test_loop(config_path, checkpoint, data_root, work_directory):
    """Return the masks and the mIoU of MMSeg's test loop, run as in its test.py."""
    config = read_config(config_path)
    evaluator = dict(config.test_evaluator, output_dir=str(work_directory / 'stock'))
    config.merge_from_dict({'test_dataloader.dataset.data_root': str(data_root), 'test_evaluator': evaluator})
    config.update(load_from=str(checkpoint), work_dir=str(work_directory / 'log'))
    config.visualizer.name = work_directory.name
    if 'TestTimeAug' in str(config.test_dataloader):
        config.model = dict(config.tta_model, module=config.model)
    with preserve_global_state():
        runner = Runner.from_cfg(config)
        assert type(runner) is Runner
        miou = runner.test()['mIoU']
    return np.stack([Image.open(file) for file in sorted(work_directory.glob('stock/*.png'))]), miou


def read_masks(files):
    return np.stack([Image.open(file) for file in files])


def assert_matches_mmseg(config, checkpoint, data_root, work_directory):
    expected, miou = run_mmseg_test_loop(config, checkpoint, data_root, work_directory)
    assert len(np.unique(expected)) > 1
    images = data_root / 'images'
    assert (read_masks(predict(config, checkpoint, images, work_directory / 'predicted')) != expected).mean() < 1e-3
    assert evaluate(config, checkpoint, images, data_root / 'labels').miou == pytest.approx(miou, abs=0.05)


def assert_adapts(config, checkpoint, data_root, work_directory, **arguments):
    arguments['options'] = {} if 'method' in arguments else ALWAYS_TRAIN
    result = adapt(config, checkpoint, data_root / 'images', work_directory / 'adapted', max_iters=2, **arguments)
    assert result.summary['iterations'] == 2


SCALES = [dict(type='Resize', scale_factor=ratio, keep_ratio=True) for ratio in (0.4, 0.5, 0.75)]
PARITY_CASES = {
    'pretrained': {'model.pretrained': 'absent/backbone.pth'},
    'flip': {PIPELINE: [LOAD, HALVE, FLIP, LABEL, PACK]},
    'vertical flip': {PIPELINE: [LOAD, HALVE, dict(FLIP, direction='vertical'), LABEL, PACK]},
    'tta': {PIPELINE: make_tta_pipeline(SCALES, [dict(FLIP, prob=0.0), FLIP])},
    'stock image transforms': {PIPELINE: [LOAD, dict(type='CLAHE', clip_limit=1.0), HALVE, LABEL, PACK]},
    'custom image transform': {PIPELINE: [LOAD, HalveFirstChannel, HALVE, LABEL, PACK]},
    'custom transform that expects a label': {PIPELINE: [LOAD, HALVE, LABEL, DarkenRequiringLabel, PACK]},
    'custom label transform': {PIPELINE: [LOAD, HALVE, LABEL, MergeTreesIntoSky, PACK]},
    'custom label loader': {PIPELINE: [LOAD, HALVE, LoadReversedLabel, PACK]},
    'label loader subclass': {PIPELINE: [LOAD, HALVE, LoadWithoutCars, PACK]},
    'tolerant label loader': {PIPELINE: [LOAD, HALVE, LoadReversedLabelIfPresent, PACK]},
    'compose': {PIPELINE: [dict(type='Compose', transforms=[LOAD, HALVE, LABEL]), PACK]},
    'custom forward': {'model.type': 'ForwardOverridingSegmentor'},
    'custom test_step': {'model.type': 'StepOverridingSegmentor'},
    'other preprocessor': {
        'model.data_preprocessor': dict(_delete_=True, type='ImgDataPreprocessor', mean=MEAN, std=STD, bgr_to_rgb=True),
        'train_dataloader.dataset.pipeline.2': dict(_delete_=True, type='RandomCrop', crop_size=(56, 56)),
    },
    'custom post-processing': {'model.type': 'PostprocessOverridingSegmentor'},
    "evaluator's ignore_index": {'test_evaluator.ignore_index': 1},
    "only the loss's ignore_index": {'model.decode_head.ignore_index': 1},
}


@pytest.mark.parametrize('name', PARITY_CASES)
def test_commands_match_mmseg_masks_and_miou(name, user_config, source, data, tmp_path):
    config = write_modified_config(user_config, tmp_path / 'config.py', **PARITY_CASES[name])
    assert_matches_mmseg(config, source, data / 'day', tmp_path)
    assert_adapts(
        config, source, data / 'night', tmp_path, encoder='none', **make_labelled_arguments('source', data / 'day')
    )


PAD = dict(type='Pad', size=(96, 80), pad_val=dict(img=120, seg=255))
MISALIGNED_CASES = {
    'pad': [HALVE, PAD],
    'pad, then flip': [HALVE, PAD, FLIP],
    'flip, then pad': [HALVE, FLIP, PAD],
    'pad, then resize': [dict(PAD, size=(192, 160)), dict(type='Resize', scale=(96, 80))],
    'two flips': [HALVE, FLIP, dict(FLIP, direction='vertical'), dict(FLIP, direction='diagonal')],
    'random flip': [HALVE, dict(FLIP, prob=0.9)],
    'mirrored padding': [HALVE, dict(PAD, padding_mode='reflect')],
    'quarter rotation': [HALVE, Rotate90],
    'rotation': [HALVE, dict(type='RandomRotate', prob=1, degree=(90, 90))],
    'crop by content': [HALVE, CropTopByContent],
    'letterbox': [Letterbox],
    'random crop': [HALVE, dict(type='RandomCrop', crop_size=(30, 40))],
    'centre crop': [HALVE, dict(type='CenterCrop', crop_size=(40, 30))],
}


@pytest.mark.parametrize('name', MISALIGNED_CASES)
def test_commands_align_masks_after_geometric_transforms(name, user_config, data, tmp_path):
    """The model classifies each pixel by its colour alone, so only geometry can change its masks."""
    backbone = dict(_delete_=True, type='PassThroughBackbone')
    model = make_tiny_model_config(
        3, backbone=backbone, decode_head=dict(in_channels=3, channels=3, num_convs=0, concat_input=False)
    )
    weights = {
        'decode_head.conv_seg.weight': 9 * torch.eye(3)[..., None, None],
        'decode_head.conv_seg.bias': torch.zeros(3),
    }
    save_inference_checkpoint(checkpoint := tmp_path / 'model.pth', weights, dict(classes=tuple('rgb')))
    configs = []
    for index, transforms in enumerate(([HALVE], MISALIGNED_CASES[name])):
        overrides = {'model': dict(model, _delete_=True), PIPELINE: [LOAD, *transforms, LABEL, PACK]}
        configs.append(write_modified_config(user_config, tmp_path / f'{index}.py', **overrides))
    images = data / 'day' / 'images'
    expected = read_masks(predict(configs[0], checkpoint, images, tmp_path / 'baseline'))
    assert (read_masks(predict(configs[1], checkpoint, images, tmp_path / 'predicted')) != expected).mean() < 0.01
    labels = label(configs[1], checkpoint, images, tmp_path / 'labels', encoder='none', options=ALWAYS_TRAIN)
    assert (read_masks(labels) != expected).mean() < 0.03
    arguments = dict(source_images=images, source_labels=tmp_path / 'baseline' / 'masks', encoder='none', max_iters=1)
    result = adapt(configs[1], checkpoint, images, tmp_path / 'adapted', options=ALWAYS_TRAIN, **arguments)
    dataset = read_config(result.config).train_dataloader.dataset
    placement = TargetImages(dataset.images, dataset.load_pipeline)[0].placement
    pseudo_label = torch.from_numpy(np.array(Image.open(tmp_path / 'adapted/work/pseudo_labels/000000.png')))
    restored = cv2.resize(
        placement.restore_maps(pseudo_label).numpy(), expected[0].shape[::-1], interpolation=cv2.INTER_NEAREST
    )
    assert (restored == expected[0]).mean() > 0.95
    source_data = dataset.labelled
    source_data.pipeline[3:] = [PACK]  # Without the augmentation.
    sample = DATASETS.build(source_data)[0]
    source_label, brightest_channel = (
        sample['data_samples'].gt_sem_seg.data[0],
        (sample['inputs'].flip(0).movedim(0, 2) - torch.tensor(MEAN)).argmax(2),
    )
    assert (source_label != 255).sum() == 48 * 64
    assert (source_label == brightest_channel)[source_label != 255].float().mean() > 0.9


@pytest.mark.parametrize(
    'transform, message',
    [
        (dict(type='Unknown'), 'transform Unknown cannot be built'),
        (RaiseValueError, r'transform RaiseValueError fails on .*000.png \(ValueError: two lines\)'),
        (RotateAndInvert, 'transform RotateAndInvert crops or rotates'),
        (dict(type='RGB2Gray', out_channels=1), '1 channel.*takes 3'),
    ],
)
def test_predict_names_invalid_transform_in_one_line(transform, message, user_config, source, data, tmp_path):
    config = write_modified_config(user_config, tmp_path / 'config.py', **{PIPELINE: [LOAD, transform, LABEL, PACK]})
    with pytest.raises(InputError, match=message):
        predict(config, source, data / 'day' / 'images', tmp_path / 'out')
    assert not (tmp_path / 'out').exists()


def save_calibrated_checkpoint(path, model, pixels):
    """Save random weights that predict every class somewhere in the (H, W, C) image ``pixels``."""
    segmentor = MODELS.build(Config(dict(model=model)).model).train()
    inputs = segmentor.data_preprocessor(dict(inputs=[torch.from_numpy(pixels.astype(np.float32)).movedim(2, 0)]))[
        'inputs'
    ]
    for _ in range(30):
        logits = segmentor(inputs)
    segmentor.decode_head.conv_seg.bias.data -= logits.mean((0, 2, 3))
    save_inference_checkpoint(path, segmentor.state_dict(), META)
    return path


@pytest.mark.parametrize(
    'loader, suffix, channels, dtype',
    [
        (dict(LOAD, color_type='unchanged'), '.png', 4, np.uint8),
        (dict(LOAD, color_type='unchanged', to_float32=True), '.png', 3, np.uint16),
        (dict(LOAD, color_type='unchanged', to_float32=True), '.tif', 1, np.uint16),
        (dict(LOAD, color_type='grayscale'), '.png', 1, np.uint8),
        (dict(type='LoadImageFromNpyFile'), '.npy', 6, np.float32),
    ],
)
def test_commands_support_any_loader_and_channel_count(
    loader, suffix, channels, dtype, encoder, user_config, own_data, tmp_path
):
    if suffix == '.npy' and loader['type'] not in TRANSFORMS:
        pytest.skip('only the fork has this loader')
    data_root, gain = own_data / 'day', 1 if dtype == np.uint8 else 100
    for file in sorted((data_root / 'images').iterdir()):
        image = cv2.imread(str(file))
        pixels = np.dstack([image, 255 - image])[..., :channels].astype(dtype) * dtype(gain)
        file.unlink()
        (np.save if suffix == '.npy' else cv2.imwrite)(str(file.with_suffix(suffix)), pixels)
    model = make_tiny_model_config(**{'backbone.in_channels': channels})
    model.data_preprocessor = dict(type='SegDataPreProcessor', size_divisor=1)
    overrides = {'model': dict(model, _delete_=True), PIPELINE: [loader, HALVE, LABEL, PACK]}
    config = write_modified_config(
        user_config, tmp_path / 'config.py', **overrides, **{'test_dataloader.dataset.img_suffix': suffix}
    )
    checkpoint = save_calibrated_checkpoint(tmp_path / 'model.pth', model, pixels)
    assert_matches_mmseg(config, checkpoint, data_root, tmp_path)
    assert_adapts(
        config, checkpoint, data_root, tmp_path, encoder=encoder, **make_labelled_arguments('source', data_root)
    )


@pytest.mark.skipif(not hasattr(torch, 'uint16'), reason='this torch cannot pack them, for stock MMSeg either')
def test_commands_pass_uint16_images_to_model(user_config, source, own_data, tmp_path):
    for file in (own_data / 'day' / 'images').iterdir():
        cv2.imwrite(str(file), cv2.imread(str(file)).astype(np.uint16))
    config = write_modified_config(user_config, tmp_path / 'config.py', **{f'{PIPELINE}.0.color_type': 'unchanged'})
    source_arguments = make_labelled_arguments('source', own_data / 'day')
    assert evaluate(config, source, *source_arguments.values()).miou == pytest.approx(
        evaluate(user_config, source, *source_arguments.values(), value_range=(0, 255)).miou, abs=0.5
    )
    assert_adapts(config, source, own_data / 'day', tmp_path, encoder='none', **source_arguments)


def test_predict_treats_tifffile_backend_as_rgb(user_config, source, own_data, tmp_path):
    expected = read_masks(predict(user_config, source, images := own_data / 'day' / 'images', tmp_path / 'png'))
    for file in sorted(images.iterdir()):
        Image.open(file).save(file.with_suffix('.tif'))
        file.unlink()
    overrides = {f'{PIPELINE}.0.imdecode_backend': 'tifffile', 'model.data_preprocessor.bgr_to_rgb': False}
    config = write_modified_config(user_config, tmp_path / 'config.py', **overrides)
    assert (read_masks(predict(config, source, images, tmp_path / 'tif')) == expected).all()
    assert (tmp_path / 'tif/overlays/000.jpg').read_bytes() == (tmp_path / 'png/overlays/000.jpg').read_bytes()


@pytest.mark.parametrize('test_cfg', [dict(mode='slide', crop_size=(64, 64), stride=(48, 48)), dict(mode='whole')])
def test_fixed_size_model_accepts_any_image_size(test_cfg, user_config, data, tmp_path):
    beit = dict(
        _delete_=True, type='BEiT', img_size=(64, 64), embed_dims=32, num_layers=1, num_heads=1, out_indices=[0]
    )
    model = make_tiny_model_config(
        backbone=beit, test_cfg=test_cfg, data_preprocessor=dict(size=(64, 64), size_divisor=None)
    )
    overrides = {'model': dict(model, _delete_=True), PIPELINE: [LOAD, LABEL, PACK]}
    files = (
        write_modified_config(user_config, tmp_path / 'config.py', **overrides),
        save_random_checkpoint(tmp_path / 'a.pth', model),
    )
    (tmp_path / 'images').mkdir()
    sizes = [(96, 48), (40, 30), (64, 64), (130, 100)]
    for index, size in enumerate(sizes):
        Image.open(data / f'day/images/00{index}.png').resize(size).save(tmp_path / f'images/{index}.png')
    for should_adapt in (False, True):
        mask_paths = predict(*files, tmp_path / 'images', tmp_path / str(should_adapt), adapt=should_adapt)
        assert [Image.open(mask).size for mask in mask_paths] == sizes
    assert_adapts(*files, tmp_path, tmp_path, method='self-training')


def test_predict_does_not_pad_accepted_size_to_window(user_config, data, tmp_path):
    window = dict(mode='slide', crop_size=(64, 128), stride=(48, 48))
    model = make_tiny_model_config(backbone=UNET, test_cfg=window, decode_head=dict(in_channels=4))
    config = write_modified_config(user_config, tmp_path / 'config.py', model=dict(model, _delete_=True))
    checkpoint = save_calibrated_checkpoint(tmp_path / 'a.pth', model, cv2.imread(str(data / 'day/images/000.png')))
    assert_matches_mmseg(config, checkpoint, data / 'day', tmp_path)


@pytest.mark.parametrize(
    'overrides',
    [
        {'test_dataloader.dataset.ignore_index': 9},
        {'model.decode_head.ignore_index': 9},
        {'test_evaluator': [dict(type='IoUMetric', ignore_index=9)]},
        {'test_evaluator': dict(_delete_=True, metrics=dict(type='IoUMetric', ignore_index=9))},
    ],
)
def test_evaluate_reads_ignore_index_from_any_config_section(overrides, user_config, source, data, tmp_path):
    for file in predict(user_config, source, data / 'day' / 'images', tmp_path / 'out'):
        mask = np.array(Image.open(file))
        mask[:30] = 9
        Image.fromarray(mask).save(file)
    config = write_modified_config(user_config, tmp_path / 'config.py', **overrides)
    assert evaluate(config, source, data / 'day' / 'images', tmp_path / 'out' / 'masks').miou == 100


@pytest.mark.parametrize(
    'imports',
    [
        dict(imports='NAME'),
        dict(imports=('NAME',), allow_failed_imports=False),
        dict(imports=['absent_package', 'NAME'], allow_failed_imports=True),
    ],
)
def test_adapt_supports_every_custom_imports_form(imports, user_config, source, data, tmp_path):
    name = f'transforms_of_{tmp_path.name}'
    module = f'from mmseg.registry import TRANSFORMS\nTRANSFORMS.register_module({name!r}, module=lambda: dict)\n'
    (tmp_path / f'{name}.py').write_text(module)  # In the config's directory, which is not on sys.path.
    config = write_modified_config(
        user_config, tmp_path / 'config.py', **{PIPELINE: [LOAD, dict(type=name), HALVE, PACK]}
    )
    config.write_text(config.read_text() + f'\ncustom_imports = {imports!r}\n'.replace('NAME', name))
    path = list(sys.path)
    result = adapt(config, source, data / 'night/images', tmp_path / 'out', encoder='none', max_iters=1)
    assert read_config(result.config).custom_imports.imports == ['mmseg_osuda', name]
    assert sys.path == path
    assert list(read_checkpoint(result.model).weights) == list(read_checkpoint(source).weights)
