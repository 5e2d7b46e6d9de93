"""Runs a saved config with the Runner."""

import io
from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from uuid import uuid4

import torch
from mmengine.config import Config
from mmengine.dist import utils as dist_utils
from mmengine.utils import apply_to
from torch import Tensor

from ..ops.weight_interpolation import interpolate_weights
from ..utils.global_state import preserve_global_state
from .model_wrappers import unwrap_model
from .runner import AdaptationRunner


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train_model`.

    Args:
        loss_curves: Each loss at every step, those before a resume included.
        initial_weights: The source model that was fine-tuned, if any, with its own norm statistics.
    """

    weights: dict[str, Tensor]
    iteration_count: int
    loss_curves: dict[str, list[float]]
    initial_weights: dict[str, Tensor] | None = None

    def interpolate_weights(self, source_fraction: float) -> dict[str, Tensor]:
        """Return the weights interpolated this fraction of the way back to the initial ones."""
        return (
            interpolate_weights(self.weights, self.initial_weights, source_fraction)
            if self.initial_weights
            else self.weights
        )


@preserve_global_state()
def train_model(config: Config, resume: bool = False) -> TrainingResult:
    """Run the config, as one of the ranks if there are several. Its work directory gets the log and checkpoints."""
    config = deepcopy(config)
    config.resume = resume
    if dist_utils.is_distributed():  # `hide_process_group` replaces that function.
        config.launcher = 'pytorch'
    # Runners of one name would share their log and their loss history, and visualizers their directory.
    config.experiment_name = config.visualizer.name = uuid4().hex
    config.default_hooks.setdefault('progress', dict(type='ProgressHook'))
    with redirect_stdout(io.StringIO()):
        runner = AdaptationRunner.from_cfg(config)
        runner.train()
    curves = {
        name.removeprefix('train/'): history.data[0].tolist()
        for name, history in runner.message_hub.log_scalars.items()
        if name.startswith('train/loss_')
    }
    weights = unwrap_model(runner.model).state_dict()
    weights.update(apply_to(dict(weights), torch.is_tensor, lambda tensor: tensor.cpu()))  # Any rank may get them.
    return TrainingResult(weights, runner.iter, curves, runner.read_initial_weights())
