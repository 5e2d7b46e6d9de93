"""Video decoding and encoding."""

import os
import struct
import sys
from fractions import Fraction
from unittest import mock

import av
import numpy as np
import pytest
from geo import limit_file_size

from mmseg_osuda import InputError
from mmseg_osuda.io.video import Video, open_video_writer, read_frame

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 6, 8, 3), np.uint8).repeat(8, 1).repeat(8, 2)


def write_video(path, codec='mpeg4', timestamps=range(40), rate=25, damaged_index=None, options=None):
    with av.open(str(path), 'w', options=options) as container:
        stream = container.add_stream(codec, rate, dict(g='5'))
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 64, 48, 'yuvj420p' if codec == 'mjpeg' else 'yuv420p'
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(FRAMES[index], format='rgb24')
            frame.pts, frame.time_base = timestamp, Fraction(1, rate)
            for packet in stream.encode(frame):
                if index == damaged_index:
                    packet.update(bytes(packet.size))
                container.mux(packet)
        container.mux(stream.encode())
    return path


def list_sampled_indices(path):
    return [int(frame.name) for frame in Video(path).select_distinct_frames()]


@pytest.mark.parametrize(
    'name, codec, options',
    [
        ('a.mp4', 'mpeg4', dict(movflags='frag_keyframe')),
        ('a.mp4', 'libx264', None),
        ('a.mkv', 'libx264', None),
        ('a.mts', 'libx264', None),
        ('a.mpg', 'mpeg2video', None),
        ('a.avi', 'libx264', None),
        (os.fsdecode(b'caf\xe9.avi'), 'mjpeg', None),
    ],
    ids=['fragmented', 'mp4', 'mkv', 'mts', 'mpg', 'avi', 'latin1'],
)
def test_video_samples_all_frames_without_warning(name, codec, options, tmp_path, capsys):
    path = write_video(tmp_path / name, codec, options=options)
    assert list_sampled_indices(path) == list(range(40))
    assert [frame.time for frame in Video(path).iterate_frames()] == pytest.approx(np.arange(40) / 25)
    assert not capsys.readouterr().err


def test_video_skips_and_reports_damaged_frame(tmp_path, capsys):
    path = write_video(tmp_path / 'a.avi', 'mjpeg', damaged_index=5)
    assert list_sampled_indices(path) == [*range(5), *range(6, 40)]
    assert '1 damaged frame(s): 5.' in capsys.readouterr().err
    assert np.abs(read_frame(path, 6).mean(2) - FRAMES[6].mean(2)).mean() < 10
    with pytest.raises(InputError, match='no frame 5'):
        read_frame(path, 5)


@pytest.mark.parametrize('name', ['a.avi', 'a.mkv', 'a.mp4'])
def test_video_reports_truncation(name, tmp_path, capsys):
    path = write_video(tmp_path / name, options=dict(movflags='faststart') if name == 'a.mp4' else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert len(list_sampled_indices(path)) < 40
    assert 'is truncated' in capsys.readouterr().err


def test_video_reports_timestamp_gap(tmp_path, capsys):
    list_sampled_indices(write_video(tmp_path / 'a.mkv', timestamps=[*range(10), *range(15, 30)]))
    assert 'timestamps jump after frame 9' in capsys.readouterr().err


@pytest.mark.parametrize(
    'matrix, transform',
    [
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_video_applies_display_matrix(matrix, transform, tmp_path):
    path = write_video(tmp_path / 'a.mp4', timestamps=[0])
    data = bytearray(path.read_bytes())
    struct.pack_into('>5i', data, data.index(b'tkhd') + 44, *(value << 16 for value in (*matrix[:2], 0, *matrix[2:])))
    (tmp_path / 'b.mp4').write_bytes(data)
    np.testing.assert_array_equal(read_frame(tmp_path / 'b.mp4', 0), transform(read_frame(path, 0)))


def copy_video(source, path):
    with open_video_writer(path, source) as write_frame:
        for frame in source.iterate_frames():
            write_frame(frame.time, frame.pixels)
    return path


def test_video_writer_keeps_variable_timestamps(tmp_path):
    timestamps = [0, 33, 66, 200, 240, 900]
    path = copy_video(Video(write_video(tmp_path / 'a.avi', 'mjpeg', timestamps, rate=1000)), tmp_path / 'b.mp4')
    assert [1000 * frame.time for frame in Video(path).iterate_frames()] == pytest.approx(timestamps)


@pytest.mark.parametrize('fraction', [0.2, 0.999])
def test_video_writer_raises_on_full_disk(fraction, tmp_path):
    source = Video(write_video(tmp_path / 'a.mp4'))
    size = copy_video(source, tmp_path / 'b.mp4').stat().st_size
    with pytest.raises(OSError, match='c.mp4'), limit_file_size(int(size * fraction)):
        copy_video(source, tmp_path / 'c.mp4')
    assert sorted(path.name for path in tmp_path.iterdir()) == ['a.mp4', 'b.mp4']


def test_video_names_missing_extra(tmp_path):
    with mock.patch.dict(sys.modules, av=None), pytest.raises(InputError, match=r'a.mp4 is a video.*\[video\]'):
        Video(tmp_path / 'a.mp4')
