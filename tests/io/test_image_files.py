"""Finding and decoding image files."""

import io
import os
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from geo import write_geotiff
from PIL import Image, ImageOps
from support import REAL_DATA, needs_real_data

from mmseg_osuda import InputError
from mmseg_osuda.datasets.transforms.loading import LoadRasterImage
from mmseg_osuda.io.image_files import find_images, mark_output_directory, open_image, read_pixels

RGB = np.zeros((32, 48, 3), np.uint8)
RGB[:16, :16], RGB[16:], RGB[:16, 16:] = (200, 40, 40), (90, 90, 90), (40, 60, 220)
GREY = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)
PLAIN = dict(crs=None, transform=None)


def load_image(path, **options):
    return LoadRasterImage(**options)(dict(img_path=str(path)))['img']


def assert_loads_as(path, rgb):
    image = load_image(path)
    assert (image.dtype, image.shape) == (np.uint8, (*rgb.shape[:2], 3))
    assert np.abs(image[..., ::-1] - rgb.astype(int)).mean() < 5


def assert_pixels_equal(path, expected):
    pixels = read_pixels(path)
    assert pixels.dtype == expected.dtype
    np.testing.assert_array_equal(pixels, expected)


def make_random_bands(band_count, dtype):
    values = np.random.default_rng(0).random((21, 37, band_count)) * (255 if dtype == 'u1' else 4095)
    return (values - 2000 * (dtype[0] != 'u')).astype(dtype)


def to_12_bits(pixels):
    return pixels.astype(np.uint16) * 16


@pytest.mark.parametrize(
    'name, mode',
    [
        *((f'a.{suffix}', 'RGB') for suffix in ('JPG', 'jpeg', 'png', 'TIF', 'bmp', 'webp', 'ppm')),
        *(('a.png', mode) for mode in ('RGBA', 'P', 'L', 'LA')),
        ('a.jpg', 'CMYK'),
        ('a.tiff', 'CMYK'),
    ],
)
def test_loader_reads_common_formats_and_modes(name, mode, tmp_path):
    image = Image.fromarray(RGB)
    (image.quantize() if mode == 'P' else image.convert(mode)).save(tmp_path / name, lossless=True)
    assert_loads_as(find_images(tmp_path).files[0], GREY[..., None] if mode.startswith('L') else RGB)


@pytest.mark.parametrize('name', ['a.png', 'a.tif', 'a.pnm'])
@pytest.mark.parametrize('pixels', [RGB, GREY[..., None]], ids=['colour', 'grey'])
def test_loader_reduces_16_bits_to_8(name, pixels, tmp_path):
    cv2.imwrite(str(tmp_path / name), pixels[..., ::-1].astype(np.uint16) * 257)
    assert_loads_as(tmp_path / name, pixels)


@pytest.mark.parametrize('name', ['a.jpg', 'a.png', 'a.tif', 'a.webp'])
@pytest.mark.parametrize('orientation, quarter_turns', [(3, 2), (6, -1), (8, 1)])
def test_loader_applies_exif_orientation(name, orientation, quarter_turns, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / name, exif=exif, lossless=True)
    assert_loads_as(tmp_path / name, np.rot90(RGB, quarter_turns))


def test_find_images_skips_hidden_files_cycles_and_outputs(tmp_path):
    images = ['a.JPG', 'deep/er/a.jpg', 'straße 1/夜.PnG']
    for name in [*images, '.a.jpg', '__MACOSX/deep/a.jpg', '.cache/b.png', 'notes.txt', 'out/c.png']:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / 'deep' / 'loop').symlink_to(tmp_path)
    mark_output_directory(tmp_path / 'out')
    assert find_images(tmp_path) == (tmp_path, [tmp_path / name for name in images], 4)
    with pytest.raises(InputError, match='holds no images'):
        find_images(tmp_path / 'out', frozenset(['.gif']))


def test_loader_names_damaged_and_oversized_files(tmp_path):
    Image.fromarray(np.random.randint(256, size=(64, 64, 3), dtype=np.uint8)).save(tmp_path / 'cut.jpg')
    (tmp_path / 'cut.jpg').write_bytes((tmp_path / 'cut.jpg').read_bytes()[:-600])
    (tmp_path / 'empty.png').touch()
    Image.fromarray(GREY.astype(np.int32)).save(tmp_path / 'float.tiff')
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / 'float.tif')
    for name, side in (('large.png', 17_000), ('huge.png', 90_000)):  # Headers with no pixels behind them.
        (tmp_path / name).write_bytes(encode_png(b'IHDR' + struct.pack('>IIBBBBB', side, side, 8, 2, 0, 0, 0), b'IDAT'))
    reasons = dict(
        cut='cannot be read',
        empty='cannot be read',
        float='has (int|float)32 pixels',
        large='has over',
        huge='has over',
    )
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=f'{path.name} {reasons[path.stem]}'):
            load_image(path)


def test_loader_applies_orientation_despite_wrongly_typed_exif_tag(tmp_path):
    tags = struct.pack('<HHI4s', 274, 3, 1, b'\x06') + struct.pack('<HHI4s', 282, 2, 3, b'72')
    Image.fromarray(RGB).save(tmp_path / 'a.jpg', exif=b'Exif\0\0II*\0\x08\0\0\0\x02\0' + tags + bytes(4))
    assert_loads_as(tmp_path / 'a.jpg', np.rot90(RGB, -1))


def encode_chunk(chunk, order, compression, predictor):
    """One (rows, width, samples) strip or tile, as the TIFF 6.0 specification and its technical note 3 store it."""
    if compression == 7:
        Image.fromarray(chunk[..., 0]).save(jpeg := io.BytesIO(), 'JPEG', quality=95)
        return jpeg.getvalue()
    if predictor == 3:
        rows, _, samples = chunk.shape
        big_endian = chunk.astype(chunk.dtype.newbyteorder('>'), order='C').view(np.uint8)
        chunk = big_endian.reshape(rows, -1, chunk.itemsize).swapaxes(1, 2).reshape(rows, -1, samples)
    if predictor > 1:
        chunk = np.concatenate([chunk[:, :1], np.diff(chunk, axis=1)], axis=1)
    data = chunk.astype(chunk.dtype.newbyteorder(order)).tobytes()
    return data if compression == 1 else zlib.compress(data)


def write_tiff(path, pixels, separate=False, tiled=False, order='<', compression=8, predictor=1, tags=None):
    """Grey with extra bands unless ``tags`` says otherwise, as GDAL writes. Strips and tiles are 16 rows high."""
    height, width, bands = pixels.shape
    if tiled:
        pixels = np.pad(pixels, ((0, -height % 16), (0, -width % 16), (0, 0)))
    chunk_width = 16 if tiled else width
    chunks = [
        encode_chunk(plane[y : y + 16, x : x + chunk_width], order, compression, predictor)
        for plane in (np.split(pixels, bands, 2) if separate else [pixels])
        for y in range(0, height, 16)
        for x in range(0, width, chunk_width)
    ]
    lengths = [len(chunk) for chunk in chunks]
    offsets = np.cumsum([8, *lengths[:-1]]).tolist()
    fields = {256: [width], 257: [height], 258: [8 * pixels.itemsize] * bands, 259: [compression], 262: [1]}
    fields |= {277: [bands], 284: [1 + separate], 317: [predictor], 338: [0] * (bands - 1)}
    fields |= {339: [1 + 'uif'.index(pixels.dtype.kind)] * bands}
    fields |= {322: [16], 323: [16], 324: offsets, 325: lengths} if tiled else {273: offsets, 278: [16], 279: lengths}
    data, entries = b''.join(chunks), []
    for tag, values in sorted((fields | (tags or {})).items()):
        packed = struct.pack(f'{order}{len(values)}I', *values)
        if len(values) > 1:
            data, packed = data + packed, struct.pack(f'{order}I', 8 + len(data))
        if values:
            entries.append(struct.pack(f'{order}HHI', tag, 4, len(values)) + packed)
    header = (b'II' if order == '<' else b'MM') + struct.pack(f'{order}HI', 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(f'{order}H', len(entries)) + b''.join(entries) + bytes(4))
    return path


@pytest.mark.parametrize('separate', [False, True])
@pytest.mark.parametrize('tiled', [False, True])
@pytest.mark.parametrize('order', '<>')
@pytest.mark.parametrize('dtype, bands', [('u1', 3), ('u1', 4), ('u2', 1), ('u2', 3), ('i2', 8), ('f4', 1), ('f8', 2)])
def test_read_pixels_supports_tiff_layouts(separate, tiled, order, dtype, bands, tmp_path):
    pixels = make_random_bands(bands, dtype)
    for compression, predictor in (1, 1), (8, 1), (8, 3 if dtype[0] == 'f' else 2):
        path = write_tiff(tmp_path / 'a.tif', pixels, separate, tiled, order, compression, predictor)
        assert_pixels_equal(path, pixels.squeeze())


@pytest.mark.parametrize('separate', [False, True])
@pytest.mark.parametrize(
    'extra_samples', [[], [0], [1], [2]], ids=['untagged', 'unspecified', 'premultiplied', 'alpha']
)
def test_loader_drops_fourth_band_without_changing_rgb(separate, extra_samples, tmp_path):
    pixels = make_random_bands(4, 'u1')
    path = write_tiff(tmp_path / 'a.tif', pixels, separate, tags={262: [2], 338: extra_samples})
    assert_pixels_equal(path, pixels)
    np.testing.assert_array_equal(load_image(path), pixels[..., 2::-1])


def test_loader_reads_planar_jpeg_tiff(tmp_path):
    assert_loads_as(write_tiff(tmp_path / 'a.tif', RGB, separate=True, tiled=True, compression=7), RGB)


@pytest.mark.parametrize('orientation', range(1, 9))
def test_read_pixels_orients_16bit_files_like_pillow(orientation, tmp_path):
    pixels, exif = make_random_bands(3, 'u1'), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(tmp_path / '8.png', exif=exif)
    with Image.open(tmp_path / '8.png') as image:
        displayed = np.asarray(ImageOps.exif_transpose(image))
    assert_pixels_equal(tmp_path / '8.png', displayed)
    pixels_16bit, displayed_16bit = to_12_bits(pixels), to_12_bits(displayed)
    assert_pixels_equal(write_tiff(tmp_path / '16.tif', pixels_16bit, tags={274: [orientation]}), displayed_16bit)
    assert_pixels_equal(write_png(tmp_path / '16.png', pixels_16bit, b'eXIf' + exif.tobytes()[6:]), displayed_16bit)


@pytest.mark.parametrize(
    'tags, message',
    [
        ({259: [34887]}, 'cannot be read'),
        ({259: [7]}, 'cannot be read'),
        ({258: [32] * 3, 339: [5] * 3}, 'holds complex numbers'),
        ({256: [20_000], 257: [20_000]}, 'has over'),
        ({273: [8]}, 'cannot be read'),
        ({273: [9, 9]}, 'cannot be read'),
        ({259: [1], 273: [4000, 4000]}, 'cannot be read'),
        ({257: []}, 'cannot be read'),
    ],
)
def test_read_pixels_rejects_invalid_tiff(tags, message, tmp_path):
    with pytest.raises(InputError, match=f'a.tif {message}'):
        read_pixels(write_tiff(tmp_path / 'a.tif', make_random_bands(3, 'u2'), tags=tags))


def write_png(path, pixels, *extra_chunks):
    """With 16 bits, and two to four bands."""
    height, width, bands = pixels.shape
    header = b'IHDR' + struct.pack('>IIBBBBB', width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b'IDAT' + zlib.compress(b''.join(b'\0' + row.astype('>u2').tobytes() for row in pixels))
    path.write_bytes(encode_png(header, *extra_chunks, rows, b'IEND'))
    return path


def encode_png(*chunks):
    framed = (struct.pack('>I', len(chunk) - 4) + chunk + struct.pack('>I', zlib.crc32(chunk)) for chunk in chunks)
    return b'\x89PNG\r\n\x1a\n' + b''.join(framed)


@pytest.mark.parametrize('bands', [2, 3, 4])
def test_read_pixels_keeps_all_bits_and_bands_of_png(bands, tmp_path):
    pixels = make_random_bands(bands, 'u2')
    assert_pixels_equal(write_png(tmp_path / 'a.png', pixels), pixels)


@pytest.mark.parametrize('name', ['a.png', 'a.tif', 'a.pnm'])
@pytest.mark.parametrize('pixels', [RGB, GREY[..., None]], ids=['colour', 'grey'])
def test_loader_scales_by_configured_bit_depth(name, pixels, tmp_path):
    cv2.imwrite(str(tmp_path / name), to_12_bits(pixels[..., ::-1]))
    assert_pixels_equal(tmp_path / name, to_12_bits(pixels.squeeze()))
    assert (load_image(tmp_path / name, bits=12) == pixels[..., ::-1]).all()
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with pytest.raises(InputError, match=f'{name} cannot be read'):
        read_pixels(tmp_path / name)


@pytest.mark.parametrize('magic, pixels', [(b'P6', RGB), (b'P5', GREY[..., None])], ids=['colour', 'grey'])
def test_loader_scales_pnm_by_declared_maximum(magic, pixels, tmp_path):
    (tmp_path / 'a.pnm').write_bytes(magic + b' 48 32 4095\n' + to_12_bits(pixels).astype('>u2').tobytes())
    assert_loads_as(tmp_path / 'a.pnm', pixels)


def test_loader_expands_palettes_and_bilevel_images(tmp_path):
    palette = Image.fromarray(RGB).quantize()
    palette.save(tmp_path / 'a.png')
    assert_pixels_equal(tmp_path / 'a.png', RGB)
    palette.save(tmp_path / 'a.png', transparency=palette.getpixel((0, 31)))
    assert_pixels_equal(tmp_path / 'a.png', np.dstack([RGB, (GREY[31, 0] != GREY) * np.uint8(255)]))
    Image.fromarray(GREY > 85).save(tmp_path / 'a.tif')
    np.testing.assert_array_equal(load_image(tmp_path / 'a.tif', color_type='grayscale'), (GREY > 85) * np.uint8(255))


def test_loader_clips_values_above_bit_depth(tmp_path):
    cv2.imwrite(str(path := tmp_path / 'a.png'), np.array([[3, 4, 1023, 1024, 65535]], np.uint16))
    assert load_image(path, bits=10)[0, :, 0].tolist() == [0, 1, 255, 255, 255]
    assert load_image(path)[0, :, 0].tolist() == [0, 0, 3, 4, 255]
    Image.fromarray(RGB).save(path)
    for options in dict(bits=10), dict(value_range=(0, 4095)), dict(dtype_ranges=dict(float32=(0, 1))):
        np.testing.assert_array_equal(load_image(path, **options), RGB[..., ::-1])


@pytest.mark.parametrize('band_count', [2, 4, 5])
def test_loader_rejects_undeclared_band_order(band_count, tmp_path):
    with pytest.raises(InputError, match=f'a.tif has {band_count} bands.*--bands'):
        load_image(write_tiff(tmp_path / 'a.tif', make_random_bands(band_count, 'u1')))


@pytest.mark.parametrize(
    'name, profile',
    [
        ('a.tif', dict(compress='lerc')),
        ('a.tif', dict(tiled=True, blockxsize=16, blockysize=16, sparse_ok=True)),
        ('a.tif', dict(bigtiff='yes', endianness='big')),
        ('a.tif', dict(nbits=12)),
        ('a.jp2', dict(driver='JP2OpenJPEG', nbits=12, reversible=True, quality=100)),
    ],
)
def test_loader_reads_gdal_encodings_at_declared_depth(name, profile, tmp_path):
    rgb = np.pad(RGB, ((0, 16), (0, 0), (0, 0)))
    pixels = to_12_bits(rgb) if 'nbits' in profile else rgb
    assert_pixels_equal(write_geotiff(tmp_path / name, pixels, **PLAIN, **profile), pixels)
    assert_loads_as(tmp_path / name, rgb)


@pytest.mark.parametrize('name', [os.fsdecode(b'caf\xe9.tif'), 'a?b#c!d [1].tif'], ids=['latin1', 'url'])
def test_read_pixels_accepts_any_file_name(name, tmp_path):
    assert_pixels_equal(write_tiff(tmp_path / name, to_12_bits(RGB)), to_12_bits(RGB))


@needs_real_data
def test_read_pixels_reads_real_geotiffs():
    directory = REAL_DATA / 'geotiff'
    landsat, pan = (read_pixels(directory / name) for name in ('landsat7_8band_16bit.tif', 'spacenet_pan_16bit.tif'))
    assert (landsat.shape, landsat.dtype, landsat.max()) == ((250, 250, 8), np.int16, 5138)
    assert (pan.shape, pan.dtype, pan.max()) == ((900, 900), np.uint16, 6615)
    assert load_image(directory / 'rgb_2048.tif').shape == (2048, 2048, 3)


@pytest.mark.slow
def test_import_preserves_pillow_pixel_limit():
    code = 'from PIL import Image; old = Image.MAX_IMAGE_PIXELS; import mmseg_osuda.io.image_files; '
    subprocess.run([sys.executable, '-c', code + 'assert Image.MAX_IMAGE_PIXELS == old'], check=True)


@pytest.mark.parametrize('limit', [100, None])
def test_open_image_restores_pillow_limit_after_last_exit(limit, monkeypatch, tmp_path):
    monkeypatch.setattr(Image, 'MAX_IMAGE_PIXELS', limit)
    Image.fromarray(RGB).save(tmp_path / 'a.tif', compression='tiff_lzw')
    first, second = open_image(tmp_path / 'a.tif'), open_image(tmp_path / 'a.tif')
    first.__enter__()
    with second as image:
        first.__exit__(None, None, None)  # As in two threads: the first to enter exits first.
        np.testing.assert_array_equal(image, RGB)
    assert_pixels_equal(write_tiff(tmp_path / 'b.tif', RGB), RGB)
    with pytest.raises(InputError), open_image(tmp_path / 'missing.png'):
        pass
    assert limit == Image.MAX_IMAGE_PIXELS
