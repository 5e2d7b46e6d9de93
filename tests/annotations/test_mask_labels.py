"""Masks as the labels of images: partial masks, class lists and the options that settle them."""

from pathlib import Path

import numpy as np
import pytest
from annotation_files import (
    EYE,
    HEIGHT,
    PALETTE,
    POLYP,
    SQUARE_SLICE,
    STREET,
    UNLABELLED,
    WIDTH,
    assert_labels,
    make_label,
    make_model,
    make_shape,
    make_square,
    read_labels,
    write_images,
    write_json,
    write_labelme,
    write_pixels,
    write_text,
)
from mmcv.transforms import BaseTransform
from mmseg.registry import TRANSFORMS
from PIL import ExifTags, Image
from support import LABEL, LOAD, PACK

from mmseg_osuda import InputError
from mmseg_osuda.io.mask_files import save_mask

pytestmark = pytest.mark.usefixtures('image_directory')


class SwapIds(BaseTransform):
    def transform(self, results):
        return dict(
            results, gt_seg_map=np.where(results['gt_seg_map'] == UNLABELLED, UNLABELLED, 2 - results['gt_seg_map'])
        )


def test_custom_transforms_read_ids_but_not_predictions(monkeypatch):
    monkeypatch.setitem(TRANSFORMS.module_dict, 'SwapIds', SwapIds)
    model = make_model(pipeline=[LOAD, LABEL, dict(type='SwapIds'), PACK])
    write_pixels('ids/b.png', make_square(0))
    Path('ids/classes.txt').write_text('\n'.join(STREET))
    save_mask(Path('ours/b.png'), make_square(0), PALETTE)
    assert_labels('ids', {'b.jpg': make_square(2)}, model)
    assert_labels('ours', {'b.jpg': make_square(0)}, model)


def make_layer(colour):
    pixels = np.zeros((HEIGHT, WIDTH, 4), np.uint8)
    pixels[SQUARE_SLICE] = *colour, 255
    return pixels


SCRIBBLES = make_label((np.s_[3, :9], 0), (np.s_[9, :9], 1))


@pytest.mark.parametrize(
    'names, pixels, expected',
    [
        (STREET, make_square(2), make_square(2)),
        (STREET, make_square(0), make_square(0)),
        (STREET, make_label(fill=0), make_label(fill=0)),
        (STREET, make_square(2).repeat(2, 0).repeat(2, 1), make_square(2)),
        (STREET, make_layer(PALETTE[1]), make_square(1)),
        (EYE, make_layer(PALETTE[1]), make_square(1)),
        (['sky', 'road'], make_layer(PALETTE[1]), make_square(1)),
        (POLYP, make_layer(PALETTE[1]), make_square(1, fill=0)),
        (['normal', 'lesion'], make_layer([255, 0, 0]), make_square(1, fill=0)),
        (POLYP, make_square(255, fill=0), make_square(1, fill=0)),
        (POLYP, make_label((np.s_[9, :9], 1)), make_label((np.s_[9, :9], 1))),
        (POLYP, SCRIBBLES, SCRIBBLES),
    ],
)
def test_partial_mask_is_decoded(names, pixels, expected):
    write_pixels('masks/b.png', pixels)
    assert_labels('masks', {'b.jpg': expected}, make_model(names))


@pytest.mark.parametrize(
    'names, pixels, message',
    [
        (STREET, make_square(255, fill=0), 'only black and white.*--class-map'),
        (POLYP, make_square(0), 'nearly all white'),
        (STREET, np.zeros((HEIGHT, WIDTH, 4)), 'wholly transparent'),
        (STREET, make_label(), 'gives no pixel'),
        (STREET, make_square(7), 'the id 7'),
    ],
)
def test_ambiguous_partial_mask_is_rejected(names, pixels, message):
    write_pixels('masks/b.png', pixels)
    with pytest.raises(InputError, match=message):
        read_labels('masks', make_model(names))


def test_white_is_second_class_despite_palette():
    write_pixels('masks/b.png', np.dstack([make_square(255, fill=0)] * 3))
    assert_labels('masks', {'b.jpg': make_square(1, fill=0)}, make_model(POLYP, [[255, 255, 255], [255, 0, 0]]))


def test_black_beside_one_class_colour_is_unlabelled():
    write_pixels('masks/b.png', make_layer(PALETTE[1])[..., :3])
    Image.open('masks/b.png').quantize(2).save('masks/b.png')
    assert_labels('masks', {'b.jpg': make_square(1)}, make_model(['sky', 'road']))


def test_class_list_names_black_and_white():
    write_pixels('masks/b.png', make_square(255, fill=0))
    Path('masks/classes.txt').write_text('0 unlabelled\n255 car')
    assert_labels('masks', {'b.jpg': make_square(2)})


def test_label_without_exif_rotation_is_rejected():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    write_images('a.jpg', exif=exif)
    write_labelme('a.json', make_shape('car'))
    write_pixels('a.png', make_square(2))
    for path in ('a.json', 'a.png'):
        with pytest.raises(InputError, match=f'{path} is 40x30, .*a.jpg is displayed at 30x40.*EXIF'):
            read_labels(path)


ALL_IDS = make_label((SQUARE_SLICE, 1), (np.s_[20:], 2), fill=0)
COMPLETE = dict(images='images/a.jpg', is_partial=False)


def test_class_list_outside_export_is_never_applied():
    write_pixels('masks/a.png', ALL_IDS)
    for names in (STREET, ['cat', 'dog', 'bird']):
        write_text('classes.txt', '\n'.join(names))
        assert_labels('masks', {'a.jpg': ALL_IDS}, **COMPLETE)
    write_text('classes.txt', '\n'.join(sorted(STREET)))
    with pytest.raises(InputError, match='classes.txt is outside masks.*--class-map.*--label-format class-ids'):
        read_labels('masks', **COMPLETE)
    assert_labels('masks', {'a.jpg': ALL_IDS}, label_format='class-ids', **COMPLETE)
    assert_labels('masks', {'a.jpg': 2 - ALL_IDS}, class_map='classes.txt', **COMPLETE)


def test_each_directory_uses_its_class_list():
    for name, class_name in dict(a='car', b='sky').items():
        write_pixels(f'masks/task_{name}/{name}.png', make_square(1, fill=0))
        write_text(f'masks/task_{name}/class_names.txt', f'_background_\n{class_name}')
    assert_labels('masks', {'a.jpg': make_square(2), 'b.jpg': make_square(0)})


@pytest.mark.parametrize('is_partial', [False, True])
def test_masks_without_id_zero_are_ambiguous(is_partial):
    ids, options = make_square(1, fill=2), dict(COMPLETE, is_partial=is_partial)
    with pytest.raises(InputError, match='never hold the id 0.*--label-format class-ids.*--class-map'):
        read_labels(write_pixels('a.png', ids), **options)
    assert_labels('a.png', {'a.jpg': ids}, label_format='class-ids', **options)
    assert_labels('a.png', {'a.jpg': ids - 1}, class_map=write_json('map.json', {1: 'sky', 2: 'dirt road'}), **options)


def test_complete_masks_need_two_classes():
    with pytest.raises(InputError, match='fewer than two classes'):
        read_labels(write_pixels('a.png', make_layer([0, 0, 0])), make_model(['sky', 'road']), **COMPLETE)


@pytest.mark.parametrize('names', [['1 floor', '2 floors', '3 floors'], ['#1', '#2', '#3'], ['a: 2', 'b: 1', 'c: 0']])
def test_class_list_of_model_names_is_not_parsed(names):
    write_pixels('masks/a.png', ALL_IDS)
    write_text('masks/classes.txt', '\n'.join(names))
    assert_labels('masks', {'a.jpg': ALL_IDS}, make_model(names), **COMPLETE)


@pytest.mark.parametrize(
    'names, pixels, class_map, expected',
    [
        (STREET, make_square(255, fill=0), {0: None, 255: 'car'}, make_square(2)),
        (STREET, make_layer([255, 0, 16])[..., :3], {'#ff0010': 'car', '0, 0, 0': 'sky'}, make_square(2, fill=0)),
        (STREET, make_layer(PALETTE[1]), {'__unannotated__': 'sky'}, make_square(1, fill=0)),
        (
            POLYP,
            make_label((SQUARE_SLICE, 255), (np.s_[20:], 128), fill=0),
            {0: 'background', 128: None, 255: 'polyp'},
            make_label((SQUARE_SLICE, 1), (np.s_[20:], UNLABELLED), fill=0),
        ),
        (['class 0', 'class 1'], make_square(1, fill=0), {0: 'class 1', 1: 'class 0'}, make_square(0, fill=1)),
    ],
)
def test_class_map_names_ids_and_colours(names, pixels, class_map, expected):
    assert_labels(
        write_pixels('a.png', pixels),
        {'a.jpg': expected},
        make_model(names),
        class_map=write_json('map.json', class_map),
    )


@pytest.mark.parametrize(
    'path, text, message',
    [
        ('map.json', '{"1": "cat"}', 'maps "1" to "cat"'),
        ('map.json', '{"car": 1}', 'maps "car" to 1'),
        ('map.json', '[1', 'not a JSON object'),
        ('map.txt', 'lorry: car', "none of the model's classes"),
    ],
)
def test_invalid_class_map_is_rejected(path, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_pixels('a.png', ALL_IDS), class_map=write_text(path, text))


def test_only_partial_masks_with_255_need_no_id_zero():
    scribbles = make_square(1)
    scribbles[20:25] = 2
    assert_labels(write_pixels('a.png', scribbles), {'a.jpg': scribbles})
    with pytest.raises(InputError, match='never hold the id 0'):
        read_labels('a.png', **COMPLETE)


def test_damaged_document_beside_masks_names_label_format():
    write_pixels('masks/a.png', make_square(1, fill=0))
    write_text('masks/meta.json', '')
    with pytest.raises(InputError, match='meta.json is not valid JSON.*--label-format masks'):
        read_labels('masks')
    assert_labels('masks', {'a.jpg': make_square(1, fill=0)}, label_format='masks')
