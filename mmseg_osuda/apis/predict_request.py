"""``.request.json``: what the outputs of ``predict`` depend on, which decides those that ``--resume`` keeps."""

from collections.abc import Mapping
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

from ..inputs.image_set import ImageSet
from ..inputs.pipeline_spec import PipelineSpec
from ..inputs.source_model import SourceModel
from ..io.image_files import compute_content_digest
from ..migrations import migrate_predict_request, restore_stored_names
from ..reports.mask_writer import MaskWriter, list_image_outputs
from ..utils.digests import compute_file_digest, compute_settings_digest
from ..utils.errors import InputError, format_truncated_list
from ..utils.files import TEMPORARY_FILE_PREFIX, check_output_directory_empty, read_json, write_json
from ..utils.logger import logger
from ..utils.threads import map_in_threads

_REQUEST_FILE_NAME = '.request.json'
# By an image's relative path: the `name` of its outputs, and the `digest` of what its mask alone depends on.
_FileRecords = Mapping[str, Mapping[str, str]]


def check_output_directory(out: Path, resume: bool) -> None:
    """Raise `InputError` unless ``out`` is empty, or ``resume`` is set and it holds a run."""
    has_run = (out / _REQUEST_FILE_NAME).exists()
    if not (resume and has_run):
        check_output_directory_empty(out, ', or add --resume to continue that run' if has_run else '')


def build_request(source_model: SourceModel, writer: MaskWriter, pipeline: PipelineSpec) -> dict[str, Any]:
    """Return the record of each image in ``files``, and digests of what all masks depend on."""
    classes, images = source_model.classes, writer.images
    # A large image adds the tiling wrapper, and any image may widen the range of the overlays. Neither changes a mask.
    loader = images.loader['loader'] if images.loader['type'] == 'LoadCustomTiles' else images.loader
    loader = {key: value for key, value in loader.items() if key != 'shown_range'}
    video_digest = None if writer.names else _compute_image_digest(images, images.files[0])
    digests = map_in_threads(lambda file: _compute_image_digest(images, file), writer.names)
    return dict(
        config=compute_settings_digest([source_model.model, restore_stored_names(loader), pipeline.tta_pipelines]),
        checkpoint=compute_file_digest(source_model.checkpoint_path),
        images=compute_settings_digest([images.root.resolve(), video_digest]),
        classes=compute_settings_digest([classes.names, classes.palette, classes.reduce_zero_label]),
        files={
            file.relative_to(images.root).as_posix(): dict(name=name.as_posix(), digest=digest)
            for (file, name), digest in zip(writer.names.items(), digests, strict=True)
        },
    )


def _compute_image_digest(images: ImageSet, file: Path) -> str:
    tile_size = images.scale.tile if images.is_tiled(file) else None
    return compute_settings_digest([compute_content_digest([file]), tile_size])


def read_resumed_request(
    request: dict[str, Any], source_model: SourceModel, writer: MaskWriter, pipeline: PipelineSpec
) -> dict[str, Any]:
    """Return the request of the run in the output directory, or an empty one if there is none.

    Raises:
        InputError: It differs from ``request`` in more than its files.
    """
    out, images = writer.directory, writer.images
    if not (out / _REQUEST_FILE_NAME).exists():
        return {}
    settings = source_model.model, images.loader, pipeline.tta_pipelines, images.scale.tile
    pending_files = set(writer.list_pending_files())
    file_lists = images.files, [file for file in images.files if file not in pending_files]
    stored_request = migrate_predict_request(
        read_json(out / _REQUEST_FILE_NAME), request, settings, file_lists, compute_content_digest
    )
    if changed := [key for key in request if key != 'files' and stored_request.get(key) != request[key]]:
        hint = ' If new images have changed the default scale, pass --scale.' if changed == ['config'] else ''
        raise InputError(
            f"Cannot resume {out}: these differ from the run's: {format_truncated_list(changed)}. "
            f"Pass the run's arguments, or use a new --out.{hint}"
        )
    return stored_request


def start_run(out: Path, request: dict[str, Any], stored_request: Mapping[str, Any]) -> None:
    """Move away the outputs that ``request`` makes stale, and only then store it, so that no interruption hides one."""
    for temporary_file in out.rglob(f'{TEMPORARY_FILE_PREFIX}*'):
        temporary_file.unlink()
    records = _update_outputs(out, request['files'], stored_request['files']) if stored_request else request['files']
    write_json(out / _REQUEST_FILE_NAME, dict(request, files=records))


def _update_outputs(out: Path, records: _FileRecords, stored_records: _FileRecords) -> _FileRecords:
    """Keep only valid outputs, under their current names. Return ``records`` plus those of absent images."""
    names, absent_records, changed_paths, renames = {record['name'] for record in records.values()}, {}, [], {}
    replaced_directory = next(filterfalse(Path.exists, (out / f'.replaced/{number}' for number in count(1))))
    for path, stored in stored_records.items():
        if path not in records and stored['name'] not in names:
            absent_records[path] = stored
        elif path not in records or records[path]['digest'] != stored['digest']:
            changed_paths.append(path)
            for output in filter(Path.exists, list_image_outputs(out, stored['name'])):  # It may hold a user's edits.
                (destination := replaced_directory / output.relative_to(out)).parent.mkdir(parents=True, exist_ok=True)
                output.replace(destination)
        elif records[path]['name'] != stored['name']:  # Another image with its stem was added or removed.
            renames[stored['name']] = records[path]['name']
    for names_before_and_after in renames.items():
        for output, renamed in zip(*(list_image_outputs(out, name) for name in names_before_and_after), strict=True):
            if output.exists():
                output.replace(renamed)
    messages = {
        'new image(s) will be predicted': [path for path in records if path not in stored_records],
        f'changed image(s) will be predicted again, and their files move to {replaced_directory}': changed_paths,
        'image(s) are gone, and keep their outputs': list(absent_records),
    }
    for message, paths in messages.items():
        if paths:
            logger.info(f'{len(paths)} {message}: {format_truncated_list(paths)}.')
    return {**absent_records, **records}
