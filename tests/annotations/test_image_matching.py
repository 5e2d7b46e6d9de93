"""Finding the image of each annotation."""

import shutil
from pathlib import Path

import pytest
from annotation_files import (
    FLAT_SQUARE,
    NOISE,
    POLYP,
    assert_labels,
    make_model,
    make_square,
    read_labels,
    write_coco,
    write_images,
    write_pixels,
)

from mmseg_osuda import InputError

pytestmark = pytest.mark.usefixtures('image_directory')


def pair_files(images, labels, **options):
    """Return the label of each image, as a complete set. Both arguments are paths separated by spaces."""
    for name in images.split():
        write_pixels(f'i/{name}', NOISE, format='PNG')
    for name in labels.split():
        write_pixels(f'l/{name}', make_square(255, fill=0), format='PNG')
    files = read_labels('l', make_model(POLYP), 'i', is_partial=False, **options).files
    return ' '.join(str(files[Path('i', name)].relative_to('l')) for name in images.split())


@pytest.mark.parametrize(
    'images, labels',
    [
        ('a.JPG B.jpg', 'a.png b.PNG'),
        ('x/a.jpg y/a.jpg', 'x/a.png y/a.png'),
        ('x/a.jpg y/b.jpg', 'a.png b.png'),
        ('1.jpg 11.jpg 2.jpg', '1_mask.png 11_mask.png 2_mask.png'),
        ('a.jpg ab.jpg', 'mask_a.png mask_ab.png'),
        ('a.jpg', 'a_mask.png'),
        ('a.jpg b.jpg', 'a.jpg b.JPEG'),
        ('a.jpg b.jpg', 'a.png b.jpg'),
        ('21_training.tif 22_training.tif', '21_manual1.gif 22_manual1.gif'),
        ('Image_01L.jpg Image_01R.jpg', 'Image_01L_1stHO.png Image_01R_1stHO.png'),
        ('img-000001.jpg img-000002.jpg', 'img13labels-000001.png img13labels-000002.png'),
        (
            'u/ulm_1_19_leftImg8bit.png u/ulm_2_19_leftImg8bit.png',
            'u/ulm_1_19_gtFine_ids.png u/ulm_2_19_gtFine_ids.png',
        ),
        ('caf\u00e9.jpg', 'cafe\u0301.png'),
    ],
)
def test_complete_masks_match_under_one_affix(images, labels):
    assert pair_files(images, ' '.join(reversed(labels.split()))) == labels


@pytest.mark.parametrize(
    'images, labels, message',
    [
        ('a.jpg b.jpg', 'a.png', 'No label in l for i/b.jpg'),
        ('a.jpg b.jpg c.jpg', 'b_m.png c_m.png', r'No label in l for i/a.jpg\.'),
        ('Image_12R.jpg', 'Image_12L.png', 'No label'),
        ('a.jpg b.jpg', 'a.png b.png z.png', 'No image in i for the label l/z.png'),
        ('1.jpg 2.jpg', '11.png 12.png', 'No label'),
        ('left_1.jpg', 'left_2.png', 'No label'),
        ('a.jpg b.jpg', 'a_1st.png a_2nd.png b_1st.png b_2nd.png', 'could pair with.*--label-suffix'),
        ('a.jpg a.png', 'a.png', 'could be the label of any'),
    ],
)
def test_unmatched_or_ambiguous_masks_are_rejected(images, labels, message):
    with pytest.raises(InputError, match=message):
        pair_files(images, labels)


@pytest.mark.parametrize('previews', ['a.jpg b.jpg', 'a_viz.jpg b_viz.jpg', 'viz/a.jpg', 'legend.jpg'])
def test_jpeg_previews_are_not_masks(previews):
    assert pair_files('a.jpg b.jpg', f'{previews} a.png b.png') == 'a.png b.png'


@pytest.mark.parametrize('suffix', ['_gtFine_labelIds', '_labelIds.png'])
def test_label_suffix_selects_masks(suffix, capsys):
    labels = 'u_1_gtFine_labelIds.png u_2_gtFine_labelIds.png'
    assert (
        pair_files(
            'u_1_leftImg8bit.png u_2_leftImg8bit.png',
            f'{labels} u_1_gtFine_color.png u_2_gtFine_color.png',
            label_suffix=suffix,
        )
        == labels
    )
    assert 'l/u_2_gtFine_color.png' in capsys.readouterr().err


def test_image_is_not_its_own_missing_label():
    write_pixels('images/a.gif', make_square(255, fill=0))
    with pytest.raises(InputError, match='No label in images for images/b.jpg'):
        read_labels('images', make_model(POLYP), is_partial=False)


def test_directories_distinguish_equal_names(capsys):
    write_images('day/1.jpg', 'night/1.jpg', 'night/2.jpg')
    listed_names = ['task/day/1.jpg', 'task/night/1.jpg', 'task/day/2.jpg']
    path = write_coco((1, 1, FLAT_SQUARE), (2, 2, FLAT_SQUARE), (3, 1, FLAT_SQUARE), images=listed_names)
    assert_labels(path, {'day/1.jpg': make_square(2), 'night/1.jpg': make_square(1)})
    assert_labels(path, {'night/1.jpg': make_square(1)}, images='images/night')
    assert 'Skipped 2 label(s) for no image in images/night: task/day/1.jpg' in capsys.readouterr().err
    with pytest.raises(InputError, match='could be the label of any of .*day/1.jpg, .*night/1.jpg'):
        read_labels(write_coco((1, 1, FLAT_SQUARE), images=['1.jpg']))


@pytest.mark.parametrize(
    'images, mask, image',
    [
        ('cam.jpg cam_left.jpg', 'cam_left_mask.png', 'cam_left.jpg'),
        ('1.jpg 11.jpg', 'mask_11.png', '11.jpg'),
        ('21_training.tif 22_training.tif', '22_manual1.png', '22_training.tif'),
        ('u/ulm_1_leftImg8bit.png u/ulm_2_leftImg8bit.png', 'ulm_2_gtFine_labelIds.png', 'u/ulm_2_leftImg8bit.png'),
        ('caf\u00e9.jpg x.jpg', 'CAFE\u0301.png', 'caf\u00e9.jpg'),
        ('a.jpg b.jpg', 'zebra.png', None),
        ('frame_1.jpg frame_2.jpg', 'frame_1_7.png', None),
        ('1.jpg 2.jpg', '12.png', None),
    ],
)
def test_partial_mask_matches_under_affixes(images, mask, image):
    shutil.rmtree('images')
    write_images(*images.split())
    write_pixels(f'masks/{mask}', make_square(2))
    if image:
        assert_labels('masks', {image: make_square(2)})
    else:
        with pytest.raises(InputError, match='No label in masks is for an image in images'):
            read_labels('masks')


@pytest.mark.parametrize(
    'mask, path',
    [('images/masks/b.png', 'images/masks'), ('images/b_mask.png', 'images'), ('images/b.png',) * 2, ('gt/b.png', '.')],
)
def test_masks_may_lie_among_images(mask, path):
    write_pixels(mask, make_square(2))
    assert assert_labels(path, {'b.jpg': make_square(2)}).export.list_label_files() == [Path(mask)]


def test_single_mask_matches_single_image():
    write_pixels('anything.png', make_square(2))
    assert_labels('anything.png', {'b.jpg': make_square(2)}, images='images/b.jpg')


def test_complete_masks_may_share_image_directory():
    ids = NOISE[..., 0] % 3
    write_images('a_2.png')
    expected = {'a.jpg': ids, 'a_2.png': ids, 'b.jpg': 0 * ids, 'c.jpg': ids}
    for name, label in expected.items():
        write_pixels(f'images/{Path(name).stem}_mask.png', label)
    assert_labels('images', expected, is_partial=False)
