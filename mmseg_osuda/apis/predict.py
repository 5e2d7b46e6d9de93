"""``mmseg-osuda predict``."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..inference.acceleration import accelerate_predictor
from ..inference.batch_predictor import BatchPredictor
from ..inputs.image_set import ImageSet, ImagesLike, check_images, check_pipeline, find_input_images, open_if_video
from ..inputs.pipeline_spec import PipelineSpec
from ..inputs.read_options import ReadOptions
from ..inputs.source_model import ConfigLike, SourceModel
from ..io.video import Video
from ..pseudo_labels.adapted_predictor import build_adapted_predictor
from ..reports.mask_writer import MaskWriter, compute_output_names
from ..reports.prelabel_writer import PrelabelWriter, check_format_option
from ..reports.video_writer import get_frame_name, write_frame_masks, write_overlay_video
from ..utils.files import lock_directory
from ..utils.ranks import run_on_ranks
from ..utils.sharding import select_shard
from .command_context import Device, enter_command_context, start_command_ranks
from .model_options import read_model_with_options
from .predict_request import build_request, check_output_directory, read_resumed_request, start_run


def predict(
    config: ConfigLike,
    checkpoint: str | Path,
    images: ImagesLike,
    out: str | Path,
    adapt: bool = False,
    *,
    format: str | None = None,
    confidence: bool = False,
    float32: bool = False,
    resume: bool = False,
    options: Mapping[str, Any] | None = None,
    scale: float | str | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    nodata: float | None = None,
    device: Device = None,
    devices: int = 1,
    quiet: bool = False,
) -> list[Path]:
    """Write ``out/masks`` and ``out/overlays``, in the images' directory structure, and return the masks' paths.

    The arguments are those of the command, described in docs/commands.md.
    """
    out, read_options = Path(out).expanduser(), ReadOptions(scale, bands, value_range, nodata)
    check_output_directory(out, resume)
    check_format_option(format, images)
    with enter_command_context(device, quiet), start_command_ranks(devices, device, [config]):
        source_model = read_model_with_options(config, checkpoint, options)
        image_list, video = find_input_images(images, source_model), open_if_video(images)
        names = {} if video else compute_output_names(image_list.root, image_list.files)
        image_set = check_images(image_list, source_model, options=read_options)
        pipeline = check_pipeline(image_set, source_model)
        phase = 'Adapting and predicting' if adapt else 'Predicting'
        build_predictor = partial(_build_predictor, source_model, image_set, pipeline, video, adapt, float32)
        writer = MaskWriter(out, source_model.classes, image_set, names, confidence)
        prelabel_writers = {format: PrelabelWriter(writer, format)} if format else {}
        flags = dict(adapt=adapt, float32=float32, confidence=confidence)
        with lock_directory(out):
            check_output_directory(out, resume)
            request = build_request(source_model, writer, pipeline) | flags
            stored_request = read_resumed_request(request, source_model, writer, pipeline)
            for name in stored_request.get('formats', ()):  # The files of an earlier --format would become stale.
                prelabel_writers[name] = prelabel_writers.get(name) or PrelabelWriter(writer, name)
            start_run(out, dict(request, formats=list(prelabel_writers)), stored_request)
            writer.write_class_list()
            if not video:
                if files := writer.list_pending_files():
                    run_on_ranks(lambda: writer.write_images(select_shard(files), build_predictor().predict, phase))
                for prelabel_writer in prelabel_writers.values():
                    prelabel_writer.write_prelabels()
                return writer.list_mask_paths()
            indices = [
                i for i in range(video.frame_count) if not writer.get_mask_path(get_frame_name(video, i)).exists()
            ]
            run_on_ranks(
                lambda: write_frame_masks(
                    writer, video, set(select_shard(indices)), image_set, build_predictor().predict, phase
                )
            )
            return write_overlay_video(writer, out / 'overlays' / f'{video.path.stem}.mp4', video, image_set)


def _build_predictor(
    source_model: SourceModel, images: ImageSet, pipeline: PipelineSpec, video: Video | None, adapt: bool, float32: bool
) -> BatchPredictor:
    """Return the fastest predictor that matches the plain one on a few images or tiles of the most common size."""
    if adapt:
        predictor = build_adapted_predictor(source_model, images, pipeline, not float32)
    else:
        predictor = source_model.build_predictor(pipeline)
    tiles_by_size: dict[Any, list[Path]] = defaultdict(list)
    for file in images.files:
        tiles_by_size[images.scale.tile if images.is_tiled(file) else images.shapes[file]] += images.list_tiles(file)
    tiles = max(tiles_by_size.values(), key=len)
    count = len(tiles) * video.frame_count // len(images.files) if video else len(tiles)
    return accelerate_predictor(predictor, tiles, images.load, count, allow_bfloat16=not float32)
