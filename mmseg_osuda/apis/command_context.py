"""The context that every command runs in."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TypeAlias

import torch

from ..inputs.adaptation_inputs import InputPaths
from ..inputs.source_model import ConfigLike
from ..io import tile_cache
from ..io.config_files import read_config
from ..pseudo_labels.encoders.disk_cache import use_feature_cache
from ..utils.devices import use_device
from ..utils.global_state import preserve_global_state
from ..utils.logger import suppress_messages
from ..utils.ranks import RankContext, start_ranks
from ..utils.sharding import hide_process_group

Device: TypeAlias = str | torch.device | None


@contextmanager
def enter_command_context(device: Device, quiet: bool) -> Iterator[None]:
    try:
        with preserve_global_state(), hide_process_group(), use_device(device), suppress_messages(quiet):
            yield
    finally:
        tile_cache.clear_cache()


def start_command_ranks(
    count: int, device: Device, configs: Iterable[ConfigLike], *contexts: RankContext
) -> AbstractContextManager[None]:
    """Start the ranks of ``--devices``. Each imports what ``configs`` import, and enters ``contexts``."""
    importers = [partial(lambda config: nullcontext(read_config(config)), config) for config in configs]
    return start_ranks(count, device, [*importers, *contexts])


@contextmanager
def enter_labelling_context(
    paths: InputPaths, out: Path, cache: str | Path | None, device: Device, devices: int, quiet: bool
) -> Iterator[None]:
    """Enter the context of a command that runs the source models and the encoder, on every rank."""
    use_cache, configs = partial(use_feature_cache, out, cache), [paths.config, *(c for c, _ in paths.teachers)]
    with enter_command_context(device, quiet), use_cache(), start_command_ranks(devices, device, configs, use_cache):
        yield
