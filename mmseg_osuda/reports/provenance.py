"""The record of how a saved model was made, which its checkpoint holds as ``meta['provenance']``."""

from typing import Any

from ..recipes.plan import Plan
from ..recipes.previous_run import list_ancestor_digests
from ..recipes.run_directory import RunDirectory
from ..selection.candidates import Candidate
from ..utils.files import read_json
from ..utils.version import VERSION


def describe_provenance(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    """Return the entries that docs/commands.md lists."""
    source_digest, previous = read_json(plan.run_directory.request)['checkpoints'][0], plan.inputs.input_paths.previous
    return dict(
        source_sha256=source_digest,
        ancestor_sha256=[*(list_ancestor_digests(RunDirectory(previous)) if previous else ()), source_digest],
        method=plan.recipe.name,
        candidate=candidate.name,
        version=VERSION,
        value_ranges=plan.inputs.source_model.dataset_meta.get('value_ranges'),
    )
