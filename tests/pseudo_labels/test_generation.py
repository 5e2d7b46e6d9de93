import json
import shutil

import numpy as np
import pytest
import torch
from mmengine.runner import Runner
from mmseg.registry import DATASETS
from PIL import Image
from support import (
    HALVE,
    LABEL,
    LOAD,
    META,
    PACK,
    TEST_PIPELINE,
    make_dataset_config,
    make_layer_norm_model_config,
    make_run_config,
    make_self_training_config,
    make_tiny_model_config,
    run_training,
    save_random_checkpoint,
)

from mmseg_osuda import InputError


def test_labels_match_eq_2_of_the_updated_source_without_target_labels(own_data, source, tmp_path):
    hooks = [dict(type='NormStatUpdateHook', amp=False)]
    reference = Runner.from_cfg(
        make_run_config(own_data, tmp_path, make_tiny_model_config(), load_from=str(source), custom_hooks=hooks)
    )
    reference.test()
    batches = [reference.model.data_preprocessor(batch)['inputs'] for batch in reference.test_dataloader]
    probs = torch.stack([reference.model.predict(x)[0].seg_logits.data.softmax(0) for x in batches]).detach().cpu()
    confidence, classes = probs.max(1)

    shutil.rmtree(own_data / 'night' / 'labels')
    images = make_dataset_config(own_data / 'night', TEST_PIPELINE)
    config = make_self_training_config(own_data, tmp_path, source, **{'train_dataloader.num_workers': 1})
    config.train_dataloader.dataset.images = images
    run_training(config)
    thresholds = json.loads((tmp_path / 'pseudo_labels' / 'manifest.json').read_text())['thresholds']
    for k in classes.unique():
        assert thresholds[k] == pytest.approx(min(0.9, confidence[classes == k].median().item()), abs=0.0041)
    stored = np.stack([Image.open(path) for path in sorted(tmp_path.glob('pseudo_labels/*.png'))])
    expected = torch.where(confidence > torch.tensor(thresholds)[classes], classes, 255).numpy()
    assert (stored != expected).mean() < 1e-3
    assert 0.3 < (stored < 255).mean() < 1
    assert not list(tmp_path.glob('pseudo_labels/*.draft'))


def test_labels_are_reused_until_an_input_changes(own_data, source, tmp_path):
    checkpoint, manifest = shutil.copy(source, own_data / 'source.pth'), tmp_path / 'pseudo_labels' / 'manifest.json'
    settings = {}

    def is_relabelled(**changes):
        settings.update(changes)
        before = manifest.stat().st_mtime_ns if manifest.exists() else None
        run_training(make_self_training_config(own_data, tmp_path, checkpoint, **settings))
        return manifest.stat().st_mtime_ns != before

    assert is_relabelled()
    assert not is_relabelled(max_iters=3, resume=True)
    assert is_relabelled(max_iters=1, resume=False, **{'model.labelling.prior': 0.5})
    assert is_relabelled(**{'train_dataloader.dataset.load_pipeline': [LOAD]})
    shutil.copy(own_data / 'day' / 'images' / '000.png', own_data / 'night' / 'images' / '000.png')
    assert is_relabelled()
    save_random_checkpoint(checkpoint, make_tiny_model_config())
    assert is_relabelled()
    (tmp_path / 'pseudo_labels' / '000003.png').unlink()
    assert is_relabelled()
    assert not is_relabelled(**{'model.transforms.names': []})


def test_source_without_statistics_labels_with_a_note(data, tmp_path):
    source = save_random_checkpoint(tmp_path / 'source.pth', make_layer_norm_model_config())
    config = make_self_training_config(data, tmp_path, source)
    config.model.segmentor = make_layer_norm_model_config()
    runner = run_training(config)
    assert 'labels without an update' in open(runner.logger.log_file).read()  # noqa: SIM115


def test_adapter_refuses_an_ordinary_dataset(data, source, tmp_path):
    model = dict(type='SelfTrainingAdapter', segmentor=make_tiny_model_config())
    with pytest.raises(InputError, match='PseudoLabelDataset'):
        run_training(make_run_config(data, tmp_path, model, load_from=str(source)))


@pytest.fixture
def flat_images(tmp_path):
    """Image n is all 50 n, in a size of its own, and its label is all n."""
    labels = {}
    (tmp_path / 'images').mkdir()
    for n in range(3):
        Image.new('L', (20 + 4 * n, 10 + n), 50 * n).save(tmp_path / 'images' / f'{n}.png')
        labels[str(tmp_path / 'images' / f'{n}.png')] = np.full((10 + n, 20 + 4 * n), n, np.uint8)

    def dataset(first_label=None, **options):
        if first_label is not None:
            labels[next(iter(labels))] = first_label
        built = DATASETS.build(
            dict(type='PseudoLabelDataset', images=str(tmp_path / 'images'), metainfo=META, **options)
        )
        return built.attach_labels(labels.get, list(labels))

    return dataset


@pytest.mark.parametrize('collage', [True, False])
def test_collage_keeps_image_and_label_aligned(flat_images, collage):
    dataset = flat_images(collage=collage)
    for index in [0, 1, 2] * 4:
        sample = dataset[index]
        label = sample['data_samples'].gt_sem_seg.data[0]
        left, right = label.chunk(2, 1)
        assert (sample['inputs'][0] - 50 * label).abs().max() <= 1
        assert (left == index).all()
        assert len(right.unique()) == 1
        assert (right[0, 0] != index) == collage


def test_dataset_mixes_in_labelled_source_samples(flat_images, data):
    np.random.seed(0)
    dataset = flat_images(collage=False, labelled=make_dataset_config(data / 'day', [LOAD, LABEL, HALVE, PACK]))
    assert 35 < sum('day' in dataset[0]['data_samples'].img_path for _ in range(100)) < 65


@pytest.mark.parametrize('paste_labelled', [False, True])
def test_dataset_pastes_a_rare_class(paste_labelled, flat_images, own_data):
    source_label = torch.zeros(96, 128, dtype=torch.uint8)
    source_label[:8, :8] = 4
    for file in (own_data / 'day' / 'labels').iterdir():
        Image.fromarray(source_label.numpy()).save(file)
    first_label = (np.arange(200).reshape(10, 20) < 4) * np.uint8(3)
    labelled = make_dataset_config(own_data / 'day', [LOAD, LABEL, HALVE, PACK])
    options = dict(paste='in_place', paste_labelled=paste_labelled, labelled=labelled, labelled_share=0)
    label = flat_images(first_label, collage=False, **options)[2]['data_samples'].gt_sem_seg.data[0]
    assert label.unique().tolist() == [2, 3 + paste_labelled]
    assert label[0, 0] == 3 + paste_labelled


def test_live_teacher_keeps_its_ensemble_weights_when_labels_are_reused(encoder, data, source, tmp_path):
    other = save_random_checkpoint(tmp_path / 'other.pth', make_tiny_model_config())
    config = make_self_training_config(data, tmp_path / 'work', source, **{'model.consistency_target': 'source'})
    config.model.sources = [dict(model=make_tiny_model_config(), checkpoint=str(path)) for path in (source, other)]
    config.model.refiner = dict(type='FeatureProbeRefiner', encoder=str(encoder))
    config.train_dataloader.dataset.images = str(data / 'day' / 'images')
    first, second = (run_training(config).model.teacher.keywords['ensemble_weights'] for _ in range(2))
    assert first == second
    assert min(first) < 1
