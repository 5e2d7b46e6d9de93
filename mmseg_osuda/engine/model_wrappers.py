"""Access to the model inside the Runner's wrappers."""

from mmengine.model import BaseTTAModel, is_model_wrapper
from torch import nn


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return ``model`` without its DDP and test-time augmentation wrappers."""
    return unwrap_model(model.module) if is_model_wrapper(model) or isinstance(model, BaseTTAModel) else model
