import json
import shutil
from unittest import mock

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from support import (
    ALWAYS_TRAIN,
    assert_same_weights,
    make_labelled_arguments,
    run_training,
    write_modified_config,
)

from mmseg_osuda import InputError, adapt, evaluate, label, predict
from mmseg_osuda.apis import demo_scenes
from mmseg_osuda.cli import main
from mmseg_osuda.evaluation.view_consistency import ViewConsistency
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.io.config_files import read_config
from mmseg_osuda.pseudo_labels.norm_selection import NormSelection
from mmseg_osuda.pseudo_labels.refiners.feature_probe import FeatureProbeRefiner
from mmseg_osuda.utils.files import read_json
from mmseg_osuda.utils.global_state import preserve_global_state


def get_selected_name(result):
    [name] = [candidate['name'] for candidate in result.summary['selection']['candidates'] if candidate['selected']]
    return name


def test_selection_rejects_collapsed_student_unless_validation_selects_it(
    user_config, settled_source, data, tmp_path, capsys
):
    source = settled_source
    images, options = data / 'day/images', ['optim_wrapper.optimizer.lr=3', 'model.labelling.only_refined=False']
    command = ['adapt', user_config, source, images, '--max-iters', 5, '--encoder', 'none', '--cfg-options', *options]
    assert main([*map(str, command), '--out', str(tmp_path / 'a')]) == 0
    assert 'Kept the source model' in capsys.readouterr().out
    assert 'Kept the source model' in (tmp_path / 'a/report.html').read_text(encoding='utf-8')
    assert_same_weights(read_checkpoint(tmp_path / 'a/model.pth').weights, read_checkpoint(source).weights)

    masks = predict(user_config, tmp_path / 'a/adapted.pth', data / 'night/images', tmp_path / 'truth')[0].parent
    first_mask = Image.open(masks / '000.png').copy()
    first_mask.putpixel((0, 0), int(first_mask.getpixel((0, 0)) == 0))  # Labels of one class alone are refused.
    first_mask.save(masks / '000.png')
    validation = ['--val-images', data / 'night/images', '--val-labels', masks, '--out', tmp_path / 'b']
    assert main(list(map(str, command + validation))) == 0
    summary = json.loads((tmp_path / 'b/summary.json').read_text())
    assert (summary['selection']['kept'], summary['selection']['chosen_by']) == ('adapted', 'validation')
    before, after = (summary['validation'][key]['miou'] for key in ('before', 'after'))
    assert after > before + 20
    assert f'Validation mIoU: {before:.2f} before, {after:.2f} after' in capsys.readouterr().out


def test_adapt_skips_encoding_and_training_without_domain_shift(encoder, user_config, settled_source, data, tmp_path):
    source = settled_source
    arguments = user_config, source, data / 'day/images'
    with mock.patch.object(FeatureProbeRefiner, 'fit') as fit:
        result = adapt(*arguments, tmp_path / 'adapted', encoder=encoder)
        masks = label(*arguments, tmp_path / 'labels', encoder=encoder)
    fit.assert_not_called()
    assert (result.summary['iterations'], result.summary['files']['image_count']) == (0, 0)
    assert 'No domain shift' in result.summary['refiner_notes'][0]
    assert_same_weights(read_checkpoint(result.model).weights, read_checkpoint(source).weights)
    expected = predict(*arguments, tmp_path / 'predicted')
    assert [path.read_bytes() for path in masks] == [path.read_bytes() for path in expected]
    with preserve_global_state():  # The saved config repeats the run, so it trains nothing either.
        assert run_training(read_config(result.config)).model.step == 0


def test_validation_selects_among_norm_updates_after_early_stop(user_config, settled_source, data, tmp_path):
    source = settled_source
    result = adapt(
        user_config,
        source,
        data / 'day/images',
        tmp_path,
        encoder='none',
        **make_labelled_arguments('val', data / 'day'),
    )
    scores = [candidate['validation'] for candidate in result.summary['selection']['candidates']]
    assert (result.summary['iterations'], len(scores)) == (0, 4)
    assert result.summary['validation']['after']['miou'] == max(scores)


@pytest.mark.parametrize('argument_name', ['target_labels', 'teachers'])
def test_annotations_and_teachers_prevent_early_stop(argument_name, user_config, settled_source, data, tmp_path):
    """With a learning rate of 0 no student is clearly more consistent, so blend run saves its default."""
    source = settled_source
    arguments = dict(target_labels=data / 'day/labels/000.png', teachers=[(user_config, source)])
    settings = {argument_name: arguments[argument_name], 'options': {'optim_wrapper.optimizer.lr': 0.0}}
    result = adapt(user_config, source, data / 'day/images', tmp_path, encoder='none', max_iters=1, **settings)
    assert result.summary['iterations'] == 1
    assert get_selected_name(result) == ('Student' if argument_name == 'target_labels' else 'Source model')


def test_selection_saves_norm_update_if_student_is_no_better(user_config, source, data, tmp_path):
    options = {'optim_wrapper.optimizer.lr': 0.0}
    result = adapt(user_config, source, data / 'night/images', tmp_path, encoder='none', max_iters=1, options=options)
    assert 'target statistics' in get_selected_name(result)
    expected = read_checkpoint(source).weights | load_file(tmp_path / 'work/pseudo_labels/statistics.safetensors')
    assert_same_weights(read_checkpoint(result.model).weights, expected)
    assert (tmp_path / 'adapted.pth').is_file()


def test_selection_saves_source_model_if_encoder_is_uninformative(encoder, user_config, settled_source, data, tmp_path):
    source = settled_source
    zero_encoder = shutil.copytree(encoder, tmp_path / 'zero_encoder')
    save_file(
        {key: 0 * value for key, value in load_file(encoder / 'model.safetensors').items()},
        zero_encoder / 'model.safetensors',
    )
    images = data / 'day' / 'images'
    with mock.patch.object(NormSelection, 'shows_shift', True):
        result = adapt(user_config, source, images, tmp_path / 'out', encoder=zero_encoder)
    assert (result.summary['iterations'], result.summary['guard']['kept']) == (0, 'source')
    assert not list(tmp_path.glob('out/work/iter_*'))
    assert not list(tmp_path.glob('out/work/pseudo_labels/*.png'))
    assert 'do not tell these classes apart' in result.report.read_text(encoding='utf-8')
    assert_same_weights(read_checkpoint(result.model).weights, read_checkpoint(source).weights)


@pytest.mark.parametrize('method', ['source-free', 'self-training'])
def test_validation_rejects_less_accurate_model(method, user_config, source, data, tmp_path):
    """The model adapts to night, but is validated by day."""
    day = make_labelled_arguments('val', data / 'day')
    arguments = dict(method=method, encoder='none', max_iters=20, **day)
    result = adapt(user_config, source, data / 'night/images', tmp_path, **arguments)
    scores = result.summary['validation']
    assert result.summary['selection']['chosen_by'] == 'validation'
    assert scores['after'] == scores['before']
    assert_same_weights(read_checkpoint(result.model).weights, read_checkpoint(source).weights)
    rejected_miou = evaluate(user_config, tmp_path / 'adapted.pth', *day.values()).miou
    assert rejected_miou == scores['adapted']['miou'] < scores['before']['miou']
    assert 'Validation chose it' in result.report.read_text(encoding='utf-8')


def test_hold_out_excludes_near_duplicates_from_training(user_config, source, own_data, tmp_path):
    images = own_data / 'day' / 'images'
    for file in sorted(images.iterdir()):
        Image.open(file).save(images / f'copy_{file.stem}.jpg', quality=95)
    adapt(user_config, source, images, tmp_path / 'out', encoder='none', max_iters=1, options=ALWAYS_TRAIN)
    manifest = json.loads((tmp_path / 'out/work/pseudo_labels/manifest.json').read_text())
    held_out, trained_on = (
        {manifest['images'][index][-7:-4] for index in manifest[part]} for part in ('held_out', 'trained_on')
    )
    assert len(held_out) >= 1
    assert len(held_out | trained_on) == 8
    assert not held_out & trained_on
    assert read_json(tmp_path / 'out/summary.json')['files']['image_count'] == len(manifest['trained_on'])


@pytest.mark.parametrize('image_count, fractions', [(15, [0.75]), (16, [0.75, 0.4])])
def test_student_is_interpolated_with_source_weights_and_statistics(
    image_count, fractions, user_config, source, tmp_path
):
    demo_scenes.write_scenes(tmp_path / 'night', image_count, seed=1, night=True)
    images, tmp_path = tmp_path / 'night/images', tmp_path / 'out'

    def select_last(consistency, *arguments, **options):
        return len(consistency.counts) - 1

    with mock.patch.object(ViewConsistency, 'select_candidate', select_last):
        result = adapt(user_config, source, images, tmp_path, encoder='none', max_iters=3)
    selection = result.summary['selection']
    assert [blend['source_share'] for blend in selection['blends']] == fractions
    assert len(selection['candidates']) == 4 + len(fractions)
    assert get_selected_name(result) in result.report.read_text(encoding='utf-8')
    initial_weights, trained_weights = (
        read_checkpoint(path).weights for path in (source, tmp_path / 'work/iter_3.pth')
    )
    expected = {
        key: (1 - fractions[-1]) * value + fractions[-1] * initial_weights[key] if value.is_floating_point() else value
        for key, value in trained_weights.items()
    }
    assert_same_weights(read_checkpoint(result.model).weights, expected, rtol=1e-5, atol=1e-6)


def test_selection_prefers_uninterpolated_student_with_source_labels(user_config, source, data, tmp_path):
    demo_scenes.write_scenes(tmp_path / 'night', 16, seed=1, night=True)
    arguments = dict(encoder='none', max_iters=1, **make_labelled_arguments('source', data / 'day'))
    result = adapt(user_config, source, tmp_path / 'night/images', tmp_path / 'out', **arguments)
    assert [blend['source_share'] for blend in result.summary['selection']['blends']] == [0, 0.25, 0.4, 0.75]


def test_source_domain_is_scored_on_held_out_labels(user_config, source, data, tmp_path, capsys):
    day = ['--source-images', data / 'day/images', '--source-labels', data / 'day/labels']
    command = ['adapt', user_config, source, data / 'night/images', '--out', tmp_path, '--encoder', 'none', *day]
    with mock.patch.object(
        ViewConsistency, 'select_candidate', autospec=True, side_effect=ViewConsistency.select_candidate
    ) as select_candidate:
        assert main([*map(str, command), '--max-iters', '20']) == 0
    training_names = [
        entry['img_path'][-7:] for entry in json.loads((tmp_path / 'work/inputs/source.json').read_text())
    ]
    assert training_names == [f'00{index}.png' for index in range(8) if index != 4]
    held_out = data / 'day/images/004.png', data / 'day/labels/004.png'
    before, after = (evaluate(user_config, model, *held_out).miou for model in (source, tmp_path / 'model.pth'))
    summary = json.loads((tmp_path / 'summary.json').read_text())
    assert summary['source_domain'] == dict(images=1, before=before, after=after)
    assert before != after
    penalties = [
        (before - candidate['source_domain']) / 4
        for candidate in summary['selection']['candidates']
        if candidate['consistency'] is not None
    ]
    assert select_candidate.call_args.kwargs['penalties'] == pytest.approx(penalties)
    assert f'Source-domain mIoU: {before:.2f} before, {after:.2f} after' in capsys.readouterr().out
    assert f'{before:.1f} → {after:.1f}' in (tmp_path / 'report.html').read_text(encoding='utf-8')


def test_resumed_run_selects_with_saved_settings(user_config, source, data, tmp_path):
    arguments, options = (user_config, source, data / 'night/images', tmp_path), dict(encoder='none', max_iters=1)
    config = adapt(*arguments, **options, config_only=True).config
    assert read_config(config).selection == dict(
        by_consistency=True,
        source_fractions=(0.25, 0.4, 0.75),
        min_source_fraction_without_labels=0.4,
        source_domain_weight=0.25,
        max_hold_out_images=32,
        min_images_to_generalise=16,
    )
    saved_settings = {'selection.source_fractions': [0.1, 0.5, 0.6], 'selection.min_images_to_generalise': 2}
    write_modified_config(config, config, **saved_settings)
    selection = adapt(*arguments, **options, resume=True).summary['selection']
    assert [blend['source_share'] for blend in selection['blends']] == [0.6, 0.5]


def test_resume_refuses_mistyped_saved_setting_before_training(user_config, source, data, tmp_path):
    arguments, options = (user_config, source, data / 'night/images', tmp_path), dict(encoder='none', max_iters=1)
    config = adapt(*arguments, **options, config_only=True).config
    write_modified_config(config, config, **{'selection.source_fraction': [0.5]})
    with pytest.raises(InputError, match='config.py: nothing reads .* Did you mean selection.source_fractions'):
        adapt(*arguments, **options, resume=True)
    assert not (tmp_path / 'work/pseudo_labels').exists()


def test_cfg_options_disable_selection_by_consistency(user_config, source, data, tmp_path):
    options = {'selection.by_consistency': False}
    result = adapt(user_config, source, data / 'night/images', tmp_path, encoder='none', max_iters=1, options=options)
    assert result.summary['selection']['chosen_by'] == 'recipe'
    assert result.summary['guard'] is None
    assert get_selected_name(result) == 'Student'
