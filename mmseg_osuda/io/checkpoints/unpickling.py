"""A restricted unpickler that builds tensors and built-in types, and a placeholder for any other object."""

import codecs
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from torch import Tensor


class _Placeholder(dict):
    """Replaces every class or function in a checkpoint that is not in `_ALLOWED_GLOBALS`.

    It subclasses dict to preserve the items of a dict subclass, such as addict's or EasyDict.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __call__(self, *args: Any, **kwargs: Any) -> '_Placeholder':
        return _Placeholder()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)  # It may replace a dict key, such as a path.

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


class _ConfigDict(dict):
    """MMEngine pickles the items as constructor arguments. Older versions set them, and repeat them as state."""

    def __setstate__(self, state: Any) -> None:
        pass


def is_placeholder(value: Any) -> bool:
    """Return whether ``value`` replaces an object that was not unpickled."""
    return value is _Placeholder or (isinstance(value, _Placeholder) and not value)


def _get_history_method(owner: Any, name: str) -> Any:
    """Restrict ``getattr`` to its only use in an MMEngine checkpoint."""
    is_allowed = owner is HistoryBuffer and name in ('min', 'max', 'current', 'mean')
    return getattr(owner, name) if is_allowed else _Placeholder


def _rebuild_parameter(data: Any, *attributes: Any) -> Any:
    return data


def _rebuild_typed_tensor(rebuild: Callable[..., Any], tensor_type: Any, arguments: tuple, state: Any) -> Any:
    """Rebuild a tensor, unless it is of a subclass with state, such as a scale, that may change its values."""
    return rebuild(*arguments) if tensor_type is Tensor or not state else _Placeholder()


def _rebuild_device_tensor(data: Any, dtype: torch.dtype, *device_arguments: Any) -> Tensor:
    """Rebuild a tensor from the CPU copy that XLA and some other devices save."""
    return torch.as_tensor(data, dtype=dtype)


_BUILTIN_TYPES = (bytes, bytearray, set, frozenset, dict, list, float, range, slice)
_REBUILD_FUNCTION_NAMES = ('_rebuild_tensor', '_rebuild_tensor_v2', '_rebuild_tensor_v3')

# Keyed by top-level package and name, because numpy has moved its functions between modules.
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    **{('collections', cls.__name__): cls for cls in (OrderedDict, Counter, defaultdict, deque)},
    **{('builtins', cls.__name__): cls for cls in _BUILTIN_TYPES},
    ('builtins', 'xrange'): range,
    ('builtins', 'getattr'): _get_history_method,
    **{('torch', name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{('torch', name): value for name, value in vars(torch._utils).items() if name in _REBUILD_FUNCTION_NAMES},
    **{('torch', cls.__name__): cls for cls in (Tensor, torch.UntypedStorage, torch.Size, torch.device)},
    ('torch', '_rebuild_parameter'): _rebuild_parameter,
    ('torch', '_rebuild_parameter_with_state'): _rebuild_parameter,
    ('torch', '_rebuild_from_type'): _rebuild_typed_tensor,
    ('torch', '_rebuild_from_type_v2'): _rebuild_typed_tensor,
    ('torch', '_rebuild_device_tensor_from_numpy'): _rebuild_device_tensor,
    ('torch', '_rebuild_device_tensor_from_cpu_tensor'): _rebuild_device_tensor,
    ('numpy', '_reconstruct'): np.zeros(0).__reduce__()[0],
    ('numpy', '_frombuffer'): np.zeros(1).__reduce_ex__(5)[0],
    ('numpy', 'scalar'): np.float64().__reduce__()[0],
    ('numpy', 'ndarray'): np.ndarray,
    ('numpy', 'dtype'): np.dtype,
    ('_codecs', 'encode'): codecs.encode,
    ('mmengine', 'HistoryBuffer'): HistoryBuffer,
    ('mmengine', 'ConfigDict'): _ConfigDict,
    ('mmcv', 'ConfigDict'): _ConfigDict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2, which is torch's default, writes Python 2's names.
        package = 'builtins' if module == '__builtin__' else module.partition('.')[0]
        return _ALLOWED_GLOBALS.get((package, name), _Placeholder)


# For the `pickle_module` of `torch.load`.
SAFE_PICKLE = SimpleNamespace(
    __name__='pickle',
    Unpickler=_RestrictedUnpickler,
    load=lambda file, **kwargs: _RestrictedUnpickler(file, **kwargs).load(),
)
TRUST_ENVIRONMENT_VARIABLE = 'OSUDA_TRUST_CHECKPOINTS'  # Set to 1 to use the unrestricted unpickler.
