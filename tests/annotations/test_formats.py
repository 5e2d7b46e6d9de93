"""The syntax, layout and file naming of each format."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from annotation_files import (
    EYE,
    FLAT_SQUARE,
    HEIGHT,
    NOISE,
    PALETTE,
    POLYP,
    SQUARE,
    SQUARE_SLICE,
    STREET,
    UNLABELLED,
    WIDTH,
    assert_labels,
    make_coco,
    make_feature,
    make_label,
    make_model,
    make_region,
    make_shape,
    make_square,
    make_task,
    read_labels,
    write_coco,
    write_cvat,
    write_cvat_masks,
    write_geojson,
    write_images,
    write_json,
    write_labelme,
    write_pixels,
    write_text,
)
from PIL import Image

from mmseg_osuda import InputError
from mmseg_osuda.inference.strips import Strip
from mmseg_osuda.inputs.image_set import ImageSet
from mmseg_osuda.reports.mask_writer import MaskWriter, compute_output_names

pytestmark = pytest.mark.usefixtures('image_directory')


def test_labelme_reads_files_in_image_directory(capsys):
    write_labelme('images/b.json', make_shape('Dirt_Road', [[40, 30], [0, 10]], 'rectangle'), make_shape('car'))
    write_labelme('images/c.json')
    Path('images/camera.json').write_text('{"exposure": 1}')
    labels = assert_labels('images', {'b.jpg': make_label((np.s_[10:], 1), (SQUARE_SLICE, 2))})
    assert labels.export.list_label_files() == [Path('images/b.json'), Path('images/c.json')]
    assert '850 pixel(s) in 1 image(s), of dirt road, car. Read from LabelMe JSON' in capsys.readouterr().err


def test_labelme_reads_every_shape_type():
    patch, png = np.array([[1, 0, 1], [0, 1, 1]], np.uint8), io.BytesIO()
    Image.fromarray(patch).save(png, 'PNG')
    write_labelme(
        'a.json',
        make_shape('sky', [[10, 10], [13, 14]], 'circle'),
        make_shape('car', [[0.5, 20.5], [9.5, 20.5], [9.5, 24.5]], 'linestrip'),
        make_shape('car', [[30, -5], [30, 3]], 'line'),
        make_shape('sky', [[40, 30]], 'point'),
        make_shape('dirt road', [[38, 10], [40, 11]], 'mask', mask=base64.b64encode(png.getvalue()).decode()),
        make_shape('__ignore__', [[9, 9], [11, 11]], 'rectangle'),
    )
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    expected = make_label((np.hypot(x - 10, y - 10) < 5, 0), (np.s_[9:11, 9:11], UNLABELLED), ((29, 39), 0))
    expected[20, :10] = expected[20:25, 9] = expected[:4, 30] = 2
    expected[10, 38] = expected[11, 39] = 1
    assert_labels('a.json', {'a.jpg': expected})


@pytest.mark.parametrize('image_path', ['..\\images\\a.jpg', 'C:\\old\\A.png', 'its old name.jpg', None])
def test_labelme_matches_image_path_or_file_name(image_path):
    write_labelme('labels/a.json', make_shape('car'), imagePath=image_path)
    assert_labels('labels', {'a.jpg': make_square(2)})


@pytest.mark.parametrize(
    'segmentation',
    [
        FLAT_SQUARE,
        [[10, 5, 15, 5, 15, 15, 10, 15], [13, 5, 20, 5, 20, 15, 13, 15]],
        dict(size=[30, 40], counts=[305, *[10, 20] * 9, 10, 615]),
    ],
)
def test_coco_puts_small_objects_on_top(segmentation):
    path = write_coco((1, 1, segmentation), (1, 2, [[0, 0, 40, 0, 40, 20, 0, 20]]))
    assert_labels(path, {'a.jpg': make_label((np.s_[:20], 1), (SQUARE_SLICE, 2))})


def test_coco_reads_compressed_runs():
    counts = 'a9:d00000000000000KIC7=IC7=I<0000000R>'  # From pycocotools.
    expected = make_label((SQUARE_SLICE, 2), (np.s_[:3, 18:25], 2))
    assert_labels(write_coco((2, 1, dict(size=[30, 40], counts=counts))), {'b.jpg': expected})


def test_cvat_reads_every_shape_type():
    write_cvat(
        '<polygon label="car" points="10,5;20,5;20,15;10,15" z_order="10"/>'
        '<box label="sky" xtl="0" ytl="0" xbr="40" ybr="10" z_order="2"><attribute name="x">1</attribute></box>'
        '<box label="sky" xtl="28" ytl="19" xbr="36" ybr="21" rotation="90"/>'
        '<mask label="dirt road" rle="0, 2, 3, 1" left="1" top="20" width="3" height="2"/>'
        '<points label="car" points="0.2,29.7;5,29"/><polyline label="car" points="10,28;14,28"/><tag label="good"/>'
    )
    expected = make_label(
        (np.s_[:10], 0), (SQUARE_SLICE, 2), (np.s_[16:24, 31:33], 0), (np.s_[20, 1:3], 1), ((21, 3), 1)
    )
    expected[29, [0, 5]] = expected[28, 10:15] = 2
    assert_labels('export', {'a.jpg': expected})


def test_cvat_rotates_shapes_clockwise():
    labels = read_labels(write_cvat('<ellipse label="car" cx="20" cy="15" rx="12" ry="2" rotation="45"/>'))
    label = labels.read(Path('images/a.jpg'))
    assert (label[21, 26], label[8, 26]) == (2, UNLABELLED)
    assert np.count_nonzero(label == 2) == pytest.approx(np.pi * 12 * 2, rel=0.15)


@pytest.mark.parametrize(
    'names, listed_names, expected',
    [
        (STREET, ['car', 'sky'], make_square(2)),
        (POLYP, ['polyp'], make_square(1, fill=0)),
        (EYE, ['cup', 'disc'], make_square(2)),
        (['unlabeled', 'sky', 'car'], ['car', 'sky'], make_square(2)),
    ],
)
@pytest.mark.parametrize('path', ['export', 'export/SegmentationClass', 'export/SegmentationClass/a.png', 'task.zip'])
def test_voc_reads_cvat_mask_export(path, names, listed_names, expected):
    write_cvat_masks(listed_names, make_square(1, fill=0))
    shutil.make_archive('task', 'zip', 'export')
    assert_labels(path, {'a.jpg': expected}, make_model(names))


def test_voc_with_classes_txt_keeps_background():
    write_cvat_masks(['cup', 'disc'], make_square(1, fill=0))
    Path('export/labelmap.txt').rename('export/classes.txt')
    assert_labels('export', {'a.jpg': make_square(2, fill=0), 'b.jpg': make_label(fill=0)}, make_model(EYE))


def write_predictions(model, names):
    """What `label` writes, with one mask for all the images."""
    mask, files = (
        make_label((SQUARE_SLICE, 1), (np.s_[20:], len(model.classes.names) - 1), fill=0),
        [Path('images', n) for n in names],
    )
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    output_names = compute_output_names(Path('images'), files)
    writer = MaskWriter(Path('out'), model.classes, ImageSet(Path('images'), files, 0, {}, []), output_names)
    writer.write_class_list()
    for name in output_names.values():
        writer.write_mask(name, mask.shape, [Strip(0, mask, image, None)])
    return mask


@pytest.mark.parametrize('mode', ['P', 'RGB', 'RGBA', 'new palette'])
@pytest.mark.parametrize('reduce_zero_label', [False, True])
@pytest.mark.parametrize(
    'names, palette', [(STREET, PALETTE), (POLYP, PALETTE), (EYE, [[0, 128, 0], [128, 0, 0], [0, 0, 128]])]
)
def test_predictions_survive_resaving(names, palette, reduce_zero_label, mode):
    model = make_model(names, palette, reduce_zero_label)
    mask = write_predictions(model, ['b.jpg'])
    rgb_mask = Image.open('out/masks/b.png').convert('RGB')
    if mode != 'P':
        (rgb_mask.quantize(8) if mode == 'new palette' else rgb_mask.convert(mode)).save('out/masks/b.png')
    for path in ('out', 'out/masks', 'out/masks/b.png'):
        assert_labels(path, {'b.jpg': mask}, model)


def test_predictions_match_images_with_same_stem():
    write_images('a.png', 'sub/a.jpg', 'sub/b.jpg')
    names = ['a.jpg', 'a.png', 'b.jpg', 'sub/a.jpg', 'sub/b.jpg']
    mask = write_predictions(make_model(), names)
    for name in ('a.jpg', 'sub/b'):
        Path(f'out/masks/{name}.png').unlink()
    assert_labels('out', dict.fromkeys(['a.png', 'b.jpg', 'sub/a.jpg'], mask))


@pytest.mark.parametrize(
    'write_labels, message',
    [
        (lambda: 'absent', 'absent does not exist'),
        (lambda: 'images', 'holds only the images'),
        (
            lambda: write_text('x.json', '{"format": 1, "points": []}'),
            'x.json is a file of answers, which goes to --answers',
        ),
        (lambda: write_text('x.json', '{"shapes": ['), 'x.json is not valid JSON'),
        (lambda: write_text('x.json', '{"shapes": [{"label": "car"}]}'), "x.json is not valid LabelMe.*lacks 'points'"),
        (lambda: write_text('x.xml', '<annotations>'), 'x.xml is not valid XML'),
        (lambda: write_text('x.xml', '<annotations><track/></annotations>'), 'CVAT for images 1.1'),
        (lambda: write_text('x.zip', 'cut short'), 'x.zip cannot be unpacked'),
        (lambda: write_coco((1, 3, FLAT_SQUARE)), '"unused" in coco.json. Its classes are sky, dirt road, car'),
        (lambda: write_coco((1, 1, [])), 'boxes or keypoints only'),
        (lambda: write_coco(), 'gives no pixel'),
        (lambda: write_coco((1, 9, FLAT_SQUARE)), 'category_id 9'),
        (lambda: write_coco((1, 1, dict(size=[40, 30], counts=[0, 1200]))), 'another size'),
        (lambda: write_coco((1, 1, [[0, 0, 5, 5, float('nan'), 1]])), 'not a position'),
        (
            lambda: write_coco((1, 1, FLAT_SQUARE), images=['z.jpg']),
            'labels are z.jpg in coco.json, and the images a.jpg',
        ),
        (lambda: write_coco((1, 1, FLAT_SQUARE), images=['a.jpg', 'a.jpg']), 'a.jpg has several labels'),
        (lambda: write_cvat('<mask label="car" rle="1, 2" left="0" top="0" width="2" height="2"/>'), 'cover 3 pixels'),
    ],
)
def test_invalid_export_raises_input_error(write_labels, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_labels())


@pytest.mark.parametrize(
    'path, content, message',
    [
        ('labels/a.txt', '0 0.1 0.2 0.3 0.2 0.3 0.4', 'a.txt is YOLO'),
        ('labels/a.xml', '<annotation><object/></annotation>', 'a.xml is Pascal VOC XML'),
        ('labels/roads.shp', 'binary', 'roads.shp is a Shapefile'),
        ('labels/a.npy', 'binary', 'a.npy is a NumPy array'),
        ('labels/task-1-annotation-2-by-3-tag-car-0.png', 'binary', 'Label Studio brush layer'),
    ],
)
def test_unsupported_format_is_named(path, content, message, capsys):
    write_text(f'export/{path}', content)
    write_pixels('export/images/a.jpg', NOISE[::-1])
    with pytest.raises(InputError, match=message):
        read_labels('export')
    write_labelme('export/b.json', make_shape('car'))
    assert_labels('export', {'b.jpg': make_square(2)})
    assert f'export/{path} (' in capsys.readouterr().err


def test_labelme_rounds_mask_corner():
    Image.new('L', (10, 10), 1).save(png := io.BytesIO(), 'PNG')
    write_labelme(
        'a.json', make_shape('car', [[9.8, 4.8], [18.8, 13.8]], 'mask', mask=base64.b64encode(png.getvalue()).decode())
    )
    assert_labels('a.json', {'a.jpg': make_square(2)})


def test_labelme_export_directories_have_separate_class_lists():
    for name, class_name in dict(a='car', b='sky').items():
        write_pixels(f'labels/{name}_json/label.png', make_square(1, fill=0))
        write_pixels(f'labels/{name}_json/img.png', NOISE)
        write_text(f'labels/{name}_json/label_names.txt', f'_background_\n{class_name}')
    assert_labels('labels', {'a.jpg': make_square(2), 'b.jpg': make_square(0)})


@pytest.mark.parametrize(
    'image_name, file_name, fields',
    [
        ('d.png', f'd_png.rf.{"3fa9" * 8}.jpg', {}),
        ('d (1).png', f'd-1-_png.rf.{"3fa9" * 8}.jpg', {}),
        ('d.png', f'other.rf.{"3fa9" * 8}.jpg', dict(extra=dict(name='d.png'))),
        ('d.png', 'images\\5c0de1ab-d.png', {}),
        ('d 1.png', '/export/images/0badf00d__5c0de1ab-d_1.png', {}),
        ('20240101-d.png', '20240101-d.png', {}),
        ('000004.png', 'frame_000004.PNG', {}),
    ],
)
def test_coco_restores_names_that_tools_change(image_name, file_name, fields):
    write_images(image_name)
    content = make_coco((1, 1, FLAT_SQUARE), images=[file_name])
    content['images'][0].update(fields)
    assert_labels(write_json('coco.json', content), {image_name: make_square(2)})


@pytest.mark.parametrize('key', ['images', 'categories'])
def test_coco_rejects_duplicate_ids(key):
    content = make_coco((1, 1, FLAT_SQUARE))
    content[key][1]['id'] = 1
    with pytest.raises(InputError, match='id 1 is used twice'):
        read_labels(write_json('coco.json', content))


def test_coco_skips_roboflow_project_category():
    content = make_coco((1, 2, FLAT_SQUARE), names=['lesions', 'lesion'])
    content['categories'][0]['supercategory'], content['categories'][1]['supercategory'] = 'none', 'lesions'
    assert_labels(write_json('coco.json', content), {'a.jpg': make_square(1, fill=0)}, make_model(POLYP))


@pytest.mark.parametrize('path', ['export', 'export/panoptic.json'])
def test_coco_panoptic_leaves_void_unlabelled(path):
    segments = [dict(id=7 + 256 * 2, category_id=1)]
    content = make_coco(names=['polyp']) | dict(
        annotations=[dict(image_id=1, file_name='a.png', segments_info=segments)]
    )
    write_json('export/panoptic.json', content)
    with pytest.raises(InputError, match='panoptic/a.png are missing'):
        read_labels(path, make_model(POLYP))
    write_pixels('export/panoptic/a.png', np.dstack([make_square(value, fill=0) for value in (7, 2, 0)]))
    assert_labels(path, {'a.jpg': make_square(1)}, make_model(POLYP))


def test_cvat_matches_video_frame_names():
    write_images('000004.png')
    path = write_cvat('<box label="car" xtl="10" ytl="5" xbr="20" ybr="15"/>', name='frame_000004')
    assert_labels(path, {'000004.png': make_square(2)})


PERCENT_SQUARE = (np.array(SQUARE) * 100 / [WIDTH, HEIGHT]).tolist()
# From mask2rle in label-studio-sdk.
BRUSH_SQUARE = list(
    bytes.fromhex(
        '000012c0391bff034700c4fff9dc0313ffe7700c4fff9dc0313ffe7700'
        'c4fff9dc0313ffe7700c4fff9dc0313ffe7700c4fff9dc0313fff09af000'
    )
)


@pytest.mark.parametrize(
    'results',
    [
        [make_region(points=PERCENT_SQUARE, polygonlabels=['car'])],
        [make_region(x=25, y=50 / 3, width=25, height=100 / 3, rotation=0, rectanglelabels=['car'])],
        [make_region(x=50, y=50 / 3, width=25, height=100 / 3, rotation=90, rectanglelabels=['car'])],
        [make_region(format='rle', rle=BRUSH_SQUARE, brushlabels=['car']), dict(value=dict(choices=['sharp']))],
        [make_region(points=PERCENT_SQUARE) | dict(id='x'), make_region(labels=['car']) | dict(id='x')],
    ],
)
def test_label_studio_reads_areas(results):
    assert_labels(write_json('tasks.json', [make_task(*results)]), {'a.jpg': make_square(2)})


def test_label_studio_reads_ellipses_and_key_points():
    ellipse = make_region(x=50, y=50, radiusX=12.5, radiusY=50 / 3, rotation=0, ellipselabels=['car'])
    point = make_region(x=5, y=5, width=0.4, keypointlabels=['sky'])
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    expected = make_label((np.hypot(x - 20, y - 15) < 5, 2), ((1, 2), 0))
    assert_labels(write_json('tasks.json', [make_task(ellipse, point)]), {'a.jpg': expected})


@pytest.mark.parametrize(
    'url', ['/data/local-files/?d=set/a%20b.jpg', 's3://bucket/a b.jpg', '/data/upload/1/5c0de1ab-a_b.jpg']
)
def test_label_studio_json_min_matches_image_urls(url):
    write_images('a b.jpg')
    region = dict(points=PERCENT_SQUARE, polygonlabels=['car'], original_width=WIDTH, original_height=HEIGHT)
    assert_labels(
        write_json('tasks.json', [dict(image=url, annotation_id=1, label=[region])]), {'a b.jpg': make_square(2)}
    )


def test_label_studio_needs_one_submission_for_each_task():
    task = make_task(make_region(points=PERCENT_SQUARE, polygonlabels=['car']))
    task['annotations'].append(dict(result=[], was_cancelled=True))
    assert_labels(write_json('tasks.json', [task]), {'a.jpg': make_square(2)})
    task['annotations'][1]['was_cancelled'] = False
    with pytest.raises(InputError, match='several labels'):
        read_labels(write_json('tasks.json', [task]))


def test_roboflow_masks_match_exported_and_original_images():
    stem, mask = f'a_jpg.rf.{"3fa9" * 8}', make_square(1, fill=0)
    write_pixels(f'export/train/{stem}.jpg', NOISE)
    write_pixels(f'export/train/{stem}_mask.png', mask)
    write_text('export/train/_classes.csv', 'Pixel Value, Class\n0, background\n1, cup\n2, disc')
    assert_labels('export', {'a.jpg': make_square(2)}, make_model(EYE))
    label_set = read_labels('export/train', make_model(EYE), 'export/train', is_partial=False)
    assert list(label_set.labels) == [Path(f'export/train/{stem}.jpg')]
    np.testing.assert_array_equal(label_set.read(*label_set.labels), 2 * mask)


@pytest.mark.parametrize(
    'path, properties',
    [
        ('a.geojson', {'class': 'car'}),
        ('a.json', dict(classification=dict(name='Car'), objectType='annotation')),
        ('a_objects.geojson', dict(id=4, vehicle='car')),
        ('car.geojson', dict(id=4)),
    ],
)
def test_geojson_finds_class_property(path, properties):
    hole = [[12, 7], [14, 7], [14, 9], [12, 9]]
    write_geojson(path, make_feature('MultiPolygon', [[SQUARE, hole]], **properties))
    assert_labels(
        path, {'a.jpg': make_label((SQUARE_SLICE, 2), (np.s_[7:9, 12:14], UNLABELLED))}, images='images/a.jpg'
    )


def test_masks_beside_documents_are_read():
    write_pixels('labels/a.png', make_square(1))
    write_labelme('labels/b.json', make_shape('car'))
    shutil.copy('images/c.jpg', 'labels')
    assert_labels('labels', {'a.jpg': make_square(1), 'b.jpg': make_square(2)})


def test_label_format_selects_between_two_labels_of_an_image():
    write_pixels('labels/a.png', make_square(1))
    write_labelme('labels/a.json', make_shape('car'))
    with pytest.raises(InputError, match='several formats.*--label-format'):
        read_labels('labels')
    assert_labels('labels', {'a.jpg': make_square(1)}, label_format='masks')
    assert_labels('labels', {'a.jpg': make_square(2)}, label_format='labelme')
    with pytest.raises(InputError, match='no labels for --label-format coco'):
        read_labels('labels', label_format='coco')
    with pytest.raises(InputError, match="--label-format is 'yolo'"):
        read_labels('labels', label_format='yolo')
