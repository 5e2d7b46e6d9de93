"""Reads and writes video with PyAV. Decoding is sequential, because seeking is not frame-accurate in every file."""

import heapq
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..utils.errors import InputError, format_truncated_list
from ..utils.files import write_atomically
from ..utils.installation import format_pip_command
from ..utils.logger import logger
from ..utils.sampling import select_evenly_spaced_indices
from ..utils.virtual_paths import make_frame_path
from . import tile_cache
from .near_duplicates import compute_thumbnail, find_near_duplicates

VIDEO_SUFFIXES = frozenset(['.mp4', '.m4v', '.mov', '.avi', '.mkv', '.webm', '.mpg', '.mpeg', '.wmv', '.mts'])
# Frames are selected from evenly spaced candidates, which are limited in number and in total pixels.
_MAX_CANDIDATES, _MAX_CANDIDATE_PIXELS = 200, 600_000_000
# All frames of a fixed camera are near-duplicates. This many are selected regardless.
_MIN_FRAMES = 16
_DEFAULT_FRAME_RATE = 25
# A longer interval than this multiple of the median is a gap, unless gaps are so frequent that the rate is variable.
_MIN_GAP_RATIO, _MAX_GAP_FRACTION = 1.5, 0.1
_OUTPUT_TIME_BASE = Fraction(1, 60_000)  # MPEG-4 allows denominators below 2**16.
_decode_lock = threading.RLock()


class Frame(NamedTuple):
    """``time`` is in seconds from the first frame. ``pixels`` is (H, W, 3) RGB, as displayed."""

    frame_index: int
    time: float
    pixels: np.ndarray


def _import_av(path: Path) -> Any:
    try:
        import av
    except ImportError:
        command = format_pip_command('install', 'av')
        raise InputError(f'{path} is a video, which needs the extra [video] of mmseg-osuda. Run: {command}') from None
    return av


def _convert_frame(frame: Any) -> np.ndarray:
    """Return the RGB pixels of a PyAV frame, rotated and flipped by its display matrix."""
    pixels = frame.to_ndarray(format='rgb24')
    if (side_data := frame.side_data.get('DISPLAYMATRIX')) is not None:
        matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2]  # (x, y) @ matrix is the displayed position.
        if abs(matrix[0, 1]) > abs(matrix[0, 0]):
            pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
        pixels = pixels[:: -1 if matrix[1, 1] < 0 else 1, :: -1 if matrix[0, 0] < 0 else 1]
    return np.ascontiguousarray(pixels)


class Video:
    """A video file. Frames are numbered from 0 in display order, and one that cannot be decoded keeps its number."""

    def __init__(self, path: Path) -> None:
        self.path, self._av = path, _import_av(path)
        self._damaged_indices: list[int] = []
        with self._open_stream() as stream:
            self.frame_rate = stream.guessed_rate or _DEFAULT_FRAME_RATE
            self._time_base, self._is_avi = stream.time_base, stream.container.format.name == 'avi'
            self.pixel_aspect_ratio = stream.sample_aspect_ratio
        if (first_frame := next(self.iterate_frames(), None)) is None:
            raise self._build_read_error('no frame can be decoded')
        self.shape = first_frame.pixels.shape[:2]

    def _build_read_error(self, cause: str) -> InputError:
        return InputError(f'{self.path} cannot be read as a video ({cause}). Replace it, or save its frames as images.')

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        try:
            with self._av.open(str(self.path.absolute())) as container:
                if (stream := container.streams.best('video')) is None or stream.codec_context is None:
                    raise self._build_read_error('it has no video stream with a supported codec')
                yield stream
        except self._av.FFmpegError as error:
            raise self._build_read_error(error.strerror) from error

    @cached_property
    def _timeline(self) -> tuple[list[float], float]:
        """The sorted timestamps of the stored frames, and the declared seconds that the file lacks at its end."""
        times, end_time = [], 0.0
        with self._open_stream() as stream:
            for packet in stream.container.demux():  # The container's duration includes its audio.
                if packet.size:
                    time = float((packet.pts if packet.pts is not None else packet.dts or 0) * packet.time_base)
                    end_time = max(end_time, time + float((packet.duration or 0) * packet.time_base))
                    if packet.stream is stream and not packet.is_discard:
                        times.append(time)
            duration = (stream.container.duration or 0) / self._av.time_base
            if self._is_avi:  # FFmpeg reduces a truncated AVI's duration to fit its size.
                duration = float(stream.frames * stream.time_base)
        return sorted(times), duration - end_time

    @property
    def frame_count(self) -> int:
        """The number of stored frames. The count in the header is wrong for fragmented and variable-rate files."""
        return len(self._timeline[0])

    def _decode_frames(self) -> Iterator[tuple[int, Any]]:
        """Yield each index with its PyAV frame, and record the indices of the damaged frames."""
        index, self._damaged_indices = 0, []
        failed_timestamps: list[int] = []  # Packets are in decoding order, so a failed one's index is known later.
        with self._open_stream() as stream:
            for packet in stream.container.demux(stream):
                try:
                    frames = packet.decode()
                except self._av.FFmpegError:
                    heapq.heappush(failed_timestamps, packet.pts or 0)
                    continue
                for frame in frames:
                    while failed_timestamps and (frame.pts is None or failed_timestamps[0] < frame.pts):
                        heapq.heappop(failed_timestamps)
                        self._damaged_indices.append(index)
                        index += 1
                    if frame.is_corrupt:
                        self._damaged_indices.append(index)
                    yield index, frame
                    index += 1
        self._damaged_indices += range(index, index + len(failed_timestamps))

    def iterate_frames(self, indices: Collection[int] | None = None) -> Iterator[Frame]:
        """Yield the frames with these ``indices``, by default all, with strictly increasing times."""
        time, previous_timestamp = None, None
        for index, frame in self._decode_frames():
            timestamp = frame.dts if self._is_avi else frame.pts  # AVI stores no presentation timestamps.
            ticks = 0 if None in (timestamp, previous_timestamp) else timestamp - previous_timestamp
            time = 0.0 if time is None else time + float(ticks * self._time_base if ticks > 0 else 1 / self.frame_rate)
            previous_timestamp = timestamp
            if indices is None or index in indices:
                yield Frame(index, time, _convert_frame(frame))

    def _list_candidates(self) -> list[int]:
        count = min(_MAX_CANDIDATES, _MAX_CANDIDATE_PIXELS // (self.shape[0] * self.shape[1]))
        return select_evenly_spaced_indices(self.frame_count, max(count, _MIN_FRAMES))

    def _make_cache_key(self, index: int) -> Any:
        return tile_cache.make_cache_key(make_frame_path(self.path, index))

    def cache_frames(self, indices: Collection[int]) -> dict[int, np.ndarray]:
        """Cache these frames and the candidates in one pass, and return the pixels of the last of ``indices``."""
        pending = {index for index in self._list_candidates() if not tile_cache.is_cached(self._make_cache_key(index))}
        pending.update(indices)
        decoded: dict[int, np.ndarray] = {}
        for index, _, pixels in self.iterate_frames(pending):
            tile_cache.store_arrays(self._make_cache_key(index), [pixels])
            decoded = {index: pixels} if index in indices else decoded
            if index == max(pending):
                break
        return decoded

    def select_distinct_frames(self) -> list[Path]:
        """Return evenly spaced frames without near-duplicates, and report any damaged or missing frames."""
        indices: list[int] = []
        thumbnails: dict[int, np.ndarray] = {}
        for index, _, pixels in self.iterate_frames(set(self._list_candidates())):
            tile_cache.store_arrays(self._make_cache_key(index), [pixels])
            indices.append(index)
            if not find_near_duplicates(thumbnail := compute_thumbnail(pixels), list(thumbnails.values())).any():
                thumbnails[index] = thumbnail
        self._report_defects()
        duplicates = [index for index in indices if index not in thumbnails]
        added = select_evenly_spaced_indices(len(duplicates), max(_MIN_FRAMES - len(thumbnails), 0))
        selected = sorted([*thumbnails, *(duplicates[position] for position in added)])
        return [make_frame_path(self.path, index) for index in selected or [next(self.iterate_frames()).frame_index]]

    def _report_defects(self) -> None:
        if self._damaged_indices:
            logger.warning(
                f'{self.path} has {len(self._damaged_indices)} damaged frame(s): '
                f'{format_truncated_list(self._damaged_indices)}. Those that cannot be decoded are skipped.'
            )
        times, missing_seconds = self._timeline
        intervals = np.diff(times)
        if not intervals.any():
            return
        gaps = np.flatnonzero(intervals > _MIN_GAP_RATIO * np.median(intervals))
        if 0 < len(gaps) <= _MAX_GAP_FRACTION * len(intervals):
            logger.warning(
                f'{self.path} has missing frames: timestamps jump after frame {format_truncated_list(gaps)}.'
            )
        if missing_seconds > _MIN_GAP_RATIO * intervals.max():
            logger.warning(
                f'{self.path} is truncated: it has {len(times)} frames, and lacks the last {missing_seconds:.2f} s of '
                'its declared duration.'
            )


def read_frame(path: Path, index: int) -> np.ndarray:
    """Return the (H, W, 3) RGB pixels of one frame of the video at ``path``."""

    def decode_frame() -> list[np.ndarray]:
        if not (decoded := Video(path).cache_frames([index])):
            raise InputError(f'{path} has no frame {index} that can be decoded. It is damaged or truncated there.')
        return [decoded[index]]

    with _decode_lock:
        return tile_cache.get_or_load(tile_cache.make_cache_key(make_frame_path(path, index)), decode_frame)[0]


@contextmanager
def open_video_writer(path: Path, source: Video) -> Iterator[Callable[[float, np.ndarray], None]]:
    """Yield ``write_frame(time, bgr_pixels)`` for an MP4 file with the frame size of ``source``."""
    av = _import_av(path)
    height, width = (side + side % 2 for side in source.shape)  # Chroma subsampling needs even sides.
    last_timestamp, duration = -1, round(1 / (source.frame_rate * _OUTPUT_TIME_BASE))

    def write_frame(time: float, pixels: np.ndarray) -> None:
        nonlocal last_timestamp, duration
        frame = av.VideoFrame.from_ndarray(pixels, format='bgr24')  # The encoder resizes it.
        frame.pts, frame.time_base = max(round(time / _OUTPUT_TIME_BASE), last_timestamp + 1), _OUTPUT_TIME_BASE
        last_timestamp, duration = frame.pts, frame.pts - last_timestamp if time else duration
        for packet in stream.encode(frame):
            packet.duration = duration  # The muxer uses it only for the last frame.
            container.mux(packet)

    with write_atomically(path) as temporary_path, temporary_path.open('wb') as file, av.open(file, 'w') as container:
        stream = container.add_stream('mpeg4', source.frame_rate, dict(qmin='3', qmax='3'))
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.time_base = width, height, _OUTPUT_TIME_BASE
        if source.pixel_aspect_ratio:
            encoder.sample_aspect_ratio = source.pixel_aspect_ratio
        yield write_frame
        container.mux(stream.encode())
