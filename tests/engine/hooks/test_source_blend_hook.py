"""The student's initial and final weights."""

import json

import pytest
from safetensors.torch import load_file
from support import (
    assert_same_weights,
    make_self_training_config,
    make_tiny_model_config,
    run_training,
    save_random_checkpoint,
)

from mmseg_osuda import InputError
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.models.heads.entropy_fusion import SourceSpec
from mmseg_osuda.pseudo_labels.source_ranking import select_initial_source


@pytest.mark.parametrize('full_until, share', [(1000, 0.4), (1, 0.1)])
def test_last_checkpoint_is_interpolated_once_also_after_a_resume(full_until, share, data, source, tmp_path):
    def run(name, **changes):
        run_training(
            make_self_training_config(data, tmp_path / name, source, resume=True, **{'max_iters': 4, **changes})
        )

    run('plain')
    run('blended', max_iters=2)
    for _ in range(2):  # Resuming a finished run must not blend again.
        run('blended', custom_hooks=[dict(type='SourceBlendHook', share=0.4, full_until=full_until)])
    trained, blended = (read_checkpoint(tmp_path / name / 'iter_4.pth').weights for name in ('plain', 'blended'))
    initial = read_checkpoint(source).weights | load_file(tmp_path / 'plain/pseudo_labels/statistics.safetensors')
    expected = {
        key: (1 - share) * v + share * initial[key] if v.is_floating_point() else v for key, v in trained.items()
    }
    assert_same_weights(blended, expected, rtol=1e-5, atol=1e-6)


def test_hook_refuses_a_student_without_source_weights(data, source, tmp_path):
    changes = {'model.student_init': 'imagenet', 'custom_hooks': [dict(type='SourceBlendHook')]}
    with pytest.raises(InputError, match='fine-tunes load_from'):
        run_training(make_self_training_config(data, tmp_path, source, **changes))


def test_student_starts_from_the_best_source(encoder, data, source, tmp_path):
    random_source = save_random_checkpoint(tmp_path / 'poor.pth', make_tiny_model_config())
    config = make_self_training_config(data, tmp_path / 'run', random_source, **{'optim_wrapper.optimizer.lr': 0.0})
    config.train_dataloader.dataset.images = str(data / 'day' / 'images')
    config.model.update(
        student_init='best_source',
        sources=[dict(model=make_tiny_model_config(), checkpoint=str(path)) for path in (random_source, source)],
        refiner=dict(type='FeatureProbeRefiner', encoder=str(encoder), fit_images=3),
    )
    student = run_training(config).model
    first, second = json.loads((tmp_path / 'run' / 'pseudo_labels' / 'manifest.json').read_text())['agreement']
    assert 0 <= first < second <= 1
    assert student.backbone.conv1.weight.equal(read_checkpoint(source).weights['backbone.conv1.weight'])


def test_initial_source_must_have_the_student_model_and_classes():
    incompatible = (
        SourceSpec(make_tiny_model_config(**{'backbone.depth': 34}), 'b', 'xy'),
        SourceSpec(make_tiny_model_config(), 'c', 'yx'),
    )
    sources = [
        SourceSpec(make_tiny_model_config(), 'a', 'xy'),
        *incompatible,
        SourceSpec(make_tiny_model_config(), 'd', 'xy'),
    ]
    assert select_initial_source(sources, [0.1, 0.9, 0.8, 0.2]) == 3
