"""Upgrades what earlier versions stored. No other module knows that an earlier version existed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config

from .utils.digests import compute_settings_digest, get_file_signatures
from .utils.errors import InputError
from .utils.files import write_json
from .utils.sampling import select_evenly_spaced_indices

# The registry names in the saved configs of versions 0.1 and 0.2, and their current names.
_RENAMED_TYPES = dict(
    LoadPhoto='LoadRasterImage',
    ImageSteps='TrackedCompose',
    RandomColours='RandomColourJitter',
    LoadOwnLabel='LoadCustomLabel',
    LoadOwnTiles='LoadCustomTiles',
)
_STORED_TYPES = {current: stored for stored, current in _RENAMED_TYPES.items()}
# The `selection` entry of the runs whose config has none, and the methods to which it applies.
_CONSISTENCY_SELECTION = dict(
    by_consistency=True, source_fractions=(0.25, 0.4, 0.75), min_source_fraction_without_labels=0.4
)
_CONSISTENCY_METHODS = ('source-free', 'multi-source', 'one-shot', 'source-and-target')


def _iterate_entries(node: Any) -> Iterator[Any]:
    """Yield every mapping in a nested config."""
    if isinstance(node, Mapping | Config):
        yield node
        node = list(node.values())
    for child in node if isinstance(node, list | tuple) else ():
        yield from _iterate_entries(child)


def _rename_types(node: Any, names: Mapping[str, str]) -> Any:
    """Return ``node`` with each ``type`` mapped through ``names``. It is copied only if one changes."""

    def find_entries(root: Any) -> list[Any]:
        return [entry for entry in _iterate_entries(root) if str(entry.get('type')) in names]

    if find_entries(node):
        node = deepcopy(node)
        for entry in find_entries(node):
            entry['type'] = names[entry['type']]
    return node


def restore_stored_names(settings: Any) -> Any:
    """Return ``settings`` with the registry names under which stored digests were computed, so that those match."""
    return _rename_types(settings, _STORED_TYPES)


def migrate_config(config: Any) -> Any:
    """Return a saved config with the current registry names and ``runner_type``. Any other config is unchanged."""
    config = _rename_types(config, _RENAMED_TYPES)
    strict_load = (config.get('default_hooks') or {}).get('strict_load')
    if isinstance(strict_load, Mapping) and strict_load.get('type') == 'StrictLoadHook' and 'runner_type' not in config:
        config = deepcopy(config)  # Version 0.1's `default_runtime.py` had this hook, and did not name the runner.
        config['runner_type'] = 'AdaptationRunner'
    return config


def migrate_selection_settings(config: Config, method: str) -> Config:
    """Return the config of a run of ``adapt --method METHOD``, with a ``selection`` entry."""
    if 'selection' not in config:
        config = deepcopy(config)
        config.selection = dict(_CONSISTENCY_SELECTION if method in _CONSISTENCY_METHODS else {})
    return config


def migrate_request(stored_request: dict, request: dict, options: Mapping[str, Any]) -> dict:
    """Return the content of ``request.json`` with the keys of ``request``, computed in the current way.

    Args:
        request: The resuming command's, which a key that was not recorded is taken to match.
        options: All of the resuming command's ``--cfg-options``.
    """
    stored_request = dict(target_labels=None, time_budget=None) | stored_request  # Earlier versions lack these.
    if stored_request['options'] == compute_settings_digest(options):  # Its digest covered the changeable options too.
        stored_request['options'] = request['options']
    return {key: stored_request.get(key, value) for key, value in request.items()}


def migrate_predict_request(
    stored_request: dict,
    request: dict,
    settings: Sequence[Any],
    file_lists: Sequence[Sequence[Path]],
    compute_content_digest: Callable[[Sequence[Path]], str],
) -> dict:
    """Return ``predict``'s stored request in the current form. Earlier ones have one digest for all images.

    That covers their sizes and times or, in a request that has ``classes``, their contents.

    Args:
        settings: The resuming command's model config, image loader config, pipelines and tile size.
        file_lists: The sets of the resuming command's images that the run may have been started with.
    """
    if 'files' in stored_request:
        return stored_request
    signatures = (
        [list(map(Path.resolve, files)), compute_content_digest(files)]
        if 'classes' in stored_request
        else get_file_signatures(map(Path.resolve, files), True)
        for files in file_lists
    )
    digests = dict(
        config=[compute_settings_digest([settings[0], restore_stored_names(settings[1]), *settings[2:]])],
        images=list(map(compute_settings_digest, signatures)),
    )
    matching = {key: request[key] for key in digests if stored_request[key] in digests[key]}
    return request | dict(confidence=False) | stored_request | matching


def find_stored_bit_depth(config: Config) -> int | None:
    """Return the bit depth that version 0.2 inferred for a run's 16-bit images, preferably for the target's."""
    entries = list(_iterate_entries(config))
    entries = [*_iterate_entries([entry.get('load_pipeline') for entry in entries]), *entries]
    loaders = (entry for entry in entries if entry.get('type') in ('LoadPhoto', 'LoadRasterImage'))
    return next((loader['bits'] for loader in loaders if 'bits' in loader), None)


def check_run_resumable(
    root: Path, stored_request: dict, config: Config, model: Mapping, loader: Mapping, options: Mapping[str, Any]
) -> None:
    """Check an unfinished run of version 0.1, whose request has no digest of the model or the pipeline.

    Args:
        root, stored_request, config: The run's directory, its unmigrated request and its saved config.
        model, loader, options: The resuming command's model config, image loader config and ``--cfg-options``.

    Raises:
        InputError: The run normalised or decoded its images in another way than the command would.
    """
    if 'models' in stored_request:
        return
    if 'value_range' in loader:
        raise InputError(
            f'Cannot resume {root}: the version that started it had no --range, and read 12-bit images as nearly '
            'black. Use a new --out.'
        )
    if any('data_preprocessor' in key for key in options):
        return
    for key in ('mean', 'std', 'bgr_to_rgb'):
        value, stored_value = model['data_preprocessor'].get(key), config.model.segmentor.data_preprocessor.get(key)
        if value != stored_value:
            raise InputError(
                f"Cannot resume {root}: data_preprocessor.{key}={value} differs from the run's {key}={stored_value}. "
                "Pass the run's CONFIG, or use a new --out."
            )


def migrate_source_hold_out(listing_path: Path) -> None:
    """Write an empty source hold-out for a run of version 0.1, which trained on every source image."""
    if not listing_path.exists():
        write_json(listing_path, [])


def migrate_label_manifest(manifest: dict, hold_out: int, encoder_digests: Mapping[str, str | None]) -> dict:
    """Return a pseudo-label manifest with every current key.

    Args:
        hold_out, encoder_digests: The resumed run's, which a manifest that does not record them is taken to match.
    """
    image_count = len(manifest['images'])
    held_out = select_evenly_spaced_indices(image_count, hold_out)  # Version 0.1 did not split by groups.
    trained_on = sorted(set(range(image_count)) - set(held_out))
    defaults = dict(hold_out=hold_out, held_out=held_out, trained_on=trained_on, agreement=[], teachers=[])
    return defaults | manifest | dict(encoders={**encoder_digests, **manifest.get('encoders', {})})


def migrate_summary(summary: dict) -> dict:
    """Return the content of ``summary.json`` with the keys that the command prints."""
    guard = summary['guard']
    summary = dict(selection=guard and dict(guard, chosen_by='guard'), source_domain=None, rejected=None) | summary
    if summary['validation']:
        summary['validation'] = dict(adapted=None) | summary['validation']
    return summary


def restore_stored_label_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `LabellingSettings` as a manifest's digest covers them: without the unset ones that version 0.1 lacked."""
    added_keys = 'only_refined', 'candidates', 'second_view'
    return {key: value for key, value in settings.items() if value or key not in added_keys}
