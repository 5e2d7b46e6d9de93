import pytest
from support import (
    make_labelled_arguments,
    make_layer_norm_model_config,
    make_tiny_model_config,
    save_random_checkpoint,
)

from mmseg_osuda import InputError, adapt
from mmseg_osuda.io.config_files import read_config, write_config


@pytest.fixture
def compose_saved_config(source, data, tmp_path):
    """A function from a source config to the config that ``adapt --config-only`` saves for it."""

    def compose_saved_config(config, images='day/images', checkpoint=source, **arguments):
        write_config(tmp_path / 'model.py', config)
        arguments.update(out=tmp_path / 'out', encoder='none', config_only=True)
        return read_config(adapt(tmp_path / 'model.py', checkpoint, data / images, **arguments).config)

    return compose_saved_config


@pytest.mark.parametrize('method', ['one-shot', 'source-free', 'source-and-target', 'multi-source'])
def test_adapt_selects_method_from_inputs(method, encoder, user_config, source, data, tmp_path):
    images = data / 'night' / 'images' / ('000.png' if method == 'one-shot' else '')
    has_source, has_teacher = method in ('one-shot', 'source-and-target'), method == 'multi-source'
    arguments = make_labelled_arguments('source', data / 'day') if has_source else {}
    if has_teacher:
        config = read_config(user_config)
        config.model = make_tiny_model_config(2)
        write_config(tmp_path / 'teacher.py', config)
        checkpoint = save_random_checkpoint(tmp_path / 'teacher.pth', config.model, ('road', 'sky'))
        arguments = dict(teachers=[(tmp_path / 'teacher.py', checkpoint)])
    if has_source:  # The stand-in encoder's features are colours, which do not transfer from day to night.
        encoder = 'none'
    result = adapt(user_config, source, images, tmp_path / 'out', max_iters=20, encoder=encoder, **arguments)
    assert result.summary['method'] == method
    assert result.summary['iterations'] == 20
    assert (result.summary['encoder'] or 'none') == str(encoder)
    if method != 'one-shot':  # 20 iterations on one small image do not make the student clearly more consistent.
        assert result.summary['guard']['kept'] == 'adapted'
        assert result.summary['proxies']['changed_pixels'] > 0
    assert 'Not measured' in result.report.read_text(encoding='utf-8')
    assert ('source.json' in result.config.read_text()) == has_source
    assert ('source_1.pth' in result.config.read_text()) == has_teacher


@pytest.mark.parametrize(
    'flip, is_flipped',
    [
        (dict(prob=0.5), True),
        (dict(prob=0.0), False),
        (dict(prob=0.5, direction='vertical'), False),
        (dict(prob=0.5, swap_seg_labels=[(1, 2)]), False),
    ],
)
def test_config_follows_source_flips_and_schedule_options(flip, is_flipped, user_config, compose_saved_config):
    config = read_config(user_config)
    config.train_dataloader.dataset.pipeline.append(dict(flip, type='RandomFlip'))
    saved = compose_saved_config(config, options={'schedule.least': 2, 'schedule.least_crops': 0})
    assert saved.train_cfg.max_iters == 16
    assert ('RandomFlip' in saved.text) == is_flipped
    assert not {'method', 'schedule', 'augment', 'by_size'}.intersection(saved)


@pytest.mark.parametrize('crop_size, expected', [((40, 40), (48, 40)), ((30, 60), (30, 64)), ((50, 70), (50, 70))])
def test_crop_side_near_image_side_is_extended(crop_size, expected, user_config, compose_saved_config):
    config = read_config(user_config)
    config.model.data_preprocessor.update(size=crop_size, size_divisor=None)
    saved = compose_saved_config(config)
    assert saved.train_dataloader.dataset.pipeline[0].crop_size == expected
    assert saved.model.segmentor.data_preprocessor.size == expected


@pytest.mark.parametrize('crop_side, batch_size, max_iters', [(64, 8, 150), (200, 4, 150), (512, 2, 300)])
def test_batch_size_grows_for_small_crops(crop_side, batch_size, max_iters, user_config, compose_saved_config):
    config = read_config(user_config)
    config.model.data_preprocessor.update(size=(crop_side, crop_side), size_divisor=None)
    saved = compose_saved_config(config)
    assert saved.train_dataloader.batch_size == batch_size
    assert saved.train_cfg.max_iters == max_iters


@pytest.mark.parametrize('is_normalised', [False, True])
def test_colour_jitter_is_skipped_after_normalize(is_normalised, user_config, data, compose_saved_config):
    config = read_config(user_config)
    if is_normalised:
        config.test_dataloader.dataset.pipeline.insert(2, dict(type='Normalize', mean=[128] * 3, std=[64] * 3))
    arguments = dict(options={'augment.colours': 0.3}, **make_labelled_arguments('source', data / 'day'))
    saved = compose_saved_config(config, 'night/images/000.png', **arguments)
    assert ('RandomColourJitter' in str(saved.train_dataloader.dataset)) != is_normalised


def test_adapt_refuses_option_for_entry_absent_from_recipe(user_config, compose_saved_config):
    with pytest.raises(InputError, match='nothing reads by_size'):
        compose_saved_config(read_config(user_config), method='self-training', options={'by_size.label_one_in': 1})


def test_adapt_refuses_model_without_norm_statistics_or_encoder(user_config, compose_saved_config, tmp_path):
    config = read_config(user_config)
    config.model = make_layer_norm_model_config()
    with pytest.raises(InputError, match='relearn its own predictions'):
        compose_saved_config(config, checkpoint=save_random_checkpoint(tmp_path / 'model.pth', config.model))


def test_adapt_refuses_single_image_without_source_data(user_config, source, data, tmp_path):
    with pytest.raises(InputError, match='predict --adapt'):
        adapt(user_config, source, data / 'night/images/000.png', tmp_path / 'out', encoder='none')
