"""Writes a minimal copy of each data set, based only on its documented directory layout."""

import cv2
import numpy as np
from PIL import Image

LABEL_IDS = [7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33]
SYNTHIA_IDS = [3, 4, 2, 21, 5, 7, 15, 9, 6, 16, 1, 10, 17, 8, 18, 19, 20, 12, 11]


def make_stripes(ids, dtype=np.uint8):
    """Return a (20, 40) label with two columns per id, in order, repeated to fill the width."""
    return np.resize(np.array(ids, dtype), 20).repeat(2)[None].repeat(20, 0)


def save_image(path, array, palette=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(array)
    if palette:
        image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    image.save(path)


def write_random_image(path):
    save_image(path, np.random.default_rng(len(str(path))).integers(256, size=(20, 40, 3), dtype=np.uint8))


def write_gta5(root):
    for name in ('00001', '00002', '15188'):
        write_random_image(root / 'images' / f'{name}.png')
        save_image(root / 'labels' / f'{name}.png', make_stripes([*LABEL_IDS, 34]), palette=True)


def write_synthia(root):
    (root / 'GT' / 'LABELS').mkdir(parents=True)
    for name in ('0000000', '0000001'):
        write_random_image(root / 'RGB' / f'{name}.png')
        ids = make_stripes([*SYNTHIA_IDS, 22], np.uint16)
        cv2.imwrite(str(root / 'GT' / 'LABELS' / f'{name}.png'), np.dstack([0 * ids, ids + 3000, ids]))


def write_cityscapes(root, train_ids=False):
    for split, city, count in (('train', 'aachen', 8), ('val', 'lindau', 2)):
        for index in range(count):
            name = f'{split}/{city}/{city}_{index:06d}_000019'
            write_random_image(root / 'leftImg8bit' / f'{name}_leftImg8bit.png')
            write_random_image(root / 'gtFine' / f'{name}_gtFine_color.png')
            suffix, ids = ('TrainIds', [*range(19), 255]) if train_ids else ('Ids', [*LABEL_IDS, 0])
            save_image(root / 'gtFine' / f'{name}_gtFine_label{suffix}.png', make_stripes(ids))


def _write_adverse_sample(root, subdirectory, labelled=True, name='GOPR0356_frame_000321'):
    write_random_image(root / 'rgb_anon' / subdirectory / f'{name}_rgb_anon.png')
    if labelled:
        save_image(root / 'gt' / subdirectory / f'{name}_gt_labelTrainIds.png', make_stripes([*range(19), 255]))


def write_dark_zurich(root):
    for subdirectory in ('train/night/GOPR0351', 'train/day/GOPR0374', 'val_ref/day/GOPR0356_ref'):
        _write_adverse_sample(root, subdirectory, labelled=False)
    _write_adverse_sample(root, 'val/night/GOPR0356')


def write_acdc(root, flat=False):
    for split in ('train', 'val'):
        for condition in ('fog', 'night', 'rain', 'snow'):
            _write_adverse_sample(
                root, split if flat else f'{condition}/{split}/GOPR0475', name=f'{condition}_frame_000001'
            )
            _write_adverse_sample(root, f'{condition}/{split}_ref/GOPR0475', labelled=False)


def write_sunrgbd(root):
    for split, count in (('train', 8), ('test', 2)):
        for index in range(1, count + 1):
            write_random_image(root / f'SUNRGBD-{split}_images' / f'img-{index:06d}.jpg')
            save_image(root / f'{split}13labels' / f'img13labels-{index:06d}.png', make_stripes([*range(1, 14), 0]))


def write_camvid(root):
    for split in ('train', 'val', 'test'):
        write_random_image(root / split / '0001TP_006690.png')
        save_image(root / f'{split}annot' / '0001TP_006690.png', make_stripes(range(12)))


def _encode_field(number, value):
    """Encode one field in the protobuf wire format."""

    def encode_varint(n):
        return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + encode_varint(n // 128)

    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    return encode_varint(number << 3 | 2) + encode_varint(len(value)) + value


def write_scenenet(root):
    """Instance 300 + k is class k; instance 0 is the background. The WordNet ids are synthetic.

    Trajectory 0/0 has frames with 13 and 2 classes, and 0/1 with 3 and 1. Shard 1 was not downloaded.
    """
    (root / 'pySceneNetRGBD').mkdir(parents=True)
    table = {f'900000{k:02d}': k + 1 for k in range(13)}
    (root / 'pySceneNetRGBD' / 'convert_instance2class.py').write_text(f'import absent\nNYU_WNID_TO_CLASS = {table}\n')
    message = b''
    for subdirectory, counts in (('0/0', (13, 2)), ('0/1', (3, 1)), ('1/1000', ())):
        trajectory = _encode_field(1, _encode_field(1, 2)) + _encode_field(2, _encode_field(1, 0) + _encode_field(4, 1))
        for k in range(max(counts, default=0)):
            trajectory += _encode_field(
                2,
                _encode_field(1, 300 + k)
                + _encode_field(2, b'900000%02d' % k)
                + _encode_field(3, b'x')
                + _encode_field(4, 4),
            )
        for frame, count in zip((0, 25), counts, strict=False):
            trajectory += _encode_field(3, _encode_field(1, frame))
            write_random_image(root / 'train' / subdirectory / 'photo' / f'{frame}.jpg')
            save_image(
                root / 'train' / subdirectory / 'instance' / f'{frame}.png',
                make_stripes([*range(300, 300 + count), 0], np.uint16),
            )
        message += _encode_field(1, trajectory + _encode_field(4, subdirectory.encode()))
    (root / 'train_protobufs').mkdir()
    (root / 'train_protobufs' / 'scenenet_rgbd_train_0.pb').write_bytes(message)


def write_streets(root):
    for domain in ('day', 'dusk', 'sim', 'sim_rain'):
        for split, count in (('train', 8), ('test', 2)):
            for index in range(count):
                write_random_image(root / domain / 'images' / split / f'{index}.jpg')
                save_image(root / domain / 'labels' / split / f'{index}.png', make_stripes([*range(11), 255]))


# Keyed by the directory name that the shipped configs expect under `data/`.
WRITERS = {
    'gta5': write_gta5,
    'synthia': write_synthia,
    'cityscapes': write_cityscapes,
    'dark_zurich': write_dark_zurich,
    'acdc': write_acdc,
    'scenenet': write_scenenet,
    'streets': write_streets,
    'sunrgbd': write_sunrgbd,
}


def write_all(data):
    for name, write in WRITERS.items():
        write(data / name)
