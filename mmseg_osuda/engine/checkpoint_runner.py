"""A Runner that loads checkpoints without executing code, and saves them atomically."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.runner import CheckpointLoader, Runner

from ..io.checkpoints.checkpoint_reader import load_checkpoint_safely
from ..io.checkpoints.unpickling import is_placeholder
from ..io.checkpoints.unwrapping import extract_weights
from ..utils.files import write_atomically

_LOCAL_FILE_SCHEME = ''  # MMEngine's prefix for a path with no scheme.


@contextmanager
def _use_checkpoint_loader(loader: Callable[[str, Any], Any]) -> Iterator[None]:
    """Temporarily replace MMEngine's loader, which executes pickled code or, upstream with torch 2.6, fails."""
    original_loader = CheckpointLoader._schemes[_LOCAL_FILE_SCHEME]
    CheckpointLoader.register_scheme(_LOCAL_FILE_SCHEME, loader, force=True)
    try:
        yield
    finally:
        CheckpointLoader.register_scheme(_LOCAL_FILE_SCHEME, original_loader, force=True)


def _load_for_runner(filename: str, map_location: Any) -> dict[str, Any]:
    content = load_checkpoint_safely(filename, map_location)
    weights = extract_weights(content, filename)
    checkpoint = dict(content if isinstance(content, dict) else {}, state_dict=weights)
    if isinstance(meta := checkpoint.get('meta'), dict):
        meta.pop('config', None)  # The Runner would execute this string as an MMSeg 0.x config.
    schedulers = checkpoint.get('param_schedulers', [])
    for state in chain(*schedulers.values()) if isinstance(schedulers, dict) else schedulers:
        # OneCycleLR saves one of its methods. Without that entry, the new scheduler's method is used.
        for key in [key for key, value in state.items() if is_placeholder(value)]:
            del state[key]
    return checkpoint


class SafeCheckpointRunner(Runner):
    def _init_model_weights(self) -> None:
        with _use_checkpoint_loader(load_checkpoint_safely):
            super()._init_model_weights()

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> Any:
        with _use_checkpoint_loader(_load_for_runner):
            return super().load_checkpoint(filename, *args, **kwargs)

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Save atomically. The stock Runner writes in place, so a kill or a full disk leaves a truncated file."""
        if '://' in str(out_dir):
            return super().save_checkpoint(out_dir, filename, *args, **kwargs)
        with write_atomically(Path(out_dir, filename)) as temporary_path:
            super().save_checkpoint(str(temporary_path.parent), temporary_path.name, *args, **kwargs)
