"""Pseudo-labels are not reused once the weights in the encoder directory are replaced."""

import shutil

import pytest
from refiner_helpers import generate_labels
from safetensors.torch import load_file, save_file
from support import make_self_training_config

from mmseg_osuda import InputError, adapt


def replace_weights(directory):
    """The file keeps its name and its size."""
    path = directory / 'model.safetensors'
    save_file({key: value.flip(-1) for key, value in load_file(path).items()}, path)


def test_labels_are_regenerated_when_the_encoder_changes(encoder, data, source, tmp_path):
    directory = shutil.copytree(encoder, tmp_path / 'encoder')
    refiner = dict(type='FeatureProbeRefiner', encoder=str(directory), fit_images=2)
    config = make_self_training_config(data, tmp_path, source, **{'model.refiner': refiner})

    def label_and_get_times():
        return [path.stat().st_mtime_ns for path in generate_labels(config).files.values()]

    first_times = label_and_get_times()
    (directory / 'model.safetensors').touch()
    assert label_and_get_times() == first_times
    replace_weights(directory)
    second_times = label_and_get_times()
    assert min(second_times) > max(first_times)
    (directory / 'preprocessor_config.json').write_text('{"image_mean": 0.5}')
    assert min(label_and_get_times()) > max(second_times)


def test_adapt_refuses_to_resume_with_other_encoder_weights(encoder, user_config, source, data, tmp_path):
    directory = shutil.copytree(encoder, tmp_path / 'encoder')
    arguments = user_config, source, data / 'night/images', tmp_path / 'out'
    adapt(*arguments, encoder=directory, config_only=True)
    replace_weights(directory)
    with pytest.raises(InputError, match="encoder's files differ"):
        adapt(*arguments, encoder=directory, resume=True)
