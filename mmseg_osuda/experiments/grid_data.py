"""Finds the files and directories that a protocol's runs will read, without opening them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..datasets.downloaded import DownloadedDataset
from ..utils.dataset_configs import get_dataset_class
from ..utils.errors import InputError, format_truncated_list

# The arguments of `adapt` and `evaluate` that are paths. `encoder` may be a name on the hub.
_PATH_ARGUMENTS = (
    'images', 'labels', 'source_images', 'source_labels', 'val_images', 'val_labels', 'target_labels', 'answers',
    'teachers',
)  # fmt: skip
# The keys under which a data set config nests data sets that are read with their labels.
_NESTED_DATASET_KEYS = ('dataset', 'datasets', 'labelled')
_MAX_LISTED = 10


def _iterate_paths(source: Any, with_labels: bool = False) -> Iterator[Path]:
    """Yield the local paths in ``source``: a path, a data set config, or a list of those. URLs are skipped."""
    if isinstance(source, str | Path):
        if '://' not in str(source):
            yield Path(source).expanduser()
    elif isinstance(source, Mapping):
        yield from _iterate_dataset_paths(source, with_labels)
    elif isinstance(source, list | tuple):
        for item in source:
            yield from _iterate_paths(item, with_labels)


def _iterate_dataset_paths(dataset: Mapping[str, Any], with_labels: bool) -> Iterator[Path]:
    yield from _iterate_paths([dataset.get(key) for key in _NESTED_DATASET_KEYS], with_labels)
    yield from _iterate_paths(dataset.get('images'))
    if dataset.get('backend_args'):  # Its files are not local.
        return
    dataset_class, prefixes = get_dataset_class(dataset), dataset.get('data_prefix') or {}
    parts = [prefixes.get('img_path'), prefixes.get('seg_map_path') if with_labels else None, dataset.get('ann_file')]
    if isinstance(dataset_class, type) and issubclass(dataset_class, DownloadedDataset):
        parts = []  # Its layout is fixed, so it ignores these keys.
    for root in _iterate_paths(dataset.get('data_root') or '.'):
        yield root
        yield from (root / part for part in _iterate_paths(parts))


def iterate_input_paths(config: Mapping[str, Any], train: bool) -> Iterator[Path]:
    """Yield the paths of the data and the initial checkpoints that ``grid_worker`` reads for ``config``."""
    model = config.get('model', {})
    sources = model.get('sources') or model.get('decode_head', {}).get('sources') or ()
    yield from _iterate_paths([source.get('checkpoint') for source in sources])
    if config.get('load_from') != 'none':
        yield from _iterate_paths(config.get('load_from'))
    if case := config.get('no_harm'):
        yield from _iterate_paths([case.get(name) for name in ('images', 'labels', 'test', 'source_test')])
        return
    arguments = config.get('evaluate') or config.get('adapt') or config.get('label') or {}
    yield from _iterate_paths([arguments.get(name) for name in _PATH_ARGUMENTS])
    yield from _iterate_paths((config.get('user') or {}).get('labels'))
    test_set = config.get('test_set') or {}
    yield from _iterate_paths([test_set.get('images'), test_set.get('labels')])
    if config.get('evaluate') or config.get('label') or test_set:
        return
    loaders = ['test_dataloader']
    if config.get('adapt'):
        yield from _iterate_paths(list((config.get('teachers') or {}).values()))
    elif train:
        loaders.append('train_dataloader')
        yield from _iterate_paths(model.get('target'))
    yield from _iterate_paths([(config.get(loader) or {}).get('dataset') for loader in loaders], with_labels=True)
    hooks = [*(config.get('default_hooks') or {}).values(), *(config.get('custom_hooks') or ())]
    yield from _iterate_paths([hook.get('images') for hook in hooks if hook])


def check_paths_exist(paths: Iterable[Path]) -> None:
    """Raise an `InputError` that lists the missing ``paths``, except those inside a missing directory."""
    missing = {path for path in set(paths) if not path.exists()}
    if outermost := sorted(path for path in missing if missing.isdisjoint(path.parents)):
        raise InputError(
            f'No run was started, because these paths are missing: {format_truncated_list(outermost, _MAX_LISTED)}. '
            f'Create or link them (relative to {Path.cwd()}), or exclude the runs that read them with --only.'
        )
