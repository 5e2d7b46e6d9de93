"""The directory of one run of ``adapt``. It may be moved or copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from mmengine.config import Config

from ..io.config_files import map_values
from ..utils.files import check_output_directory_empty, lock_directory, remove_temporary_files


@dataclass(frozen=True)
class RunDirectory:
    """The paths of a run's files, under the absolute path ``root``."""

    root: Path

    @property
    def config(self) -> Path:
        return self.root / 'config.py'

    @property
    def model(self) -> Path:
        return self.root / 'model.pth'

    @property
    def rejected_model(self) -> Path:
        """The trained weights, if another candidate was saved."""
        return self.root / 'adapted.pth'

    @property
    def report(self) -> Path:
        return self.root / 'report.html'

    @property
    def summary(self) -> Path:
        """Written last, so it marks the run as finished."""
        return self.root / 'summary.json'

    @property
    def work_dir(self) -> Path:
        """The Runner's work directory."""
        return self.root / 'work'

    @property
    def request(self) -> Path:
        """Written first, so it marks the run as started."""
        return self.work_dir / 'request.json'

    @property
    def selection_record(self) -> Path:
        return self.work_dir / 'verdict.json'

    def get_listing_path(self, name: str) -> Path:
        return self.work_dir / 'inputs' / f'{name}.json'

    def get_checkpoint_path(self, index: int) -> Path:
        """Return the path of the run's copy of a source checkpoint. Index 0 is the model, and teachers follow."""
        return self.work_dir / 'inputs' / f'source_{index}.pth'

    def check_usable(self, resume: bool) -> None:
        """Raise `InputError` unless the directory is empty, or ``resume`` is set and it holds a run."""
        if not (resume and self.request.exists()):
            advice = '' if resume else ', or add --resume to continue an unfinished run'
            check_output_directory_empty(self.root, advice)

    @contextmanager
    def lock(self, resume: bool) -> Iterator[None]:
        """Lock the directory against other commands, and against ``tools/train.py``, which locks `work_dir`."""
        with lock_directory(self.root), lock_directory(self.work_dir):
            self.check_usable(resume)
            for directory in (self.root, self.get_checkpoint_path(0).parent):
                remove_temporary_files(directory)
            yield


def relocate_config(config: Any) -> Any:
    """Return a run's config with the paths of its files updated to the directory that it was read from.

    Any other config is returned unchanged.
    """
    if not (isinstance(config, Config) and config.filename):
        return config
    directory = RunDirectory(Path(config.filename).absolute().parent)
    if not directory.request.exists():
        return config
    listing_suffix = str(directory.get_listing_path('target').relative_to(directory.root))
    values: list[Any] = []
    map_values(values.append, config.to_dict())
    listing_paths = (PurePath(value) for value in values if isinstance(value, str) and value.endswith(listing_suffix))
    saved_work_dir = next((path.parents[1] for path in listing_paths), directory.work_dir)
    if saved_work_dir == directory.work_dir:
        return config

    def relocate_path(value: Any) -> Any:
        if isinstance(value, str) and PurePath(value).is_relative_to(saved_work_dir):
            return str(directory.work_dir / PurePath(value).relative_to(saved_work_dir))
        return value

    config = deepcopy(config)
    config.merge_from_dict(map_values(relocate_path, config.to_dict()))
    return config
