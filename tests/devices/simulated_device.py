"""A simulated device for machines without a GPU. It computes on the CPU, but rejects mixed devices as CUDA does.

It verifies tensor placement, but not kernels, cuDNN or NCCL. It depends on private torch APIs, and `install_device`
cannot be undone within a process.
"""

import sys
import threading
from collections import Counter
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_flatten, tree_map

DEVICE_NAME = 'simulated'
IS_SUPPORTED = hasattr(backend_registration, '_setup_privateuseone_for_python_backend')
MIXED_DEVICES_MESSAGE = f'mixes tensors on {DEVICE_NAME} and on the CPU'

aten = torch.ops.aten
_INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SCALAR_VALUE_OPERATORS = _INDEXING_OPERATORS | {aten.fill_, aten.masked_fill_}
# CUDA's autocast policy for the operators that segmentors use.
_HALF_OPERATORS = [aten.conv2d, aten.linear, aten.matmul, aten.bmm, aten.scaled_dot_product_attention]
_FLOAT32_OPERATORS = [aten.softmax.int, aten.log_softmax.int, aten.pow.Tensor_Scalar]
_FLOAT32_OPERATORS += [aten.exp, aten.log, aten.rsqrt, aten.layer_norm, aten.group_norm]
# Torch unregisters a library's kernels when the library is garbage-collected.
_libraries = {}
# On CUDA these wait for the device, because the host needs their result or its size.
_SYNCHRONIZING_OPERATORS = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.masked_select, aten.equal}
# The number of times that each thread has waited for a result, by its identifier.
synchronization_counts = Counter()


class SimulatedTensor(torch.Tensor):
    """A tensor with CPU storage that reports the simulated device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        return cls._make_subclass(
            cls, values, dispatch_device=True, device_for_backend_keys=torch.device(DEVICE_NAME, 0)
        )

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.prim.device.default:
            return torch.device(DEVICE_NAME, 0)
        return _dispatch_operator(operator, *args, **(kwargs or {}))

    def numpy(self, *, force=False):
        if force:
            return _get_cpu_view(self).clone().numpy()
        raise TypeError(f'A tensor on {DEVICE_NAME} needs .cpu() before .numpy().')

    def tolist(self):
        synchronization_counts[threading.get_ident()] += 1
        return _get_cpu_view(self).tolist()

    def __format__(self, spec):
        return format(_get_cpu_view(self), spec)


def _get_cpu_view(value):
    """Return a CPU view of a `SimulatedTensor`, or any other value unchanged."""
    if isinstance(value, SimulatedTensor):
        view = torch.empty(0, dtype=value.dtype)
        return view.set_(value.untyped_storage(), value.storage_offset(), value.size(), value.stride())
    return value


def _check_cuda_device_rules(operator, args, kwargs):
    packet = operator.overloadpacket
    if packet is aten.copy_:
        return
    if kwargs.get('generator') is not None:
        raise RuntimeError(f'{operator} samples on {DEVICE_NAME} with a CPU generator.')
    if packet in _INDEXING_OPERATORS and isinstance(args[0], SimulatedTensor):
        args = args[:1] + args[2:]  # Indices may come from the CPU.
    accepts_scalars = torch.Tag.pointwise in operator.tags or packet in _SCALAR_VALUE_OPERATORS
    for index, value in enumerate(tree_flatten((args, kwargs))[0]):
        if torch.is_tensor(value) and not isinstance(value, SimulatedTensor):
            is_mutated = index == 0 and operator._schema.is_mutable
            if value.ndim > 0 or is_mutated or not accepts_scalars:
                raise RuntimeError(f'{operator} {MIXED_DEVICES_MESSAGE}.')


def _copy_tensor(source, destination, non_blocking=False):
    _get_cpu_view(destination).copy_(_get_cpu_view(source))
    return destination


def _is_synchronizing(operator, args, kwargs):
    packet, destination = operator.overloadpacket, kwargs.get('device')
    if packet in _INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if packet is aten.copy_:
        return not isinstance(args[0], SimulatedTensor)
    is_download = destination is not None and destination.type == 'cpu'
    return is_download or packet in _SYNCHRONIZING_OPERATORS or 'unique' in operator.__name__


def _dispatch_operator(operator, *args, **kwargs):
    synchronization_counts[threading.get_ident()] += _is_synchronizing(operator, args, kwargs)
    if operator.overloadpacket in (aten._copy_from, aten._copy_from_and_resize):
        return _copy_tensor(*args)
    _check_cuda_device_rules(operator, args, kwargs)
    destination = kwargs.get('device')
    if destination is not None:
        kwargs['device'] = torch.device('cpu')
    originals = {}

    def unwrap(value):
        view = _get_cpu_view(value)
        originals[id(view)] = value
        return view

    def wrap(value):
        if not torch.is_tensor(value):
            return value
        if not (operator._schema.is_mutable and id(value) in originals):
            return SimulatedTensor(value)
        mutated = originals[id(value)]
        if mutated.size() != value.size() or mutated.stride() != value.stride():  # As after resize_.
            mutated.data = SimulatedTensor(value)
        return mutated

    cpu_args, cpu_kwargs = tree_map(unwrap, (args, kwargs))
    result = operator(*cpu_args, **cpu_kwargs)
    return result if destination is not None and destination.type == 'cpu' else tree_map(wrap, result)


def _run_with_autocast(operator, use_half, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE_NAME) if use_half else torch.float32

    def cast(value):
        is_eligible = isinstance(value, SimulatedTensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_eligible else value

    with torch.autocast(DEVICE_NAME, enabled=False):
        return operator(*map(cast, args), **kwargs)


class _Backend(getattr(backend_registration, '_DummyBackendModule', object)):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _register_with_torch():
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    _libraries.update({namespace: torch.library.Library(namespace, 'IMPL') for namespace in ('_', 'aten')})
    # These two handle calls without a SimulatedTensor argument: torch.zeros(device=) and torch.tensor(device=).
    _libraries['_'].fallback(_dispatch_operator, 'PrivateUse1')
    _libraries['aten'].impl('_copy_from', _copy_tensor, 'PrivateUse1')
    _libraries['_'].fallback(torch.library.fallthrough_kernel, 'AutocastPrivateUse1')
    for operators, use_half in ((_HALF_OPERATORS, True), (_FLOAT32_OPERATORS, False)):
        for operator in operators:
            overload = getattr(operator, 'default', operator)
            _libraries['aten'].impl(overload, partial(_run_with_autocast, overload, use_half), 'AutocastPrivateUse1')
    load = torch.load

    def load_via_cpu(file, map_location=None, **options):
        if DEVICE_NAME not in str(map_location):
            return load(file, map_location, **options)
        return tree_map(
            lambda value: value.to(DEVICE_NAME) if torch.is_tensor(value) else value, load(file, 'cpu', **options)
        )

    torch.load = load_via_cpu


def _register_with_mmengine():
    """Patch MMEngine so that AmpOptimWrapper treats the simulated device as CUDA."""
    import mmengine.device.utils
    import mmengine.optim.optimizer.amp_optimizer_wrapper as wrapper
    import mmengine.runner.amp

    def autocast(dtype=None, enabled=True, cache_enabled=None):
        return torch.autocast(DEVICE_NAME, dtype or torch.float16, enabled, cache_enabled)

    mmengine.device.utils.DEVICE = DEVICE_NAME
    mmengine.runner.amp.autocast = autocast
    wrapper.GradScaler = partial(torch.amp.GradScaler, DEVICE_NAME)
    wrapper.is_cuda_available = lambda: True


def _patch_bfloat16_support():
    """Report native bfloat16 support, in every module that has imported `has_native_bf16`."""
    from mmseg_osuda.utils.precision import has_native_bf16

    for name, module in list(sys.modules.items()):
        if name.startswith('mmseg_osuda.') and hasattr(module, 'has_native_bf16'):
            module.has_native_bf16 = lambda device_type: device_type == DEVICE_NAME or has_native_bf16(device_type)


def install_device():
    """Make the simulated device the default device of this process."""
    _register_with_torch()
    _register_with_mmengine()
    _patch_bfloat16_support()
