"""Lets a test-time method update copies of a model's weights, so that the model's own stay as they were loaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class ParameterCopy:
    """Holds ``values``, a copy of each of ``tensors``."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors, self.values = tensors, [tensor.detach().clone() for tensor in tensors]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make ``values`` the trainable storage of ``tensors`` in the block, where in-place updates change them."""
        saved = [(tensor.data, tensor.requires_grad, tensor.grad) for tensor in self.tensors]
        try:
            for tensor, value in zip(self.tensors, self.values, strict=True):
                tensor.requires_grad_(True).data = value
            yield
        finally:
            for tensor, (data, requires_grad, gradient) in zip(self.tensors, saved, strict=True):
                tensor.requires_grad_(requires_grad).data, tensor.grad = data, gradient

    def take_step(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        """Update the active ``values`` by the gradient of ``loss``. ``optimizer`` holds ``tensors``."""
        gradients = torch.autograd.grad(loss, self.tensors, allow_unused=True)
        for tensor, gradient in zip(self.tensors, gradients, strict=True):
            tensor.grad = gradient
        optimizer.step()
