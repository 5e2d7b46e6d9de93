"""Detection of the encoding of a set of masks."""

from dataclasses import asdict

import cv2
import numpy as np
import pytest
from mmengine.config import Config
from PIL import Image

from mmseg_osuda import InputError
from mmseg_osuda.annotations.class_map import ClassMap, find_class_list, read_class_list
from mmseg_osuda.annotations.masks import LabelEncoding
from mmseg_osuda.annotations.masks.detection import describe_encoding, detect_encoding
from mmseg_osuda.annotations.masks.interpretations import MaskSet
from mmseg_osuda.annotations.masks.label_statistics import compute_mask_statistics

PALETTE = [[70, 130, 180], [150, 110, 70], [70, 70, 70]]
IDS = np.array([[0, 1], [2, 255]], np.uint8)


def make_palette_mask(ids, palette):
    image = Image.fromarray(ids)
    image.putpalette([component for colour in palette for component in colour] + [0] * (768 - 3 * len(palette)))
    return image


def make_rgb_mask(ids, palette):
    return Image.fromarray(np.array(palette + [[0, 0, 0]] * (256 - len(palette)), np.uint8)[ids])


def decode_mask(path, image, palette=PALETTE, classes=None, **options):
    image.save(path)
    return detect_for_files([path], palette, classes, **options).read(path)


def read_mask_set(paths):
    return MaskSet([strip for path in paths for strip in compute_mask_statistics(path)])


def detect_for_files(paths, palette=PALETTE, classes=None, **options):
    classes = classes or [f'class {index}' for index in range(len(palette))]
    list_path = find_class_list(paths[0].parent, paths[0].parent)
    class_list = list_path and read_class_list(list_path, classes)
    return detect_encoding(read_mask_set(paths), LabelEncoding(palette, **options), ClassMap(classes), class_list)


@pytest.mark.parametrize(
    'name, image',
    [
        ('index.png', Image.fromarray(IDS)),
        ('index.gif', Image.fromarray(IDS)),
        ('16-bit.png', Image.fromarray(IDS.astype(np.uint16))),
        ('32-bit.tif', Image.fromarray(IDS.astype(np.int32))),
        ('grey as rgb.png', Image.fromarray(IDS).convert('RGB')),
        ('model palette.png', make_palette_mask(IDS, PALETTE)),
        ('model palette.gif', make_palette_mask(IDS, PALETTE)),
        ('other palette.png', make_palette_mask(IDS, [[0, 0, 0], [128, 0, 0], [0, 128, 0]])),
        ('grey palette.png', make_palette_mask(IDS, [[0, 0, 0], [99, 99, 99], [255, 255, 255]])),
        ('black palette.png', make_palette_mask(IDS, [])),
        ('rgb.png', make_rgb_mask(IDS, PALETTE)),
        ('rgba.png', make_rgb_mask(IDS, PALETTE).convert('RGBA')),
        ('quantised.gif', make_rgb_mask(IDS, PALETTE)),
    ],
)
def test_encoding_is_detected(name, image, tmp_path):
    assert decode_mask(tmp_path / name, image).tolist() == IDS.tolist()


@pytest.mark.parametrize(
    'palette', [PALETTE[:2], [[255, 255, 255], [255, 0, 0]], [[0, 0, 0], [255, 255, 255]], [[0, 0, 0], [255, 0, 0]]]
)
@pytest.mark.parametrize(
    'name, mode', [('a.png', '1'), ('a.png', 'L'), ('a.gif', 'L'), ('a.png', 'RGB'), ('a.gif', '1')]
)
def test_black_and_white_are_two_classes(palette, name, mode, tmp_path):
    image = Image.fromarray(np.array([[0, 255]], np.uint8)).convert(mode)
    assert decode_mask(tmp_path / name, image, palette).tolist() == [[0, 1]]


def test_255_is_ignored_beside_two_ids(tmp_path):
    ids, palette = np.array([[0, 1, 255]], np.uint8), [[0, 0, 0], [255, 0, 0]]
    for image in (Image.fromarray(ids), make_palette_mask(ids, palette)):
        assert decode_mask(tmp_path / 'a.png', image, palette).tolist() == [[0, 1, 255]]


def test_binary_encodings_are_detected_unless_mixed(tmp_path):
    ids, palette = np.array([[0, 1]], np.uint8), [[128, 0, 0], [0, 128, 0]]
    images = [make_palette_mask(ids, [[0, 0, 0], colour]) for colour in palette] + [
        Image.fromarray(ids * np.uint16(65535))
    ]
    for image in images:
        assert decode_mask(tmp_path / 'a.png', image, palette).tolist() == [[0, 1]]
    Image.fromarray(ids > 0).save(tmp_path / 'a.png')
    Image.fromarray(ids * 255).save(tmp_path / 'b.png')
    with pytest.raises(InputError, match='a.png marks the second class as 1, but .*b.png has 255'):
        detect_for_files(sorted(tmp_path.iterdir()), palette)


def test_reduce_zero_label_shifts_ids(tmp_path):
    image = Image.fromarray(np.array([[0, 1, 3, 255]], np.uint8))
    assert decode_mask(tmp_path / 'a.png', image, reduce_zero_label=True).tolist() == [[255, 0, 2, 255]]


@pytest.mark.parametrize(
    'image, palette, message',
    [
        (Image.fromarray(IDS + 1), PALETTE, 'a.png holds the id 3, but the classes are 0-2'),
        (Image.fromarray(IDS.astype(np.uint16) * 2), PALETTE * 2, 'a.png holds the id 510'),
        (make_rgb_mask(IDS, [*PALETTE[:2], [1, 2, 3]]), PALETTE, r'a.png holds the colour \(1, 2, 3\)'),
        (make_rgb_mask(IDS, PALETTE), [*PALETTE, PALETTE[0]], r'holds the colour \(70, 130, 180\)'),
    ],
)
def test_invalid_value_is_named(image, palette, message, tmp_path):
    with pytest.raises(InputError, match=message):
        decode_mask(tmp_path / 'a.png', image, palette)


NAMES = ['sky', 'dirt road', 'car']
BINARY_PALETTE = PALETTE[:2]
VOC = [[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]]
RED = [255, 0, 0]
ROW = np.array([[0, 1, 2]], np.uint8)
FROM_ONE = np.array([[0, 1, 2, 3]], np.uint8)
DISC = cv2.circle(np.zeros((48, 64), np.uint8), (30, 20), 13, 1, -1)


def save_masks(directory, images):
    paths = [directory / f'{index}.png' for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    return paths


def reorder_palette(ids, colours, order):
    """The same image, with its colours at other palette indices."""
    return make_palette_mask(np.argsort(order).astype(np.uint8)[ids], [colours[index] for index in order])


def stack_channels(*channels):
    return Image.fromarray(np.dstack(np.broadcast_arrays(*channels)).astype(np.uint8))


def set_transparency(image, transparency):
    image.info['transparency'] = transparency
    return image


@pytest.mark.parametrize('colours', [PALETTE, [[0, 0, 0], [1, 1, 1], [2, 2, 2]], [[0, 0, 0], [1, 0, 0], [2, 0, 0]]])
def test_differing_palettes_are_read_by_colour(colours, tmp_path):
    paths = save_masks(tmp_path, [reorder_palette(ROW, colours, order) for order in ([0, 1, 2], [2, 0, 1])])
    assert [detect_for_files(paths).read(path).tolist() for path in paths] == [ROW.tolist()] * 2


@pytest.mark.parametrize('colours', [[*BINARY_PALETTE, RED], VOC[:3]])
def test_differing_palettes_with_invalid_colour_are_rejected(colours, tmp_path):
    paths = save_masks(tmp_path, [reorder_palette(ROW, colours, order) for order in ([0, 1, 2], [2, 0, 1])])
    with pytest.raises(InputError, match=r'palettes differ.*0.png, .*1.png hold the colour'):
        detect_for_files(paths)


def test_reordered_model_palette_is_not_read_by_index(tmp_path):
    with pytest.raises(InputError, match=r'holds the colour \(255, 0, 0\)'):
        decode_mask(tmp_path / 'a.png', reorder_palette(ROW, [*BINARY_PALETTE, RED], [2, 0, 1]))


def test_error_names_every_invalid_file(tmp_path):
    paths = save_masks(tmp_path, [Image.fromarray(ROW + 3 * index) for index in range(8)])
    with pytest.raises(InputError) as error:
        detect_for_files(paths)
    assert [str(path) in str(error.value) for path in paths] == [False] + [True] * 7
    assert '\n' not in str(error.value)


IS_TRANSPARENT = IDS == 255
OPACITY, HIDDEN_IDS = np.where(IS_TRANSPARENT, 0, 255), np.where(IS_TRANSPARENT, 0, IDS).astype(np.uint8)
IDS_WITH_3 = np.minimum(IDS, 3)


def make_palette_alpha_mask():
    image = make_palette_mask(HIDDEN_IDS, VOC).convert('PA')
    image.putalpha(Image.fromarray(OPACITY.astype(np.uint8)))
    return image


@pytest.mark.parametrize(
    'name, image',
    [
        ('rgba.png', stack_channels(HIDDEN_IDS, HIDDEN_IDS, HIDDEN_IDS, OPACITY)),
        ('tinted.png', stack_channels(*np.moveaxis(np.array(PALETTE)[HIDDEN_IDS], 2, 0), OPACITY // 3)),
        ('red.png', stack_channels(HIDDEN_IDS, 0, 0, OPACITY)),
        ('la.png', stack_channels(HIDDEN_IDS, OPACITY)),
        ('pa.tif', make_palette_alpha_mask()),
        ('palette.png', set_transparency(make_palette_mask(IDS_WITH_3, VOC), 3)),
        ('palette.gif', set_transparency(make_palette_mask(IDS_WITH_3, [*PALETTE, RED]), 3)),
        ('first index.png', set_transparency(reorder_palette(IDS_WITH_3, [*PALETTE, PALETTE[0]], [3, 0, 1, 2]), 0)),
        ('grey.png', set_transparency(Image.fromarray(IDS_WITH_3), 3)),
        ('16-bit.png', set_transparency(Image.fromarray(IDS_WITH_3.astype(np.uint16)), 3)),
        ('rgb.png', set_transparency(make_rgb_mask(IDS_WITH_3, [*PALETTE, RED]), tuple(RED))),
    ],
)
def test_transparent_pixels_are_unlabelled(name, image, tmp_path):
    assert decode_mask(tmp_path / name, image).tolist() == IDS.tolist()


def test_fully_transparent_file_is_unlabelled_unless_all_are(tmp_path):
    paths = save_masks(tmp_path, [stack_channels(ROW, 255), stack_channels(ROW, 0)])
    assert detect_for_files(paths).read(paths[1]).tolist() == [[255] * 3]
    assert (
        detect_for_files(paths[1:]).read(paths[1]).tolist() == ROW.tolist()
    )  # In every file, so never meant as alpha.


@pytest.mark.parametrize('colour', [(255, 255, 255), (1, 1, 1), RED, BINARY_PALETTE[1]])
@pytest.mark.parametrize('blur', [1, 5])
def test_one_colour_on_transparency_is_second_class(colour, blur, tmp_path):
    opacity = cv2.GaussianBlur(DISC * 255, (blur, blur), 0)
    assert np.array_equal(
        decode_mask(tmp_path / 'a.png', stack_channels(*colour, opacity), BINARY_PALETTE), opacity > 127
    )


def test_transparency_beside_two_classes_is_unlabelled(tmp_path):
    image = stack_channels(np.array([[0, 255, 0]]), np.array([[255, 255, 0]]))
    assert decode_mask(tmp_path / 'a.png', image, BINARY_PALETTE, ['background', 'car']).tolist() == [[0, 1, 255]]


def test_transparency_is_unpainted_background(tmp_path):
    image = stack_channels(ROW, ROW, ROW, 255 * (ROW > 0))
    assert decode_mask(tmp_path / 'a.png', image, classes=['Background', 'a', 'b']).tolist() == [[0, 1, 2]]
    assert decode_mask(tmp_path / 'a.png', image, classes=NAMES).tolist() == [[255, 1, 2]]


def test_transparent_index_zero_keeps_its_class(tmp_path):
    path, larger_palette = tmp_path / 'a.png', [*PALETTE, RED]
    assert decode_mask(path, set_transparency(make_palette_mask(ROW, VOC), 0)).tolist() == [[0, 1, 2]]
    assert decode_mask(path, set_transparency(make_palette_mask(ROW, larger_palette), 0), larger_palette).tolist() == [
        [0, 1, 2]
    ]
    assert decode_mask(path, set_transparency(make_palette_mask(ROW, VOC), 0), reduce_zero_label=True).tolist() == [
        [255, 0, 1]
    ]
    with pytest.raises(InputError, match='a.png makes id 0 transparent'):
        decode_mask(path, set_transparency(make_palette_mask(ROW, VOC), 0), larger_palette)


@pytest.mark.parametrize(
    'name, text',
    [
        ('class_names.txt', '_background_\ncar\nsky\ndirt_road'),
        ('label_names.txt', '\ufeff__ignore__\r\n_background_\r\n\r\nCar\r\nSKY\r\nDirt-Road\r\n\r\n'),
        ('_classes.csv', 'Pixel Value, Class\n0, background\n2, sky\n1, car\n3, dirt road\n4, unused\n'),
        ('classes.txt', 'unlabeled\ncar\nsky\ndirt road\n'),
        ('classes.txt', '1 car\n2 sky\n3 dirt road\n0 void\n'),
        ('labelmap.txt', '# label:rgb::\nbackground:0,0,0::\ncar:128,0,0::\nsky:0,128,0::\ndirt road:128,128,0::'),
    ],
)
@pytest.mark.parametrize(
    'image', [make_palette_mask(FROM_ONE, VOC), Image.fromarray(FROM_ONE)], ids=['palette', 'grey']
)
@pytest.mark.parametrize('reduce_zero_label', [False, True])
def test_class_list_syntaxes_are_parsed(name, text, image, reduce_zero_label, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    label = decode_mask(tmp_path / 'a.png', image, VOC[1:], NAMES, reduce_zero_label=reduce_zero_label)
    assert label.tolist() == [[255, 2, 0, 1]]


def decode_with_class_list(directory, text, ids, classes, **options):
    (directory / 'classes.txt').write_text(text.replace(' ', '\n'))
    image = Image.fromarray(np.array([ids], np.uint8))
    return decode_mask(directory / 'a.png', image, PALETTE[: len(classes)], classes, **options)[0].tolist()


UNNAMED = ['class 0', 'class 1', 'class 2']


@pytest.mark.parametrize(
    'text, ids, classes, options, expected',
    [
        ('c a b', [0, 1, 2, 255], 'abc', {}, [2, 0, 1, 255]),
        ('c a b', [0, 1, 3], 'abc', dict(reduce_zero_label=True), [255, 2, 1]),
        ('a b c', [0, 1, 3], 'abc', dict(reduce_zero_label=True), [255, 0, 2]),
        ('bg b c', [0, 1, 3], ['bg', 'b', 'c'], dict(reduce_zero_label=True), [255, 0, 2]),
        ('_background_ c b', [0, 1, 2], ['bg', 'b', 'c'], {}, [0, 2, 1]),
        ('_background_ b c', [0, 1, 2], 'abc', {}, [255, 1, 2]),
        ('c b', [0, 1, 2], ['bg', 'b', 'c'], {}, [0, 2, 1]),
        ('x y z', [0, 1, 2], UNNAMED, {}, [0, 1, 2]),
        ('_background_ y z', [0, 1, 2], UNNAMED, {}, [0, 1, 2]),
        ('_background_ x y z', [0, 1, 3], UNNAMED, {}, [255, 0, 2]),
        ('_background_ crack stain', [0, 1], ['class 0', 'crack'], {}, [0, 1]),
        ('_background_ crack', [0, 1], ['intact', 'crack'], {}, [0, 1]),
        ('background polyp', [0, 255], ['background', 'lesion'], {}, [0, 1]),
        ('background crack', [0, 255], ['crack', 'background'], {}, [1, 0]),
        ('crack', [0, 255], UNNAMED[:2], {}, [0, 1]),
        ('a b a', [0, 1, 2], ['a (0)', 'b', 'a (2)'], {}, [0, 1, 2]),
        ('x a b', [0, 1, 2], 'ab', dict(id_map=[(0, 255), (1, 0), (2, 1)]), [255, 0, 1]),
        ('_background_ c a b', [1, 2, 3], 'abc', dict(id_map=[(0, 255)]), [2, 255, 1]),
    ],
)
def test_class_list_is_matched_to_model(text, ids, classes, options, expected, tmp_path):
    assert decode_with_class_list(tmp_path, text, ids, list(classes), **options) == expected


@pytest.mark.parametrize(
    'text, ids, classes, options, message',
    [
        ('a b lamp', [0, 1, 2], 'abc', {}, 'a.png holds the id 2, which .*classes.txt names "lamp"'),
        ('_background_ x', [0, 1], UNNAMED, {}, 'names "x", but the model.s classes are class 0'),
        ('b a', [0, 1, 2], 'abc', {}, 'id 2, but classes.txt gives it no class'),
        ('a b c', [0, 1, 2], 'abc', dict(reduce_zero_label=True), 'whether a is id 0 or id 1'),
        ('a b c', [1, 2, 3], 'abc', {}, 'id [23], but the classes are.*--class-map'),
        ('', [0, 1, 2, 3], 'abc', {}, 'id [23], but the classes are.*--class-map'),
        ('', [0, 1, 2], 'ab', {}, 'id [23], but the classes are.*--class-map'),
    ],
)
def test_insufficient_class_list_is_rejected(text, ids, classes, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        decode_with_class_list(tmp_path, text, ids, list(classes), **options)


def test_listed_colours_replace_model_palette(tmp_path):
    rows = dict(car=PALETTE[0], sky=PALETTE[1], lamp=PALETTE[2])
    (tmp_path / 'labelmap.txt').write_text(''.join(f'{name}:{r},{g},{b}::\n' for name, (r, g, b) in rows.items()))
    assert decode_mask(tmp_path / 'a.png', make_rgb_mask(ROW[:, :2], PALETTE), classes=NAMES).tolist() == [[2, 0]]
    with pytest.raises(InputError, match='names "lamp"'):
        decode_mask(tmp_path / 'a.png', make_rgb_mask(ROW, PALETTE), classes=NAMES)


def make_noisy_disc():
    noise = np.random.default_rng(0).integers(0, 8, DISC.shape) * (np.roll(DISC, 1, 1) != DISC)
    return np.where(DISC, 255 - noise, noise).astype(np.uint8)


@pytest.mark.parametrize('grey', [make_noisy_disc(), DISC * 254, cv2.GaussianBlur(DISC * 255, (5, 5), 0)])
@pytest.mark.parametrize(
    'name, mode', [('a.png', 'L'), ('a.png', 'RGB'), ('a.gif', 'L'), ('a.jpg', 'L'), ('a.jpg', 'RGB')]
)
def test_nearly_binary_mask_is_thresholded(grey, name, mode, tmp_path):
    assert (decode_mask(tmp_path / name, Image.fromarray(grey).convert(mode), BINARY_PALETTE) != DISC).mean() < 0.005


def add_patch(grey, level, side):
    grey = grey.copy()
    grey[-side:, -side:] = level
    return Image.fromarray(grey)


@pytest.mark.parametrize(
    'name, image, palette, message',
    [
        ('a.png', add_patch(DISC * 255, 128, 10), BINARY_PALETTE, 'a.png holds more than black and white'),
        (
            'a.png',
            add_patch(cv2.blur(DISC * 255, (3, 3)), 128, 10),
            BINARY_PALETTE,
            'a.png holds more than black and white',
        ),
        (
            'a.png',
            add_patch(np.where(DISC, 2, np.eye(48, 64)).astype(np.uint8), 255, 10),
            BINARY_PALETTE,
            'holds the id 2',
        ),
        ('a.png', add_patch(DISC * 255, 1, 2), BINARY_PALETTE, 'a.png has only specks of 1'),
        ('a.jpg', add_patch(DISC * 255, 128, 16), BINARY_PALETTE, 'a.jpg is a JPEG'),
        ('a.jpg', Image.fromarray(DISC), BINARY_PALETTE, 'a.jpg is a JPEG'),
        ('a.jpg', Image.fromarray(DISC * 255), PALETTE, 'a.jpg is a JPEG'),
    ],
)
def test_mask_with_third_tone_is_rejected(name, image, palette, message, tmp_path):
    with pytest.raises(InputError, match=message):
        decode_mask(tmp_path / name, image, palette)


def test_thin_class_beside_ignored_pixels_is_not_noise(tmp_path):
    ids = np.zeros((64, 64), np.uint8)
    ids[10, :30], ids[40:] = 1, 255
    assert np.array_equal(decode_mask(tmp_path / 'a.png', Image.fromarray(ids), BINARY_PALETTE), ids)


@pytest.mark.parametrize(
    'channels', [(IDS, 0, 0), (IDS, 0, 0, 255), (0, IDS, 0), (255, 255, IDS), (0, 0, 0, IDS), (IDS, IDS, IDS, IDS)]
)
def test_ids_are_read_from_only_varying_channel(channels, tmp_path):
    assert decode_mask(tmp_path / 'a.png', stack_channels(*channels)).tolist() == IDS.tolist()


def test_red_is_class_id_beside_instance_ids(tmp_path):
    instances = np.random.default_rng(0).integers(0, 256, (2, *DISC.shape))
    assert np.array_equal(decode_mask(tmp_path / 'a.png', stack_channels(DISC * 2, *instances)), DISC * 2)
    with pytest.raises(InputError, match='in the red or the green channel'):
        decode_mask(tmp_path / 'a.png', stack_channels(DISC * 2, instances[0] % 3, 0))


def test_display_colour_is_not_an_id(tmp_path):
    large_palette = [[1, 1, level] for level in range(150)]
    with pytest.raises(InputError, match=r'holds the colour \(128, 0, 0\)'):
        decode_mask(tmp_path / 'a.png', stack_channels(DISC * 128, 0, 0), large_palette)


@pytest.mark.parametrize('name', ['a.png', 'a.tif'])
@pytest.mark.parametrize(
    'rgb',
    [
        np.dstack([IDS] * 3),
        np.dstack([IDS, [[0, 700], [1, 2]], 0 * IDS]),
        np.array(make_rgb_mask(IDS, PALETTE), int) * 257,
    ],
    ids=['grey', 'synthia', 'colours'],
)
def test_16_bit_colours_are_decoded(name, rgb, tmp_path):
    cv2.imwrite(str(tmp_path / name), rgb[..., ::-1].astype(np.uint16))
    assert detect_for_files([tmp_path / name]).read(tmp_path / name).tolist() == IDS.tolist()


def test_ignore_index_applies_to_every_encoding(tmp_path):
    path, ignore_0 = tmp_path / 'a.png', [(0, 255)]
    for image in (Image.fromarray(ROW), make_rgb_mask(ROW, PALETTE), make_palette_mask(ROW, PALETTE)):
        assert decode_mask(path, image, id_map=ignore_0).tolist() == [[255, 1, 2]]
    for image in (Image.fromarray(DISC * 255), Image.fromarray(make_noisy_disc()), stack_channels(*RED, DISC * 255)):
        assert np.array_equal(decode_mask(path, image, BINARY_PALETTE, id_map=ignore_0), np.where(DISC, 1, 255))
    subset = [(0, 255), (1, 0), (2, 1), (3, 2)]
    assert decode_mask(path, make_rgb_mask(ROW, PALETTE), id_map=subset).tolist() == [[0, 1, 2]]


def test_encoding_survives_saved_config(tmp_path):
    (tmp_path / 'labelmap.txt').write_text('car:9,8,7::\nsky:255,0,0::\n')
    image = set_transparency(make_palette_mask(ROW, [RED, [9, 8, 7], [1, 2, 3]]), 2)
    paths = save_masks(tmp_path, [image])
    encoding = detect_for_files(paths, classes=NAMES, id_map=[(255, 255)])
    assert describe_encoding(encoding, read_mask_set(paths), ClassMap(NAMES)) == (
        'read as colours, named by labelmap.txt, with transparent pixels as unlabelled'
    )
    Config(dict(encoding=asdict(encoding))).dump(tmp_path / 'saved.py')
    assert LabelEncoding(**Config.fromfile(tmp_path / 'saved.py').encoding).read(paths[0]).tolist() == [[0, 2, 255]]


def test_statistics_have_displayed_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(DISC).save(tmp_path / 'a.png', exif=exif)
    assert compute_mask_statistics(tmp_path / 'a.png')[0].size == (64, 48)
