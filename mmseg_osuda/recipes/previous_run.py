"""``--previous``: a further round starts from the model and the annotations of a finished run."""

from dataclasses import replace
from pathlib import Path

from ..inputs.adaptation_inputs import InputPaths
from ..io.checkpoints.checkpoint_reader import read_provenance
from ..utils.digests import compute_file_digest
from ..utils.errors import InputError
from ..utils.files import read_json
from .run_directory import RunDirectory


def list_ancestor_digests(directory: RunDirectory) -> list[str]:
    """Return the SHA-256 of the checkpoint that each round up to this finished one started from."""
    return read_provenance(directory.model).get('ancestor_sha256') or read_json(directory.request)['checkpoints'][:1]


def continue_previous_run(paths: InputPaths, previous: str | Path | None) -> InputPaths:
    """Return ``paths`` with the saved model and the annotations of the run in the directory ``previous``, if any.

    Raises:
        InputError: That run is unfinished, or ``paths.checkpoint`` is neither its model nor one that it came from.
    """
    if previous is None:
        return paths
    directory = RunDirectory(Path(previous).expanduser().absolute())
    if missing := [path for path in (directory.summary, directory.model, directory.request) if not path.is_file()]:
        raise InputError(f'{missing[0]} does not exist. Pass the --out of a finished `adapt` as --previous.')
    lineage = {compute_file_digest(directory.model), *list_ancestor_digests(directory)}
    if compute_file_digest(paths.checkpoint) not in lineage:
        raise InputError(
            f'{directory.model} was not adapted from {paths.checkpoint}. Pass it, or its source model, as CHECKPOINT.'
        )
    listing = directory.get_listing_path('known')
    return replace(
        paths,
        checkpoint=directory.model,
        previous=directory.root,
        previous_annotations=listing if listing.exists() else None,
    )
