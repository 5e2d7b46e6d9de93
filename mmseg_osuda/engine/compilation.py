"""``compile=True`` for adapters, and for stock segmentors with components.

MMEngine compiles the entire training step. An adapter's step reads files, samples transforms and registers hooks,
which cause compiler errors or recompilation. Therefore only its submodules are compiled.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from mmengine.logging import print_log
from mmengine.model import BaseDataPreprocessor
from torch import nn


def _find_compilable_submodules(module: nn.Module, hooked_modules: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """Yield the largest submodules of ``module`` that have no descendant in ``hooked_modules``."""
    for child in module.children():
        # Each batch's file names would trigger recompilation, and torch cannot compile BN with activation checkpoints.
        if isinstance(child, BaseDataPreprocessor) or any(getattr(layer, 'with_cp', 0) for layer in child.modules()):
            continue
        descendants = list(child.modules())[1:]
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or any(layer in hooked_modules for layer in descendants):
            yield from _find_compilable_submodules(child, hooked_modules)
        elif descendants or not type(child).__module__.startswith(
            'torch.'
        ):  # A single stock layer has nothing to fuse.
            yield child


def _compile_forward(eager_forward: Callable, index: int, options: dict[str, Any]) -> Callable:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return eager_forward(*args, **kwargs)

    # torch limits the number of cached graphs per code object, so each submodule needs a separate code object.
    forward.__code__ = forward.__code__.replace(co_name=f'submodule_{index}')
    compiled = torch.compile(forward, **options)
    # Passes without a gradient, such as the target pass, modify the norm layers in ways that cannot be traced.
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else eager_forward)(*args, **kwargs)


def compile_submodules(model: nn.Module, hooked_modules: Sequence[nn.Module], options: dict[str, Any]) -> None:
    """Compile the submodules with ``torch.compile(**options)``, so that hooks on ``hooked_modules`` still run."""
    if torch.__version__ < '2.5':  # Older versions treat layer attributes, such as `momentum`, as constants.
        print_log(f'compile is ignored: adapters need torch>=2.5, not {torch.__version__}.', 'current', logging.WARN)
        return
    for index, submodule in enumerate(_find_compilable_submodules(model, hooked_modules)):
        submodule.forward = _compile_forward(submodule.forward, index, options)
