"""Device selection. MMEngine stores the device type in one global variable, which all its components read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from mmengine.device import get_device
from mmengine.device import utils as mmengine_device

from .errors import InputError, is_out_of_memory


def fall_back_from_mps() -> None:
    """Select the CPU if MMEngine selected MPS, which supports neither float64 nor MMEngine's mixed precision."""
    if get_device() == 'mps':
        mmengine_device.DEVICE = 'cpu'


def move_to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Return ``tensor`` on ``device``. A copy to a GPU goes through pinned memory, so that the host does not wait."""
    if torch.device(device).type == 'cuda' and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _parse_device(name: str | torch.device) -> torch.device:
    gpu_names = [f'cuda:{index}' for index in range(torch.cuda.device_count())]
    choices = ['cpu', *(['cuda', *gpu_names] if gpu_names else [])]
    if str(name) not in choices:
        raise InputError(f'--device is {str(name)!r}. This machine has: {", ".join(choices)}.')
    return torch.device(name)


@contextmanager
def use_device(name: str | torch.device | None) -> Iterator[None]:
    """Run the block on device ``name``, or on MMEngine's default device if it is ``None``.

    Raises:
        InputError: If the device does not exist, or runs out of memory.
    """
    with ExitStack() as stack:
        stack.callback(setattr, mmengine_device, 'DEVICE', get_device())
        if name is not None:
            device = _parse_device(name)
            mmengine_device.DEVICE = device.type
            if device.index is not None:
                stack.enter_context(torch.cuda.device(device))
        fall_back_from_mps()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f'The {get_device()} device ran out of memory. Use smaller images (--scale 0.5), smaller batches for '
                'adapt (--cfg-options train_dataloader.batch_size=1), or another --device.'
            ) from error
