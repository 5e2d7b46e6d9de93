import json

import numpy as np
import pytest
import torch
from mmseg.registry import DATASETS
from PIL import Image
from refiner_helpers import apply_to_images, generate_labels, make_refiner_inputs
from support import (
    HALVE,
    LABEL,
    LOAD,
    META,
    PACK,
    TEST_PIPELINE,
    make_dataset_config,
    make_self_training_config,
    run_training,
)

from mmseg_osuda.datasets.image_batch import ImageBatch
from mmseg_osuda.datasets.target_images import TargetImages
from mmseg_osuda.ops import linear_probe
from mmseg_osuda.pseudo_labels.refiners.base_refiner import RefinerResult
from mmseg_osuda.pseudo_labels.refiners.feature_probe import FeatureProbeRefiner


def test_probe_minimises_its_loss():
    """The gradient of the weighted, penalised loss, written out for standardised features, is zero."""
    classes = torch.tensor([0] * 300 + [1] * 30 + [2] * 70)
    features = (torch.randn(400, 4).double() + torch.eye(4)[classes]) * torch.tensor([1, 10, 0.1, 5]) + 3
    targets = torch.eye(3).double()[classes]
    targets[:50] = 0
    fitted = linear_probe.fit_probe(features, targets, l2=0.1, balance=0.75)
    weights = targets @ torch.tensor([251, 31, 71]).double() ** -0.75
    errors = (fitted.compute_logits(features).softmax(1) - targets) * (weights / weights.sum())[:, None]
    standardised = (features - features.mean(0)) / features.std(0)
    gradient = errors.T @ standardised + 2 * 0.1 * fitted.weight * features.std(0)
    assert gradient.abs().max() < 1e-3
    assert errors.sum(0).abs().max() < 1e-3
    assert fitted.weight.abs().max() > 0.1


def test_confident_targets_and_class_fractions_match_reference():
    probs = torch.tensor([[0.9, 0.1], [0.6, 0.4], [0.8, 0.2], [0.7, 0.3], [0.45, 0.55]])
    assert linear_probe.select_confident_targets(probs, 0.5).tolist() == [[1, 0], [0, 0], [1, 0], [0, 0], [0, 1]]
    label = torch.tensor([[0, 0, 1, 255], [0, 1, 1, 255]])
    assert linear_probe.compute_class_fractions(label, (1, 2), 2).tolist() == [[[0.75, 0.25], [0, 0.5]]]


def test_guided_upsampling_moves_a_boundary_to_the_image_edge():
    guide, logits = torch.zeros(24, 48), torch.zeros(2, 4, 2)
    guide[:, 26:], logits[:, :2, 0], logits[:, 2:, 1] = 1, 1, 1
    assert linear_probe.upsample_grid(logits[None], (24, 48)).argmax(1)[0, 0].sum() == 24
    assert linear_probe.upsample_guided_probabilities(logits[None], guide[None, None]).argmax(1)[0].equal(guide.long())


def test_mix_by_weakness_matches_reference_calculation():
    teacher, refined, weakness = np.array([0.7, 0.2, 0.1]), np.array([0.1, 0.3, 0.6]), np.array([0.25, 1, 0])
    weight = 0.7 * 0.25 + 0.2
    expected = teacher ** (1 - weight) * refined**weight
    maps = (torch.from_numpy(values).view(1, 3, 1, 1) for values in (teacher, refined))
    assert linear_probe.mix_by_weakness(*maps, torch.from_numpy(weakness)).flatten() == pytest.approx(
        expected / expected.sum()
    )


def test_only_inconsistent_classes_are_refined(encoder, data):
    ground_truth = [torch.from_numpy(np.array(Image.open(path))).long() for path in sorted(data.glob('day/labels/*'))]

    def teacher(index):
        return (6 * torch.eye(5)[ground_truth[index].roll(8, 1)]).softmax(2).movedim(2, 0)[None]

    _, before, after = run_refiner(encoder, data, teacher, consistency=torch.tensor([50.0, 50, 100, 100, 100]))
    is_changed = before.argmax(1) != after.argmax(1)
    assert is_changed[before.argmax(1) < 2].sum() > 100
    assert is_changed[before.argmax(1) >= 2].sum() == 0


def run_refiner(encoder, data, teacher, labelled=None, classes=META['classes'], consistency=None):
    """Return the notes, and the teacher's and the refiner's probabilities for the day scenes."""
    images = TargetImages(data / 'day' / 'images')
    teacher_probs = {path: teacher(index) for index, path in enumerate(images.paths)}
    fields = dict(labelled_source=labelled, class_consistency=consistency)
    inputs = make_refiner_inputs(images, lambda sample: teacher_probs[sample.path], classes, **fields)
    refinement, notes, _ = FeatureProbeRefiner(str(encoder), fit_images=5).fit(inputs)
    if refinement is None:
        return notes, None, None
    return notes, torch.cat(list(teacher_probs.values())), apply_to_images(refinement, inputs)


@pytest.mark.parametrize('with_source_labels', [False, True])
def test_refiner_corrects_blockwise_teacher_errors(with_source_labels, encoder, data):
    ground_truth = torch.stack(
        [torch.from_numpy(np.array(Image.open(path))) for path in sorted(data.glob('day/labels/*'))]
    ).long()

    def teacher(index):
        wrong = (torch.rand(3, 4) < 0.3).repeat_interleave(32, 0).repeat_interleave(32, 1)
        scores = torch.eye(5)[(ground_truth[index] + wrong) % 5] * torch.where(wrong, 1.0, 2.0)[..., None]
        return scores.softmax(2).permute(2, 0, 1)[None]

    labelled = (
        DATASETS.build(make_dataset_config(data / 'day', [LOAD, LABEL, HALVE, PACK])) if with_source_labels else None
    )
    notes, before, after = run_refiner(encoder, data, teacher, labelled)
    accuracy = [(probs.argmax(1) == ground_truth).float().mean() for probs in (before, after)]
    assert not notes
    assert accuracy[1] > accuracy[0] + 0.1
    torch.testing.assert_close(after.sum(1), torch.ones(8, 96, 128))


@pytest.mark.parametrize('classes, note', [(2, 'The classes are too thin'), (3, 'labelled by the source model: line')])
def test_thin_classes_are_left_to_the_teacher(classes, note, encoder, data):
    label = torch.zeros(96, 128, dtype=torch.long)
    label[60:], label[:, ::9] = classes - 2, classes - 1
    probs = (3 * torch.eye(classes)[label]).softmax(2).permute(2, 0, 1)[None]
    notes, before, after = run_refiner(encoder, data, lambda index: probs, classes=('up', 'down', 'line')[-classes:])
    assert note in notes[0]
    if classes == 2:
        assert after is None
    else:
        assert after[:, -1].equal(before[:, -1])
        assert not after.equal(before)


def test_source_labels_recover_a_speckled_class(encoder, data):
    probs = torch.zeros(1, 5, 96, 128)
    probs[:, 0], probs[:, 1:] = 0.4, 0.15
    probs[0, 2, 90, 5], probs[0, 0, 90, 5] = 0.4, 0.15
    labelled = DATASETS.build(make_dataset_config(data / 'day', [LOAD, LABEL, PACK]))
    notes, _, after = run_refiner(encoder, data, lambda index: probs, labelled)
    assert not notes
    assert (after.argmax(1)[:, -4:] == 2).float().mean() > 0.7


def test_display_image_keeps_the_file_colours(data):
    rerange, pad = dict(type='Rerange', min_value=0, max_value=1), dict(type='Pad', size=(70, 60))
    for transforms, shape in (([HALVE, rerange], (96, 128)), ([HALVE, rerange, pad], (120, 140))):
        sample = TargetImages(data / 'day' / 'images', [LOAD, *transforms])[0]
        assert sample.display_image.shape[:2] == shape
        assert sample.inputs.max() <= 255
        assert (sample.display_image[:96, :128, ::-1] == np.array(Image.open(sample.path))).all()


@pytest.mark.parametrize('case', ['one class', 'flat images', 'tiny images'])
def test_degenerate_input_is_declined_or_gives_probabilities(case, encoder, own_data):
    size = (2, 3) if case == 'tiny images' else (96, 128)
    for file in (own_data / 'day' / 'images').iterdir() if case != 'one class' else ():
        image = Image.open(file).resize(size[::-1])
        (image.point(lambda _: 90) if case == 'flat images' else image).save(file)
    label = torch.zeros(size, dtype=torch.long)
    label[size[0] // 2 :] = case != 'one class'
    probs = (3 * torch.eye(5)[label]).softmax(2).permute(2, 0, 1)[None]
    notes, _, after = run_refiner(encoder, own_data, lambda index: probs)
    if after is None:
        assert 'not refined' in notes[0]
    else:
        torch.testing.assert_close(after.sum(1), torch.ones(8, *size))
        assert set(after.argmax(1).unique().tolist()) <= set(label.unique().tolist())


def test_refiners_chain(data, source, tmp_path):
    teacher_probs = []

    class Shift:
        """Gives each pixel the next class, or declines."""

        def __init__(self, is_applicable):
            self.is_applicable = is_applicable

        def fit(self, inputs):
            teacher_probs.append(inputs.predict(ImageBatch([inputs.images[0]])).argmax(1))
            return RefinerResult(
                (lambda batch, probs: probs.roll(1, 1)) if self.is_applicable else None,
                [f'suits: {self.is_applicable}'],
            )

    refiners = [dict(type=Shift, is_applicable=is_applicable) for is_applicable in (True, False, True)]
    config = make_self_training_config(
        data, tmp_path, source, **{'model.refiner': refiners, 'model.labelling.threshold': 0}
    )
    labels = generate_labels(config)
    assert teacher_probs[1].equal((teacher_probs[0] + 1) % 5)
    assert teacher_probs[2].equal(teacher_probs[1])
    assert (labels.read_label(labels.training_paths[0]) == ((teacher_probs[0][0] + 2) % 5).cpu().numpy()).all()
    assert labels.notes == ['suits: True', 'suits: False', 'suits: True']
    assert not labels.refiner_declined


def test_refiner_declines_inseparable_features(encoder, data):
    def teacher(index):
        label = torch.randint(5, (6, 8)).repeat_interleave(16, 0).repeat_interleave(16, 1)
        return (3 * torch.eye(5)[label]).softmax(2).permute(2, 0, 1)[None]

    notes, before, after = run_refiner(encoder, data, teacher)
    assert 'do not tell these classes apart' in notes[0]
    assert after is None


def test_refiner_in_a_config_changes_the_labels(encoder, data, source, tmp_path):
    labels = []
    for refiner in (None, dict(type='FeatureProbeRefiner', encoder=str(encoder))):
        config = make_self_training_config(
            data, tmp_path, source, **{'model.refiner': refiner, 'model.class_balance': 0.5}
        )
        config.train_dataloader.dataset.update(
            images=str(data / 'day' / 'images'), load_pipeline=TEST_PIPELINE, hold_out=2
        )
        runner = run_training(config)
        labels.append((tmp_path / 'pseudo_labels' / '000002.png').read_bytes())
    assert labels[0] != labels[1]
    dataset = runner.train_dataloader.dataset
    seen = {dataset[index]['data_samples'].img_path[-7:-4] for index in range(len(dataset))}
    assert seen == {'000', '001', '003', '004', '005', '007'}
    frequencies = torch.tensor(json.loads((tmp_path / 'pseudo_labels' / 'manifest.json').read_text())['class_shares'])
    weights = runner.model.class_weights.cpu()
    assert (weights * frequencies).sum() == pytest.approx(1)
    assert weights.argmin() == frequencies.argmax()


def test_rarity_weights_change_only_near_ties():
    probs = torch.tensor([[0.6, 0.399, 0.001, 0.0]]).repeat(100, 1)
    probs[0], probs[1] = torch.tensor([0.7, 0.0, 0.3, 0.0]), torch.tensor([0.9, 0.0, 0.0, 0.1])
    weights = linear_probe.compute_rarity_weights(probs, 0.5)
    torch.testing.assert_close(weights, torch.tensor([0.052, 0.052, 0.00398 + 0.002, 0.001 + 0.002]) ** -0.5)
    reweighted = linear_probe.reweight_probabilities(probs, weights)
    torch.testing.assert_close(reweighted[0], probs[0] * weights / (probs[0] * weights).sum())
    assert reweighted.argmax(1)[:3].tolist() == [2, 0, 0]


def test_frequent_class_is_not_upweighted():
    classes = torch.tensor([0] * 700 + [1] * 300)
    features, targets = torch.randn(1000, 1) + classes[:, None], torch.eye(2)[classes]
    unweighted, capped, balanced = (
        linear_probe.fit_probe(features, targets, 0.1, *values) for values in ((0,), (1, 0.2), (1,))
    )
    torch.testing.assert_close(capped, unweighted, atol=1e-3, rtol=1e-3)
    assert balanced.compute_logits(features).argmax(1).sum() > 2 * unweighted.compute_logits(features).argmax(1).sum()
