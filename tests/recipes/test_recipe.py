from dataclasses import asdict

import pytest

from mmseg_osuda import InputError
from mmseg_osuda.recipes.recipe import load_recipe, select_recipe
from mmseg_osuda.recipes.recipe_settings import ScheduleSettings, build_settings


@pytest.mark.parametrize(
    'name, image_count, has_source, teacher_count, message',
    [
        ('one-shot', 3, False, 0, 'needs --source-images'),
        ('one-shot', 99, True, 0, 'up to 16 images'),
        ('source-free', 3, True, 0, 'does not use --source-images'),
        ('multi-source', 3, False, 0, 'needs --teacher'),
        ('magic', 3, False, 0, 'Choose from'),
    ],
)
def test_select_recipe_refuses_unsupported_inputs(name, image_count, has_source, teacher_count, message):
    with pytest.raises(InputError, match=message):
        select_recipe(name, image_count, has_source, teacher_count)


@pytest.mark.parametrize(
    'key, value',
    [
        ('schedule.batch_pixels', 1e6),
        ('schedule.largest_batch', 3),
        ('schedule.per_image', 0.5),
        ('schedule.least_crops', 7),
        ('schedule.least_crops_if_known', 7),
        ('schedule.least', 7),
        ('schedule.most', 7),
        ('augment.stretch_crop', 2),
        ('augment.zoom', None),
        ('augment.zoom_any_model', True),
        ('augment.colours', 0.3),
        ('augment.flip', 0),
        ('by_size.label_one_in', 1),
        ('selection.source_fractions', (0.5,)),
        ('selection.source_domain_weight', 1),
    ],
)
def test_load_recipe_overrides_only_the_named_field(key, value):
    entry, field = key.split('.')
    expected = asdict(getattr(load_recipe('source-free'), entry)) | {field: value}
    for options in ({key: value}, {entry: {field: value}}):
        assert asdict(getattr(load_recipe('source-free', options), entry)) == expected


@pytest.mark.parametrize(
    'options, message',
    [
        ({'schedule.per_imag': 1}, r'nothing reads schedule.per_imag\. Did you mean schedule.per_image\?'),
        ({'schedule.min': 1}, r'nothing reads schedule.min\. Choose from: per_image, least, most'),
        ({'schedule.most': 1.5}, r'schedule.most=1.5 has the wrong type\. Pass a value of type int\.'),
        ({'augment.zoom': 'x'}, r'Pass a value of type float \| None'),
        ({'augment.flip': 'no'}, 'Pass a value of type bool'),
        ({'selection.source_fractions': 0.5}, r'Pass a value of type tuple\[float, \.\.\.\]'),
        ({'selection.source_fractions': ['x']}, 'has the wrong type'),
        ({'selection.source_fractions': []}, 'one or more values from 0 to 1'),
        ({'selection.source_fractions': [40]}, 'one or more values from 0 to 1'),
        ({'schedule': None}, 'schedule=None is not a dict'),
    ],
    ids=str,
)
def test_load_recipe_refuses_invalid_override(options, message):
    with pytest.raises(InputError, match=message):
        load_recipe('source-free', options)


def test_build_settings_names_missing_keys():
    with pytest.raises(InputError, match='custom.py: schedule lacks least, most'):
        build_settings(ScheduleSettings, 'schedule', dict(per_image=1), 'custom.py')
