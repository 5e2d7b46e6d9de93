import shutil
from unittest import mock

import numpy as np
import pytest
from mmengine.runner import Runner
from PIL import Image
from safetensors.torch import load_file, save_file
from support import ALWAYS_TRAIN, META, make_labelled_arguments

from mmseg_osuda import adapt, evaluate, label, predict
from mmseg_osuda.apis import demo_scenes
from mmseg_osuda.apis.demo import train_source
from mmseg_osuda.cli import main
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.pseudo_labels.encoders.dinov2 import DINOv2Encoder
from mmseg_osuda.utils.errors import InputError


def test_label_cli_writes_masks_overlays_and_classes_without_runner(
    encoder, user_config, source, own_data, tmp_path, capsys
):
    images, out = own_data / 'day' / 'images', tmp_path / 'out'
    (images / 'more').mkdir()
    Image.open(images / '000.png').resize((300, 200)).save(images / 'more' / 'large.jpg')
    Image.new('RGB', (50, 40), 'white').save(images / 'blank.png')
    shutil.copy(own_data / 'day' / 'labels' / '000.png', images / 'more' / 'large_mask.png')
    model = user_config, source
    command = ['label', *model, images, '--out', out, '--encoder', encoder, '--teacher', *model]
    with mock.patch.object(Runner, '__init__', side_effect=AssertionError):
        assert main(list(map(str, command))) == 0
    assert 'Wrote 10 mask(s)' in capsys.readouterr().out
    assert sorted(path.name for path in out.glob('[!.]*')) == ['classes.txt', 'masks', 'overlays']
    assert (out / 'classes.txt').read_text().split() == list(META['classes'])
    for name, size in (('more/large', (300, 200)), ('blank', (50, 40)), ('003', (128, 96))):
        mask = Image.open(out / 'masks' / f'{name}.png')
        assert mask.size == Image.open(out / 'overlays' / f'{name}.jpg').size == size
        assert mask.getpalette()[:15] == sum(META['palette'], [])


def test_label_matches_adapt_pseudo_labels_and_reuses_cached_features(
    encoder, user_config, source, data, tmp_path, monkeypatch
):
    monkeypatch.setenv('OSUDA_CACHE', str(tmp_path / 'cache'))
    arguments = user_config, source, data / 'day/images'
    options = dict(encoder=encoder, options=ALWAYS_TRAIN, **make_labelled_arguments('source', data / 'day'))
    with mock.patch.object(DINOv2Encoder, 'forward', autospec=True, side_effect=DINOv2Encoder.forward) as forward:
        masks = label(*arguments, tmp_path / 'labels', **options)
        assert sum(len(call.args[1]) for call in forward.call_args_list) == 8
        label(*arguments, tmp_path / 'again', **options)
        adapt(*arguments, tmp_path / 'adapted', max_iters=1, **options)
        assert sum(len(call.args[1]) for call in forward.call_args_list) == 8
    pseudo_labels = np.stack([Image.open(file) for file in sorted(tmp_path.glob('adapted/work/pseudo_labels/*.png'))])
    resized_masks = np.stack([Image.open(file).resize((64, 48), Image.Resampling.NEAREST) for file in masks])
    assert (resized_masks == pseudo_labels).mean() > 0.97


def test_label_matches_predict_if_refinement_is_skipped(encoder, user_config, settled_source, data, tmp_path):
    zero_encoder = shutil.copytree(encoder, tmp_path / 'zero_encoder')
    weights = load_file(encoder / 'model.safetensors')
    save_file({key: 0 * value for key, value in weights.items()}, zero_encoder / 'model.safetensors')
    arguments = user_config, settled_source, data / 'day' / 'images'
    with mock.patch('mmseg_osuda.pseudo_labels.norm_selection.NormSelection.shows_shift', True):
        label_masks = label(*arguments, tmp_path / 'label', encoder=zero_encoder)
    predict_masks = predict(*arguments, tmp_path / 'predict')
    assert [file.read_bytes() for file in label_masks] == [file.read_bytes() for file in predict_masks]


@pytest.mark.slow
def test_default_encoder_improves_labels_of_demo_scenes(tmp_path):
    demo_scenes.write_scenes(tmp_path / 'data' / 'day', 32, seed=0, night=False)
    demo_scenes.write_scenes(night := tmp_path / 'data' / 'night', 12, seed=1, night=True)
    model = train_source(tmp_path, 60)
    ground_truth = np.stack([Image.open(file) for file in sorted(night.glob('labels/*'))])

    def compute_label_miou(name, **options):
        masks = np.stack([Image.open(file) for file in label(*model, night / 'images', tmp_path / name, **options)])
        return 100 * np.mean(
            [
                ((masks == index) & (ground_truth == index)).sum() / ((masks == index) | (ground_truth == index)).sum()
                for index in range(5)
            ]
        )

    source_miou = evaluate(*model, *make_labelled_arguments('val', night).values()).miou
    teacher_miou, refined_miou = compute_label_miou('teacher', encoder='none'), compute_label_miou('refined')
    assert source_miou < teacher_miou < refined_miou - 2


@pytest.mark.parametrize(
    'options',
    [
        {'model.sources.0.model.test_cfg': dict(mode='slide', crop_size=(16, 16), stride=(16, 16))},
        {'train_dataloader.dataset.load_pipeline': [dict(type='LoadRasterImage')]},
    ],
)
def test_label_applies_source_and_pipeline_options(options, user_config, source, data, tmp_path):
    default, changed = (
        np.stack(
            [
                *map(
                    Image.open,
                    label(
                        user_config, source, data / 'night/images', tmp_path / name, encoder='none', options=overrides
                    ),
                )
            ]
        )
        for name, overrides in dict(default={}, changed=options).items()
    )
    assert (default != changed).mean() > 0.01


@pytest.mark.parametrize('uses_encoder', [False, True])
def test_refiner_option_replaces_the_default_refiner(uses_encoder, encoder, user_config, source, data, tmp_path):
    arguments = dict(
        encoder=encoder if uses_encoder else 'none', options={'model.refiner': dict(type='ThinClassRefiner')}
    )
    result = adapt(user_config, source, data / 'night/images', tmp_path, config_only=True, **arguments)
    assert read_config(result.config).model.refiner == dict(type='ThinClassRefiner')


def test_listed_refiner_without_an_encoder_takes_the_encoder_option(user_config, source, data, tmp_path):
    options = {'model.refiner': [dict(type='FeatureProbeRefiner')]}
    (tmp_path / 'empty').mkdir()
    with pytest.raises(InputError, match='empty is missing or damaged'):
        label(user_config, source, data / 'night/images', tmp_path / 'out', encoder=tmp_path / 'empty', options=options)
    assert not (tmp_path / 'out').exists()
