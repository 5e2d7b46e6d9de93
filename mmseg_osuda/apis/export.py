"""``mmseg-osuda export``."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..datasets.transforms.loading import LoadRasterImage, get_display_image
from ..datasets.transforms.tracked_compose import build_transform, get_transform_name
from ..inference import batch_predictor
from ..inference.batch_predictor import BatchPredictor
from ..inference.exporting.graph_check import (
    CheckImage,
    GraphMismatchError,
    Reference,
    compare_with_reference,
    compute_references,
    compute_resized_references,
    format_size,
    generate_check_image,
)
from ..inference.exporting.mask_graph import MaskGraph
from ..inference.exporting.traceable_transforms import convert_transforms
from ..inference.onnx_network import create_session, is_onnx_runtime_installed
from ..inference.prediction import Prediction
from ..inputs.decoding import build_loader_config
from ..inputs.image_set import ImagesLike, check_images, find_input_images
from ..inputs.pipeline_spec import PipelineSpec, read_pipeline_spec
from ..inputs.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from ..inputs.source_model import ConfigLike, SourceModel
from ..inputs.tile_sampling import sample_tiles
from ..models.layers.norm_layers import override_attributes
from ..utils.errors import InputError, format_error, is_out_of_memory
from ..utils.files import write_atomically
from ..utils.logger import logger
from ..utils.sampling import select_evenly_spaced_indices
from .command_context import enter_command_context
from .model_options import read_model_with_options

_MAX_CHECK_IMAGES = 4
_MAX_ERROR_LENGTH = 300


@dataclass(frozen=True)
class ExportResult:
    """The ONNX file, the image sizes that it was checked at, and its lowest pixel agreement with `predict`."""

    path: Path
    checked_sizes: list[str]
    min_agreement: float

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self), path=str(self.path))

    def __str__(self) -> str:
        return (
            f'Wrote {self.path}\nIn ONNX Runtime, at least {self.min_agreement:.3%} of the pixels equal those of '
            f'`predict` at {", ".join(self.checked_sizes)}.'
        )


def export(
    config: ConfigLike,
    checkpoint: str | Path,
    out: str | Path,
    images: ImagesLike | None = None,
    *,
    size: Sequence[int] | None = None,
    options: Mapping[str, Any] | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    quiet: bool = False,
) -> ExportResult:
    """Write the new ONNX file ``out``, which maps an RGB image to its mask. docs/export.md describes the arguments.

    Raises:
        InputError: The model cannot be exported, or the graph differs from `predict`. Nothing is written.
    """
    out = Path(out).expanduser()
    _check_arguments(out, size)
    with enter_command_context('cpu', quiet):
        source_model = read_model_with_options(config, checkpoint, options)
        loader = _build_loader(source_model)
        user_images = (
            [] if images is None else _read_images(images, source_model, ReadOptions(None, bands, value_range))
        )
        base_images = user_images or [generate_check_image()]
        example = base_images[0].resize(size[::-1] if size else source_model.crop_size)
        pipeline = read_pipeline_spec(source_model.config, _load_image(loader, example))
        graph = _build_graph(source_model, loader, pipeline)
        predict = partial(_predict_image, source_model.build_predictor(pipeline), loader)
        if size:
            references = compute_references(predict, [image.resize(size[::-1]) for image in base_images])
        else:
            references = compute_resized_references(predict, base_images, source_model.crop_size)
            references += compute_references(predict, user_images)
        serialized, min_agreement = _export_and_compare(graph, references, bool(size), source_model.config_path)
        with write_atomically(out) as temporary_path:
            temporary_path.write_bytes(_finalize_model(serialized, source_model, loader))
        checked_sizes = dict.fromkeys(format_size(reference.image) for reference in references)
        return ExportResult(out, list(checked_sizes), min_agreement)


def _check_arguments(out: Path, size: Sequence[int] | None) -> None:
    if not is_onnx_runtime_installed():
        raise InputError("export needs onnx and onnxruntime. Run: pip install 'mmseg-osuda[onnx]'")
    if out.exists():
        raise InputError(f'{out} already exists. Give --out the path of a new file, such as model.onnx.')
    if size is not None and (len(size) != 2 or min(size) < 1):
        raise InputError(f'--size is {size}. Give a positive width and height in pixels.')


def _build_loader(source_model: SourceModel) -> Any:
    config = build_loader_config(source_model, DEFAULT_READ_OPTIONS)
    if config['type'] != 'LoadRasterImage' or source_model.channel_count not in (1, 3):
        raise InputError(
            f'{source_model.config_path} reads {source_model.channel_count} channel(s) with '
            f'{get_transform_name(config)}, but an exported graph takes 8-bit RGB. Run the model with `predict`.'
        )
    return build_transform(config)


def _read_images(images: ImagesLike, source_model: SourceModel, read_options: ReadOptions) -> list[CheckImage]:
    """Return a few of ``images``, or of their tiles if `predict` would split them."""
    image_list = find_input_images(images, source_model)
    indices = select_evenly_spaced_indices(len(image_list.files), _MAX_CHECK_IMAGES)
    image_list = image_list._replace(files=[image_list.files[index] for index in indices])
    image_set = sample_tiles(check_images(image_list, source_model, options=read_options), max_count=_MAX_CHECK_IMAGES)
    return [
        CheckImage(str(file), np.ascontiguousarray(get_display_image(image_set.load(file))[..., ::-1]))
        for file in image_set.files
    ]


def _load_image(loader: LoadRasterImage, image: CheckImage) -> dict:
    return loader.build_results(image.pixels, None, image.name)


def _predict_image(predictor: BatchPredictor, loader: LoadRasterImage, image: CheckImage) -> Prediction:
    """Predict at the network's full resolution, as the graph does. ``predict`` downsamples very large outputs."""
    with override_attributes([batch_predictor], MAX_PREDICTION_VALUES=math.inf):
        [prediction] = predictor.predict([_load_image(loader, image)])
    return prediction


def _build_graph(source_model: SourceModel, loader: LoadRasterImage, pipeline: PipelineSpec) -> MaskGraph:
    unsupported = [f"the segmentor's own {method}" for method in source_model.overridden_methods]
    if len(pipeline.tta_pipelines) > 1:
        unsupported.append('TestTimeAug')
    if not pipeline.is_pack_lossless:
        unsupported.append(f'the transform {get_transform_name(pipeline.pack_transform)}')
    if unsupported:
        raise InputError(
            f'{source_model.config_path} uses {" and ".join(unsupported)}, which cannot be exported. '
            'Export a copy of the config without that, or run the model with `predict`.'
        )
    transforms = convert_transforms(list(map(build_transform, pipeline.transforms)), source_model.config_path)
    return MaskGraph(source_model.build_model(), loader, transforms, source_model.size_constraint)


def _export_and_compare(
    graph: MaskGraph, references: Sequence[Reference], is_size_fixed: bool, config_path: Path
) -> tuple[bytes, float]:
    """Return the graph, traced on the first reference's image, and its lowest agreement with ``references``."""
    logger.info('Exporting the graph, and comparing it with `predict`.')
    try:
        # Tracing takes values that depend on the pixels as constants, so the traced image is not one that is checked.
        serialized = graph.serialize(255 - torch.from_numpy(references[0].image.pixels), is_size_fixed)
        session = create_session(serialized)
        return serialized, min(compare_with_reference(session, reference) for reference in references)
    except Exception as error:  # The exporter and the runtime raise many types for an unsupported operator.
        if is_out_of_memory(error):
            raise
        cause = str(error) if isinstance(error, GraphMismatchError) else format_error(error)[:_MAX_ERROR_LENGTH]
        fix = 'Run the model with `predict`.'
        if not is_size_fixed:
            fix = 'Try --size WIDTH HEIGHT, which exports it for one image size.'
        raise InputError(f'{config_path} does not export, so nothing was written ({cause}). {fix}') from error


def _finalize_model(serialized: bytes, source_model: SourceModel, loader: LoadRasterImage) -> bytes:
    """Add the metadata, and remove the output ``scores``, which only the comparison needs."""
    onnx = import_module('onnx')
    model = onnx.load_from_string(serialized)
    del model.graph.output[1:]
    metadata: dict[str, Any] = dict(classes=source_model.classes.names, palette=source_model.classes.palette)
    if value_ranges := loader.options.dtype_ranges:
        metadata['value_ranges'] = value_ranges
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()
