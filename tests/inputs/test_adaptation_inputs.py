import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support import (
    assert_same_weights,
    make_labelled_arguments,
    write_modified_config,
)

from mmseg_osuda import InputError, adapt
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint


def test_invalid_input_writes_nothing(user_config, source, own_data, tmp_path):
    (own_data / 'day' / 'labels' / '003.png').unlink()
    with pytest.raises(InputError, match='003.png'):
        adapt(
            user_config,
            source,
            own_data / 'night/images',
            tmp_path / 'out',
            **make_labelled_arguments('val', own_data / 'day'),
        )
    assert not (tmp_path / 'out').exists()


def test_labels_and_outputs_are_not_target_images(user_config, source, own_data):
    night = own_data / 'night'
    for name in ('first', 'second'):
        result = adapt(
            user_config,
            source,
            night,
            night / name,
            max_iters=1,
            method='self-training',
            **make_labelled_arguments('val', night),
        )
        assert result.summary['files']['image_count'] == 5


def plan_run(user_config, source, images, output_directory, **arguments):
    """Return the names of the images that a run would train on, and the reason for each exclusion."""
    adapt(user_config, source, images, output_directory, encoder='none', config_only=True, **arguments)
    target, excluded = (
        json.loads((output_directory / f'work/inputs/{name}.json').read_text()) for name in ('target', 'left_out')
    )
    return [Path(entry['img_path']).name for entry in target], {Path(f).name: reason for f, reason in excluded.items()}


def test_blank_image_is_excluded_and_named(user_config, source, own_data, tmp_path, capsys):
    images = own_data / 'night' / 'images'
    adapt(user_config, source, images, tmp_path / 'clean', encoder='none', max_iters=2)
    Image.new('RGB', (128, 96), 'white').save(images / '002a.png')
    result = adapt(user_config, source, images, tmp_path / 'blank', encoder='none', max_iters=2)
    assert_same_weights(*(read_checkpoint(tmp_path / name / 'work/iter_2.pth').weights for name in ('clean', 'blank')))
    assert result.summary['left_out'] == {'002a.png': 'blank'}
    assert '002a.png (blank)' in capsys.readouterr().err
    assert '002a.png (blank)' in result.report.read_text(encoding='utf-8')


def test_masks_and_outliers_are_excluded(user_config, source, own_data, tmp_path):
    shutil.copy(own_data / 'day/images/000.png', own_data / 'night/images/noon.png')
    for file in (own_data / 'night/labels').iterdir():
        file.rename(file.with_stem(f'{file.stem}_mask'))
    training_files, excluded = plan_run(user_config, source, own_data / 'night', tmp_path / 'out')
    assert training_files == [f'00{n}.png' for n in range(5)]
    assert 'far from the rest' in excluded.pop('noon.png')
    assert list(excluded.values()) == ['a mask'] * 5


def test_all_blank_images_are_rejected(user_config, source, tmp_path):
    for index in range(3):
        Image.new('L', (32, 32), index).save(tmp_path / f'{index}.png')
    with pytest.raises(InputError, match=r'can be learnt from: 0.png \(blank\)'):
        plan_run(user_config, source, tmp_path, tmp_path / 'out')


def test_error_names_every_damaged_file(user_config, source, own_data, tmp_path):
    damaged_files = [own_data / name for name in ('night/images/001.png', 'night/images/004.png', 'day/images/002.png')]
    damaged_files += [own_data / 'day/labels/006.png', *(own_data / f'night/images/more{n}.jpg' for n in range(25))]
    for file in damaged_files:
        file.write_text('not an image')
    with pytest.raises(InputError) as error:
        adapt(
            user_config,
            source,
            own_data / 'night/images',
            tmp_path / 'out',
            **make_labelled_arguments('source', own_data / 'day'),
        )
    assert all(str(file) in str(error.value) for file in damaged_files)
    assert '\n' not in str(error.value)


def test_validation_overlap_with_source_is_rejected(user_config, source, own_data, tmp_path):
    Image.open(own_data / 'day/images/003.png').save(own_data / 'night/images/copy.jpg', quality=95)
    shutil.copy(own_data / 'day/labels/003.png', own_data / 'night/labels/copy.png')
    arguments = make_labelled_arguments('source', own_data / 'day') | make_labelled_arguments('val', own_data / 'night')
    with pytest.raises(InputError, match=r'also among the source images.*copy.jpg \(as .*003.png\)\. Remove'):
        adapt(user_config, source, own_data / 'night/images/000.png', tmp_path / 'out', **arguments)


def test_teacher_with_other_preprocessing_is_rejected(user_config, source, data, tmp_path):
    pipeline = [dict(type='LoadImageFromFile'), dict(type='AdjustGamma', gamma=2), dict(type='PackSegInputs')]
    other = write_modified_config(user_config, tmp_path / 'other.py', **{'test_dataloader.dataset.pipeline': pipeline})
    with pytest.raises(InputError, match='other.py loads or recolours'):
        plan_run(user_config, source, data / 'night/images', tmp_path / 'out', teachers=[(other, source)])
