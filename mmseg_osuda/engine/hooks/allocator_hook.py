"""Caches the CPU memory that a training step frees for the next step, as torch's allocator does on a GPU."""

import ctypes
import platform

from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The values that glibc's dynamic thresholds reach after large tensors are freed. Setting either one freezes both.
_DEFAULT_TRIM_BYTES, _DEFAULT_MMAP_BYTES = 64 << 20, 32 << 20
_TRIM_DISABLED = -1


def _set_trim_threshold(byte_count: int) -> None:
    if get_device() == 'cpu' and platform.libc_ver()[0] == 'glibc':
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, byte_count)
        mallopt(_M_MMAP_THRESHOLD, _DEFAULT_MMAP_BYTES)  # Caching larger blocks would fragment the heap.


@HOOKS.register_module()
class KeepFreedMemoryHook(Hook):
    """Stops glibc from trimming its heap after each backward pass, which costs the next step a page fault per 4 kB."""

    def before_train_epoch(self, runner: Runner) -> None:
        _set_trim_threshold(_TRIM_DISABLED)

    def after_train(self, runner: Runner) -> None:
        _set_trim_threshold(_DEFAULT_TRIM_BYTES)
