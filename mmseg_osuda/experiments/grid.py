"""Runs a protocol: a grid of configs, options and repeats, each in a separate process."""

import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..io.checkpoints.latest import find_resume_checkpoint
from ..io.config_files import read_config, write_config
from ..utils.errors import InputError, format_truncated_list
from ..utils.files import read_json, write_json
from ..utils.logger import logger
from .grid_data import check_paths_exist, iterate_input_paths
from .grid_tables import RunResult, write_tables

RunKey = tuple[str, str, str, object]


@dataclass(frozen=True)
class Run:
    """One entry of a protocol's ``runs``. docs/protocols.md describes the fields."""

    table: str
    row: str
    column: str
    config: str
    repeat: object = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    test_only: bool = False
    checkpoints: Mapping[str, RunKey] = field(default_factory=dict)
    metric: str | None = 'mIoU'
    details: Sequence[str] = ()

    @property
    def name(self) -> str:
        return _format_run_name((self.table, self.row, self.column, self.repeat))


def _format_run_name(key: RunKey) -> str:
    return '/'.join(re.sub(r'[^\w+-]+', '_', str(part).replace('→', '-')).strip('_').lower() for part in key)


def read_protocol(path: Path) -> dict[str, Run]:
    """Execute a protocol file, and return its runs by name. Every run comes after its dependencies."""
    if not path.is_file():
        raise InputError(f'{path} does not exist. Pass a protocol file, such as one in configs/protocols.')
    try:
        entries = [Run(**entry) for entry in runpy.run_path(str(path))['runs']]
    except (KeyError, TypeError, SyntaxError) as error:
        raise InputError(f'{path} must define `runs` as docs/protocols.md describes ({error}).') from error
    runs: dict[str, Run] = {}
    for run in entries:
        if run.name in runs:
            raise InputError(f'{path} lists {run.name} twice. Give each run a unique row, column or repeat.')
        if missing := [key for key in run.checkpoints.values() if _format_run_name(key) not in runs]:
            raise InputError(f'{path}: {run.name} depends on {format_truncated_list(missing)}. List that run first.')
        runs[run.name] = run
    return runs


def _select_runs(runs: dict[str, Run], pattern: str, output_directory: Path) -> list[Run]:
    """Return the runs that match ``pattern`` or have finished (the tables include those), with their dependencies."""
    names = {name for name in runs if fnmatchcase(name, pattern)}
    if not names:
        raise InputError(f'No run matches --only {pattern!r}. The runs are: {format_truncated_list(runs)}.')
    names.update(name for name in runs if (output_directory / name / 'result.json').exists())
    for name in reversed(runs):
        if name in names:
            names.update(map(_format_run_name, runs[name].checkpoints.values()))
    return [run for name, run in runs.items() if name in names]


def _compose_config(run: Run, protocol: Path, output_directory: Path, options: Mapping[str, Any]) -> Config:
    config = read_config(protocol.parent / run.config)
    paths = {
        option: str(output_directory / _format_run_name(key) / 'model.pth') for option, key in run.checkpoints.items()
    }
    # Merging removes `_delete_` from the options, which several runs may reference.
    config.merge_from_dict(deepcopy({**options, **run.options, **paths, 'work_dir': str(output_directory / run.name)}))
    return config


def _check_settings(directory: Path, settings: dict[str, Any]) -> None:
    """Save ``settings`` for a new run, or raise an `InputError` if a started run has different ones."""
    settings_path = directory / 'settings.json'
    is_started = (directory / 'result.json').exists() or find_resume_checkpoint(directory)
    if not (is_started and settings_path.exists()):
        write_json(settings_path, settings)
    elif read_json(settings_path) != settings:
        raise InputError(f'{directory} was run with different settings. Delete it, or use a new --out.')


def grid(
    protocol: str | Path,
    out: str | Path,
    jobs: int = 1,
    only: str = '*',
    options: Mapping[str, Any] | None = None,
    keep_models: bool = False,
) -> str:
    """Execute the protocol's unfinished runs, save the tables in ``out``, and return them as Markdown.

    Args:
        jobs: The number of concurrent runs. The CPU cores are divided among them.
        only: A glob over run names, which are ``table/row/column/repeat`` in lower case.
        options: Config options for every run.
        keep_models: Keep each run's ``model.pth``, not only those that other runs depend on.
    """
    protocol, out = Path(protocol), Path(out)
    runs = read_protocol(protocol)
    configs = {run.name: _compose_config(run, protocol, out, options or {}) for run in _select_runs(runs, only, out)}
    dependencies = {_format_run_name(key) for run in runs.values() for key in run.checkpoints.values()}

    def is_finished(name: str) -> bool:
        return (out / name / 'result.json').exists() and (
            name not in dependencies or (out / name / 'model.pth').exists()
        )

    unfinished = [name for name in configs if not is_finished(name)]
    inputs = {path for name in unfinished for path in iterate_input_paths(configs[name], not runs[name].test_only)}
    check_paths_exist(inputs - {(out / name / 'model.pth').expanduser() for name in dependencies})
    settings: dict[str, dict[str, Any]] = {}
    for name, config in configs.items():
        dependency_settings = [settings[_format_run_name(key)] for key in runs[name].checkpoints.values()]
        settings[name] = dict(config=json.loads(json.dumps(config.to_dict(), default=str)), needs=dependency_settings)
        _check_settings(out / name, settings[name])
    # As for distributed ranks, divide the cores among the runs, for torch threads and for data loader workers.
    thread_limits = dict(OMP_NUM_THREADS=str(max((os.cpu_count() or 1) // jobs, 1)), LOCAL_WORLD_SIZE=str(jobs))
    environment = {**thread_limits, **os.environ} if jobs > 1 else None
    futures: dict[str, Future[bool]] = {}

    def run_in_subprocess(run: Run) -> bool:
        directory = out / run.name
        if is_finished(run.name):
            return True
        if not all(futures[_format_run_name(key)].result() for key in run.checkpoints.values()):
            return False
        logger.info(f'Running {run.name}')
        write_config(directory / 'run.py', configs[run.name])
        mode = 'test' if run.test_only else 'train'
        command = [sys.executable, '-m', f'{__package__}.grid_worker', str(directory), mode]
        with (directory / 'output.log').open('w') as log:
            if subprocess.run(command, stdout=log, stderr=log, env=environment).returncode:
                return False
        (directory / 'last_checkpoint').unlink(missing_ok=True)
        for checkpoint in directory.rglob('*.pth'):  # Hundreds of runs would otherwise fill the disk.
            if not (checkpoint == directory / 'model.pth' and (keep_models or run.name in dependencies)):
                checkpoint.unlink()
        return True

    def compute_depth(name: str) -> int:
        return max((1 + compute_depth(_format_run_name(key)) for key in runs[name].checkpoints.values()), default=0)

    pool = ThreadPoolExecutor(jobs)
    try:
        for name in sorted(configs, key=compute_depth):  # A run that waits for a dependency would block a worker.
            futures[name] = pool.submit(run_in_subprocess, runs[name])
        failed_logs = [out / name / 'output.log' for name, future in futures.items() if not future.result()]
    finally:
        pool.shutdown(cancel_futures=True)
    results = [
        RunResult(run.table, run.row, run.column, str(run.repeat), run.metric, run.details, read_json(result))
        for name, run in runs.items()
        if (result := out / name / 'result.json').exists()
    ]
    tables = write_tables(results, out)
    if failed_logs:
        logs = format_truncated_list([log for log in failed_logs if log.exists()], 3)
        raise InputError(f'{len(failed_logs)} run(s) did not finish. See {logs}.')
    return tables
