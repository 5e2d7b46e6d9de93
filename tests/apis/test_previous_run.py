"""``adapt --previous``, and the provenance that a saved checkpoint records."""

import hashlib
import re
import shutil

import numpy as np
import pytest
import torch
from annotation_files import write_row_answers, write_strip_mask
from PIL import Image
from support import assert_same_weights, make_tiny_model_config, save_random_checkpoint

from mmseg_osuda import InputError, adapt, label
from mmseg_osuda.annotations.sparse_annotations import StoredAnnotations
from mmseg_osuda.cli import main
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.utils.files import read_json, write_json
from mmseg_osuda.utils.version import VERSION

SHORT_RUN = dict(encoder='none', max_iters=2)


@pytest.fixture(scope='module')
def first_round(user_config, source, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp('first')
    answers = write_row_answers(directory / 'answers.json', (1, 1), (2, 1))
    labels = write_strip_mask(directory / 'labels', '001.png', slice(0, 20), 4)
    images = data / 'night/images'
    adapt(user_config, source, images, directory / 'out', answers=answers, target_labels=labels, **SHORT_RUN)
    return directory / 'out'


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_annotations(directory):
    return StoredAnnotations(directory / 'work/inputs/known.json')


def test_checkpoint_records_its_provenance(first_round, source):
    digest, version = compute_sha256(source), VERSION
    [candidate] = (
        c['name'] for c in read_json(first_round / 'summary.json')['selection']['candidates'] if c['selected']
    )
    assert torch.load(first_round / 'model.pth', weights_only=True)['meta']['provenance'] == dict(
        source_sha256=digest,
        ancestor_sha256=[digest],
        method='source-free',
        candidate=candidate,
        version=version,
        value_ranges=None,
    )


def test_new_annotations_join_the_previous_ones_in_a_moved_directory(
    first_round, user_config, source, own_data, tmp_path, capsys
):
    images = own_data / 'night/images'
    answers = write_row_answers(tmp_path / 'answers.json', (2, 4), (3, 3))
    labels = write_strip_mask(tmp_path / 'labels', '001.png', slice(10, 30), 1)
    arguments = dict(previous=first_round, answers=answers, target_labels=labels, config_only=True)
    adapt(user_config, source, images, tmp_path / 'out', **arguments, **SHORT_RUN)
    assert re.search(r'changes annotations of the previous run in \S*001.png\.', capsys.readouterr().err)
    annotations = read_annotations(tmp_path / 'out')
    assert annotations.entries[str(images / '000.png')]['points'] == [[1, 5, 1], [2, 5, 4], [3, 5, 3]]
    expected = np.full((96, 128), 255)
    expected[40:60, :10], expected[40:60, 10:30] = 4, 1
    np.testing.assert_array_equal(annotations.render_label(str(images / '001.png'), (96, 128)), expected)


def test_new_mask_replaces_only_the_previous_answers_that_it_contradicts(
    first_round, user_config, source, data, tmp_path
):
    mask = np.full((96, 128), 255, np.uint8)
    mask[5, 2] = 3
    (tmp_path / 'labels').mkdir()
    Image.fromarray(mask).save(tmp_path / 'labels/000.png')
    arguments = dict(previous=first_round, target_labels=tmp_path / 'labels', config_only=True)
    adapt(user_config, source, data / 'night/images', tmp_path / 'out', **arguments, **SHORT_RUN)
    rendered = read_annotations(tmp_path / 'out').render_label(str(data / 'night/images/000.png'), (96, 128))
    assert rendered[5, 1:3].tolist() == [1, 3]


def test_prelabels_of_a_further_round_hold_the_earlier_annotations(
    first_round, user_config, source, data, tmp_path, capsys
):
    arguments, options = (user_config, source, data / 'night/images'), dict(previous=first_round, encoder='none')
    masks = [np.array(Image.open(path)) for path in label(*arguments, tmp_path / 'label', format='coco', **options)]
    assert masks[0][5, 1:3].tolist() == [1, 1]
    assert (masks[1][40:60, :20] == 4).all()
    adapt(*arguments, tmp_path / 'out', target_labels=tmp_path / 'label/coco', config_only=True, **options)
    assert 'changes annotations' not in capsys.readouterr().err
    contradiction = np.zeros((96, 128), np.uint8)
    Image.fromarray(contradiction).save(tmp_path / '000.png')
    adapt(*arguments, tmp_path / 'other', target_labels=tmp_path / '000.png', config_only=True, **options)
    assert re.search(r'changes annotations of the previous run in \S*000.png', capsys.readouterr().err)


def test_annotations_survive_other_tiles(user_config, source, data, tmp_path):
    mosaic = np.tile(np.array(Image.open(data / 'night/images/000.png')), (8, 8, 1))
    (images := tmp_path / 'images').mkdir()
    Image.fromarray(mosaic).save(images / '000.png')
    mask = np.full(mosaic.shape[:2], 255, np.uint8)
    mask[300:700, 400:900] = np.arange(500) % 5
    (labels := tmp_path / 'labels').mkdir()
    Image.fromarray(mask).save(labels / '000.png')
    shutil.copy(data / 'night/images/001.png', images)
    answers = write_row_answers(tmp_path / 'answers.json', (1000, 2))
    first = tmp_path / 'first'
    adapt(
        user_config,
        source,
        images,
        first,
        scale=1,
        answers=answers,
        target_labels=labels,
        config_only=True,
        **SHORT_RUN,
    )
    assert len(read_annotations(first).mask_paths) > 1
    shutil.copy(source, first / 'model.pth')
    write_json(first / 'summary.json', {})
    adapt(user_config, source, images, tmp_path / 'second', scale='fit', previous=first, config_only=True, **SHORT_RUN)
    mask[5, 1000] = 2
    rendered = read_annotations(tmp_path / 'second').render_label(str(images / '000.png'), mask.shape)
    np.testing.assert_array_equal(rendered, mask)


def test_failed_round_saves_the_previous_model(first_round, user_config, source, data, tmp_path, capsys):
    inputs = [str(path) for path in (user_config, source, data / 'night/images')]
    options = ['--encoder=none', '--max-iters=20', '--cfg-options', 'optim_wrapper.optimizer.lr=3']
    labels = write_strip_mask(tmp_path / 'labels', '002.png', slice(0, 20), 3)
    options.append('model.labelling.candidates=[dict(prior=1)]')  # A norm update could win on its own merits.
    options.append(f'--target-labels={labels}')
    assert main(['adapt', *inputs, f'--out={tmp_path}/out', f'--previous={first_round}', *options]) == 0
    assert 'Kept the previous model' in capsys.readouterr().out
    assert 'Kept the previous model' in (tmp_path / 'out/report.html').read_text(encoding='utf-8')
    assert_same_weights(*(read_checkpoint(path / 'model.pth').weights for path in (tmp_path / 'out', first_round)))
    provenance = torch.load(tmp_path / 'out/model.pth')['meta']['provenance']
    assert provenance['ancestor_sha256'] == [compute_sha256(source), compute_sha256(first_round / 'model.pth')]
    adapt(*inputs, tmp_path / 'third', previous=tmp_path / 'out', config_only=True, **SHORT_RUN)
    assert len(read_annotations(tmp_path / 'third').paths) == 3


def test_listing_without_digests_is_matched_by_path(first_round, user_config, source, data, own_data, tmp_path):
    previous = shutil.copytree(first_round, tmp_path / 'previous')
    entries = read_json(listing := previous / 'work/inputs/known.json')
    write_json(listing, [{key: entry[key] for key in ('img_path', 'shape', 'points', 'mask')} for entry in entries])
    adapt(
        user_config, source, data / 'night/images', tmp_path / 'out', previous=previous, config_only=True, **SHORT_RUN
    )
    assert len(read_annotations(tmp_path / 'out').paths) == 2
    with pytest.raises(InputError, match=r'annotations for .*000\.png'):
        adapt(user_config, source, own_data / 'night/images', tmp_path / 'moved', previous=previous, **SHORT_RUN)
    write_json(listing, [dict(entry, shape=(48, 64)) for entry in read_json(listing)])
    with pytest.raises(InputError, match='or have changed'):
        adapt(user_config, source, data / 'night/images', tmp_path / 'resized', previous=previous, **SHORT_RUN)


@pytest.mark.parametrize('problem', ['other images', 'other model', 'unfinished', 'other method'])
def test_invalid_round_is_refused(problem, first_round, user_config, source, data, tmp_path):
    other_model = save_random_checkpoint(tmp_path / 'other.pth', make_tiny_model_config())
    changes, message = {
        'other images': (dict(images=data / 'day/images'), 'not in .* or have changed'),
        'other model': (dict(checkpoint=other_model), 'was not adapted from'),
        'unfinished': (dict(previous=tmp_path), 'summary.json does not exist'),
        'other method': (dict(method='tent'), '--method tent does not'),
    }[problem]
    arguments = dict(config=user_config, checkpoint=source, images=data / 'night/images', previous=first_round)
    with pytest.raises(InputError, match=message):
        adapt(out=tmp_path / 'out', **arguments | changes, **SHORT_RUN)
    assert not (tmp_path / 'out').exists()
