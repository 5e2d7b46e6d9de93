"""Writes a mask for each frame of a video, and the overlay video."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ..datasets.transforms.loading import get_display_image
from ..inference.prediction import PredictFunction
from ..inputs.image_set import ImageSet
from ..io.video import Frame, Video, open_video_writer
from ..utils.progress import track_progress
from ..utils.threads import map_in_threads
from ..utils.virtual_paths import make_frame_path
from .mask_writer import MaskWriter


def get_frame_name(video: Video, index: int) -> Path:
    return Path(make_frame_path(video.path, index).name)


def _load_frame(video: Video, images: ImageSet, frame: Frame) -> dict:
    loader = images.load_transform
    return loader.load_raster(loader.open_array(frame.pixels), make_frame_path(video.path, frame.frame_index))


def write_frame_masks(
    writer: MaskWriter, video: Video, indices: Collection[int], images: ImageSet, predict: PredictFunction, phase: str
) -> None:
    """Predict the frames with these ``indices``, with the loader and the scale of ``images``."""
    frames = track_progress(video.iterate_frames(indices), phase, len(indices))
    if not images.scale.requires_tiling(video.shape):
        samples = map_in_threads(
            lambda f: (get_frame_name(video, f.frame_index), _load_frame(video, images, f)), frames
        )
        writer.write_untiled(samples, predict)
        return
    for index, _, pixels in frames:
        raster, path = images.load_transform.open_array(pixels), make_frame_path(video.path, index)
        strips = images.predict_strips(raster, path, predict, writer.class_count)
        writer.write_mask(get_frame_name(video, index), raster.shape, strips)


def write_overlay_video(writer: MaskWriter, path: Path, video: Video, images: ImageSet) -> list[Path]:
    """Draw the frames' masks, which must exist, and return their paths."""

    def draw_frame(frame: Frame) -> tuple[Path, float, np.ndarray]:
        name, image = get_frame_name(video, frame.frame_index), get_display_image(_load_frame(video, images, frame))
        return writer.get_mask_path(name), frame.time, writer.load_overlay(name, image)

    mask_paths = []
    overlays: Iterator = map_in_threads(draw_frame, video.iterate_frames())
    with open_video_writer(path, video) as write_frame:
        for mask_path, time, overlay in track_progress(overlays, 'Writing the video', video.frame_count):
            write_frame(time, overlay)
            mask_paths.append(mask_path)
    return mask_paths
