import json
from types import SimpleNamespace

import pytest
from PIL import ExifTags, Image

from mmseg_osuda import InputError
from mmseg_osuda.annotations.class_map import ClassMap
from mmseg_osuda.inputs.answers import Answer, merge_answers, read_answers
from mmseg_osuda.io.image_files import find_images, read_pixels

CLASSES = ['sky', 'dirt road', 'for\u00eat']


def list_images(path):
    images = find_images(path)
    shapes = {file: read_pixels(file).shape[:2] for file in images.files}
    return SimpleNamespace(root=images.root, files=images.files, shapes=shapes)


@pytest.fixture
def target(tmp_path):
    """a.jpg is 40x30. The other is stored so too, but displayed at 30x40."""
    (tmp_path / 'images/sub').mkdir(parents=True)
    image, exif = Image.new('RGB', (40, 30)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / 'images/a.jpg')
    image.save(tmp_path / 'images/sub/caf\u00e9.jpg', exif=exif)
    return list_images(tmp_path / 'images')


def make_point(name='sky', image='a.jpg', x=1, y=2):
    return {'image': image, 'x': x, 'y': y, 'class': name}


def read_points(target, *points, encoding='utf-8', **fields):
    path = target.root.parent / 'answers.json'
    content = dict(format=1, classes=CLASSES[::-1], points=points) | fields
    path.write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
    return read_answers(path, target, ClassMap(CLASSES))


def test_answers_match_by_name_and_skip_unanswered_questions(target):
    unanswered = dict(image='a.jpg', x=5, y=5)
    answers = read_points(
        target, make_point('sky', x=39, y=29), unanswered, make_point(None), make_point('Dirt_Road', x=0, y=0)
    )
    file = target.files[0]
    assert answers == [Answer(file, 39, 29, 0), Answer(file, 1, 2, None), Answer(file, 0, 0, 1)]


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
@pytest.mark.parametrize('image', ['sub/caf\u00e9.jpg', '.\\sub\\cafe\u0301.jpg'])
def test_answers_accept_any_encoding_and_path_style(target, encoding, image):
    [answer] = read_points(target, make_point('fore\u0302t', image, 29.0, 39.0), encoding=encoding)
    assert answer == Answer(target.files[1], 29, 39, 2)
    assert type(answer.x) is int


def test_single_image_is_matched_by_name(target):
    single_image = list_images(target.files[1])
    assert read_points(single_image, make_point(image='caf\u00e9.jpg'))[0].file == target.files[1]


def test_repeated_pixel_counts_once(target):
    assert [
        answer.label for answer in read_points(target, make_point(None), make_point(), make_point(), make_point(None))
    ] == [0]


def test_answer_count_is_logged_with_a_warning_below_50_in_all_files(target, capsys):
    first = read_points(target, *(make_point(x=x) for x in range(40)))
    second = read_points(target, *(make_point(x=x, y=3) for x in range(9)), make_point(), make_point(None, y=4))
    path = target.root.parent / 'answers.json'
    assert capsys.readouterr().err.splitlines() == [
        f'Read 40 answer(s) from {path}.',
        f'Read 11 answer(s) from {path}, of which 1 "can\'t tell".',
    ]
    merge_answers([first, second])
    assert 'only 49 answer(s) name a class, and fewer than 50' in capsys.readouterr().err
    merge_answers([first, second, [Answer(target.files[0], 0, 0, 0)]])
    merge_answers([])
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    'points, message',
    [
        ([dict(image='a.jpg', x=1, y=1)], 'holds no answers.*not questions.json'),
        ([make_point(None)], "can't tell"),
        ([make_point('cat')], '"cat", but the model.*sky, dirt road'),
        ([make_point('background')], '"background", but'),
        ([make_point(image='b.jpg')], 'answers for b.jpg.*same IMAGES'),
        ([make_point(x=40)], r'\(40, 2\) in .*a.jpg, which is 40x30'),
        ([make_point(y=-1)], 'outside their image'),
        ([make_point(image='sub/caf\u00e9.jpg', x=35)], 'which is 30x40'),
        ([make_point(), make_point('dirt road')], 'both sky and dirt road'),
        ([make_point(), make_point(x=1.5)], 'Point 2 .*integers'),
        ([make_point(x=float('nan'))], 'Point 1'),
        ([make_point(x=True)], 'Point 1'),
        ([make_point(1)], 'a name or null'),
        ([[1, 2]], 'Point 1'),
    ],
)
def test_invalid_point_is_rejected(target, points, message):
    with pytest.raises(InputError, match=message) as error:
        read_points(target, *points)
    assert 'answers.json' in str(error.value)


@pytest.mark.parametrize(
    'content, message',
    [
        (b'{"format": 2}', 'format 2.*Upgrade'),
        (b'{"format": 1, "points": [', 'not valid JSON.*line 1'),
        (b'\xff\xd8\xff\xe0 a image', 'not valid JSON'),
        (b'{"shapes": []}', '--target-labels'),
        (b'[]', 'not a file of answers'),
        (None, 'cannot be read'),
    ],
)
def test_invalid_file_is_rejected(target, tmp_path, content, message):
    if content:
        (tmp_path / 'mine.json').write_bytes(content)
    with pytest.raises(InputError, match=f'mine.json.*{message}'):
        read_answers(tmp_path / 'mine.json', target, ClassMap(CLASSES))


@pytest.mark.parametrize('width, height, expected', [(40, 30, (19, 14)), (20, 15, (39, 29)), (80, 60, (9, 7))])
def test_answers_on_resized_copy_are_scaled(target, width, height, expected):
    [answer] = read_points(target, make_point(x=19, y=14), image_sizes={'a.jpg': dict(width=width, height=height)})
    assert (answer.x, answer.y) == expected


def test_answers_on_image_of_another_shape_are_rejected(target):
    with pytest.raises(InputError, match='a.jpg was 30x40 and is 40x30'):
        read_points(target, make_point(), image_sizes={'a.jpg': dict(width=30, height=40)})
