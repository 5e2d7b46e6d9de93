"""Runs parts of a command on several processes, one for each device, which form a ``torch.distributed`` group.

The command's own process is not a rank. It validates the inputs, holds the locks, and stops all ranks if one fails.
"""

import io
import multiprocessing
import os
import pickle
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
from mmengine.device import get_device
from mmengine.registry import DefaultScope
from mmseg import registry as registries

from .devices import use_device
from .errors import InputError
from .files import disable_directory_locks
from .logger import is_suppressed, suppress_messages

T = TypeVar('T')
RankContext = Callable[[], AbstractContextManager]
# The parent detects a failed rank, so a collective may wait for a slow one.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
_MIN_RANK_COUNT = 2  # For fewer devices, the command's own process does the work.
_CACHED_FUNCTION_TYPE = type(lru_cache(id))
# A rank runs this before it imports the package, which prints and warns. Only the parent handles Ctrl-C,
# and only it writes to standard output, which may hold JSON.
_BOOTSTRAP_CODE = """
import contextlib, io, os, signal, warnings
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.dup2(2, 1)
os.environ.setdefault('TORCH_CPP_LOG_LEVEL', 'ERROR')
warnings.simplefilter('ignore')
with contextlib.redirect_stdout(io.StringIO()):
    from mmseg_osuda.utils.ranks import RankSettings, serve_calls
serve_calls(rank, RankSettings(*settings), connection)
"""
_REGISTRY_NAMES = ('MODELS', 'DATASETS', 'TRANSFORMS', 'HOOKS', 'OPTIMIZERS', 'PARAM_SCHEDULERS', 'VISBACKENDS')
_LIBRARY_PREFIXES = ('mmseg.', 'mmseg_osuda.', 'mmengine.', 'mmcv.', 'torch.')
_ranks: ContextVar[Mapping[Connection, BaseProcess] | None] = ContextVar('ranks', default=None)


class RankSettings(NamedTuple):
    world_size: int
    device_type: str
    thread_count: int
    store_path: Path


class _Pickler(cloudpickle.Pickler):
    """Also pickles a local function under ``lru_cache``, without its cached results."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED_FUNCTION_TYPE):
            return _cache_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cache_function(function: Callable, parameters: dict[str, Any]) -> Callable:
    return lru_cache(**parameters)(function)


def _pickle_user_classes() -> list[tuple[str, str, bytes]]:
    """Return the registry, the name and the pickle of each class that the user's code has registered."""
    entries = []
    for registry_name in _REGISTRY_NAMES:
        for name, value in getattr(registries, registry_name).module_dict.items():
            if not value.__module__.startswith(_LIBRARY_PREFIXES):
                with suppress(Exception):  # The run may not use it. If it does, the registry names it.
                    entries.append((registry_name, name, cloudpickle.dumps(value)))
    return entries


def _register_user_classes(entries: Sequence[tuple[str, str, bytes]]) -> None:
    for registry_name, name, pickled in entries:
        with suppress(Exception):
            getattr(registries, registry_name).register_module(name, force=True, module=pickle.loads(pickled))


def _exit_with_parent(temporary_directory: Path) -> None:
    """A rank must not continue writing after its parent, which held the locks, was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(1)


def _join_process_group(rank: int, settings: RankSettings) -> None:
    world_size = str(settings.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=world_size, LOCAL_WORLD_SIZE=world_size)
    if sys.platform == 'linux':  # All ranks are local, so none listens on a network interface.
        for name in ('GLOO_SOCKET_IFNAME', 'NCCL_SOCKET_IFNAME'):
            os.environ.setdefault(name, 'lo')
    torch.distributed.init_process_group(
        'nccl' if settings.device_type == 'cuda' else 'gloo',
        store=torch.distributed.FileStore(str(settings.store_path), settings.world_size),
        rank=rank,
        world_size=settings.world_size,
        timeout=_COLLECTIVE_TIMEOUT,
    )


def serve_calls(rank: int, settings: RankSettings, connection: Connection) -> None:
    """Answer each pickled function with ``(result, None)``, and the first exception with ``(None, exception)``."""
    threading.Thread(target=_exit_with_parent, args=[settings.store_path.parent], daemon=True).start()
    torch.set_num_threads(settings.thread_count)
    disable_directory_locks()
    stack = ExitStack()  # It is never closed: the parent cleans up after it has stopped the ranks.
    try:
        device = f'cuda:{rank}' if settings.device_type == 'cuda' else settings.device_type
        with use_device(device):
            _join_process_group(rank, settings)
            for context in pickle.loads(connection.recv_bytes()):
                stack.enter_context(context())
            while True:
                scope, quiet, user_classes, function = pickle.loads(connection.recv_bytes())
                _register_user_classes(user_classes)
                with DefaultScope.overwrite_default_scope(scope), suppress_messages(quiet or rank > 0):
                    result = function()
                connection.send_bytes(cloudpickle.dumps((None if rank else result, None)))
    except Exception as error:
        is_expected = type(error) is InputError or isinstance(error, OSError)
        reported = error if is_expected else RuntimeError(f'Rank {rank} failed:\n{traceback.format_exc()}')
        connection.send_bytes(cloudpickle.dumps((None, reported)))
        threading.Event().wait()  # Exiting would make the other ranks report errors that hide this one.


def _check_device_count(count: int, device: str | torch.device | None) -> None:
    if count < 1:
        raise InputError(f'--devices is {count}, but must be at least 1.')
    if count > 1 and device is not None and torch.device(device).index is not None:
        raise InputError(f'--device {device} names one GPU. Select the GPUs of --devices with CUDA_VISIBLE_DEVICES.')
    available = torch.cuda.device_count() if get_device() == 'cuda' else os.cpu_count() or 1
    if count > available:
        unit = 'GPU(s)' if get_device() == 'cuda' else 'CPU core(s)'
        raise InputError(f'--devices is {count}, but this machine has {available} {unit}.')


@contextmanager
def start_ranks(count: int, device: str | torch.device | None, contexts: Sequence[RankContext] = ()) -> Iterator[None]:
    """Make `run_on_ranks` use ``count`` processes in the block. They start up while the block reads its inputs.

    Args:
        device: The user's ``--device``, which is already in use.
        contexts: Each rank enters these before it unpickles any function.
    """
    _check_device_count(count, device)
    with ExitStack() as stack:
        ranks: dict[Connection, BaseProcess] = {}
        if count >= _MIN_RANK_COUNT:
            store_path = Path(stack.enter_context(TemporaryDirectory()), 'store')
            settings = RankSettings(count, get_device(), max(torch.get_num_threads() // count, 1), store_path)
            spawner = multiprocessing.get_context('spawn')
            for rank in range(count):
                connection, rank_connection = spawner.Pipe()
                variables = dict(rank=rank, settings=tuple(settings), connection=rank_connection)
                process = spawner.Process(target=exec, args=(_BOOTSTRAP_CODE, variables))
                process.start()
                rank_connection.close()
                for callback in (connection.close, process.join, process.kill):
                    stack.callback(callback)
                ranks[connection] = process
            _send_to_ranks(ranks, contexts)
        stack.callback(_ranks.reset, _ranks.set(ranks))
        yield


@contextmanager
def _report_dead_rank() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise InputError(
            'A rank has exited unexpectedly. If memory ran out, reduce --devices. In a Python script, call the '
            "function under `if __name__ == '__main__':`."
        ) from None


def _send_to_ranks(connections: Iterable[Connection], value: Any) -> None:
    _Pickler(message := io.BytesIO()).dump(value)
    with _report_dead_rank():
        for connection in connections:
            connection.send_bytes(message.getbuffer())


def get_rank_count() -> int:
    """Return the number of processes that `run_on_ranks` uses."""
    return len(_ranks.get() or ()) or 1


def run_on_ranks(function: Callable[[], T]) -> T:
    """Call a copy of ``function`` on every rank, and return the first rank's result. Without ranks, call it here."""
    if not (ranks := _ranks.get()):
        return function()
    scope = DefaultScope.get_current_instance()
    try:
        _send_to_ranks(ranks, (scope and scope.scope_name, is_suppressed(), _pickle_user_classes(), function))
        return _receive_results(list(ranks))
    except BaseException:
        for process in ranks.values():  # Before the caller releases its locks.
            process.kill()
            process.join()
        raise


def _receive_results(connections: list[Connection]) -> Any:
    """Wait for every rank, and return the first one's result. Raise the first error that any reports."""
    results: dict[Any, Any] = {}
    while pending := [connection for connection in connections if connection not in results]:
        with _report_dead_rank():
            replies = {ready: pickle.loads(ready.recv_bytes()) for ready in wait(pending)}  # type: ignore[union-attr]
        for connection, (result, error) in replies.items():
            if error:
                raise error
            results[connection] = result
    return results[connections[0]]
