"""Rasterization of shapes, and the class of the pixels outside them."""

import numpy as np
import pytest
from annotation_files import (
    EYE,
    FLAT_SQUARE,
    HEIGHT,
    POLYP,
    SQUARE,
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
    write_coco,
    write_json,
    write_labelme,
)

from mmseg_osuda import InputError

pytestmark = pytest.mark.usefixtures('image_directory')


def test_polygon_covers_pixels_by_centre():
    write_labelme('a.json', make_shape('car', [[-10, -10], [40.2, -10], [-10, 40.2]]))
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    assert_labels('a.json', {'a.jpg': make_label((x + y < 30.2, 2))})


def test_shapes_on_resized_copy_are_scaled():
    write_labelme('a.json', make_shape('car', (np.array(SQUARE) * 3).tolist()), imageHeight=90, imageWidth=120)
    assert_labels('a.json', {'a.jpg': make_square(2)})


DOT = make_shape('polyp', [[1, 1]], 'point')


CORNER = [[0, 0], [2, 2]], 'rectangle'


@pytest.mark.parametrize(
    'names, shapes, expected, message',
    [
        (POLYP, [make_shape('polyp')], make_square(1, fill=0), 'pixels are background'),
        (POLYP[::-1], [make_shape('polyp')], make_square(0, fill=1), 'pixels are background'),
        (['class 0', 'class 1'], [make_shape('polyp')], make_square(1, fill=0), '"polyp" is class 1'),
        (['class 0', 'class 1'], [make_shape('class 0')], make_square(0), 'are unlabelled'),
        (POLYP, [make_shape('polyp'), DOT], make_label((SQUARE_SLICE, 1), ((1, 1), 1)), 'are unlabelled'),
        (
            POLYP,
            [make_shape('polyp'), make_shape('_background_', *CORNER)],
            make_label((SQUARE_SLICE, 1), (np.s_[:2, :2], 0)),
            'unlabelled',
        ),
        (
            POLYP,
            [make_shape('polyp'), make_shape('void', *CORNER)],
            make_label((SQUARE_SLICE, 1), (np.s_[:2, :2], UNLABELLED), fill=0),
            'backg',
        ),
        (['sky', 'road'], [make_shape('road')], make_square(1), 'are unlabelled'),
        (EYE, [make_shape('cup')], make_square(2), 'are unlabelled'),
        (
            EYE,
            [make_shape('cup'), make_shape('disc', *CORNER)],
            make_label((SQUARE_SLICE, 2), (np.s_[:2, :2], 1), fill=0),
            'are backg',
        ),
        (
            STREET,
            [make_shape('car'), make_shape('_background_', *CORNER)],
            make_square(2),
            '"_background_" is unlabelled',
        ),
    ],
)
def test_unannotated_pixels_of_partial_labels(names, shapes, expected, message, capsys):
    write_labelme('labels/a.json', *shapes)
    write_labelme('labels/b.json')
    write_labelme('labels/c.json', make_shape('__ignore__'))
    assert_labels('labels', {'a.jpg': expected}, make_model(names))
    assert message in capsys.readouterr().err


def test_ignored_class_is_unlabelled():
    write_labelme('a.json', make_shape('car'), make_shape('sky', *CORNER))
    assert_labels('a.json', {'a.jpg': make_square(2)}, make_model(ignored_ids=[0]))


def test_bare_box_leaves_unannotated_pixels_unlabelled(capsys):
    path = write_coco((1, 1, FLAT_SQUARE), (1, 1, []), (2, 1, FLAT_SQUARE), names=['polyp'])
    assert_labels(path, {'a.jpg': make_square(1), 'b.jpg': make_square(1, fill=0)}, make_model(POLYP))
    assert 'Skipped 1 object(s)' in capsys.readouterr().err


def test_unnamed_model_takes_categories_in_order():
    assert_labels(
        write_coco((1, 2, FLAT_SQUARE)), {'a.jpg': make_square(1)}, make_model(['class 0', 'class 1', 'class 2'])
    )


def test_polygon_edge_on_pixel_centres_keeps_its_area():
    write_labelme('a.json', make_shape('car', (np.array(SQUARE) + 0.5).tolist()))
    assert_labels('a.json', {'a.jpg': make_square(2)})


def test_unannotated_pixels_of_complete_labels_are_background():
    path = write_coco((1, 1, FLAT_SQUARE), images=['a.jpg', 'b.jpg', 'c.jpg', 'z.jpg'], names=['cup'])
    expected = {'a.jpg': make_square(2, fill=0), 'b.jpg': make_label(fill=0), 'c.jpg': make_label(fill=0)}
    assert_labels(path, expected, make_model(EYE), is_partial=False)


def test_class_map_declares_unannotated_class():
    options = dict(images='images/a.jpg', is_partial=False)
    with pytest.raises(InputError, match='fewer than two classes.*__unannotated__'):
        read_labels(write_labelme('a.json', make_shape('car')), **options)
    assert_labels(
        'a.json',
        {'a.jpg': make_square(2, fill=1)},
        class_map=write_json('map.json', {'__unannotated__': 'dirt road'}),
        **options,
    )


def test_class_map_renames_and_ignores_shapes():
    write_labelme('a.json', make_shape('Lorry'), make_shape('sky', *CORNER))
    with pytest.raises(InputError, match='no class for "Lorry".*--class-map'):
        read_labels('a.json')
    assert_labels('a.json', {'a.jpg': make_square(2)}, class_map=write_json('map.json', dict(lorry='car', sky=None)))
