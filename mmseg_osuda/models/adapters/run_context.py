"""The interface between the Runner and `TrainingAdapter.prepare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor
from torch.utils.data import Dataset

from .labelling_spec import LabellingSpec


@dataclass(frozen=True)
class LabelledTarget:
    """The target with its pseudo-labels.

    Args:
        dataset: The training set.
        thresholds: Eq. 2's, for each class. They apply to the student's own labels in Eq. 8 too.
        class_frequencies: Each class's fraction of the labelled pixels.
        best_checkpoint: The source model that agrees best with the labels if ``are_sources_ranked``, else the first.
        statistics: That model's norm statistics, as it labelled with them.
        teacher: From (B, 3, H, W) BGR images to probabilities, if it was asked for. It is neither trained nor saved.
    """

    dataset: Dataset
    thresholds: Sequence[float]
    class_frequencies: Sequence[float]
    best_checkpoint: str
    are_sources_ranked: bool
    statistics: Mapping[str, Tensor]
    teacher: Callable[[Tensor], Tensor] | None


class RunContext(Protocol):
    """What a run offers to an adapter before training."""

    @property
    def load_from(self) -> str | None: ...

    def label_target(self, spec: LabellingSpec, num_classes: int, keep_teacher: bool) -> LabelledTarget | None:
        """Label the train loader's images, or reuse stored labels. Return ``None`` if there is nothing to train on."""


@dataclass(frozen=True)
class TrainingSetup:
    """What an adapter asks of the Runner.

    Args:
        initial_checkpoint: The weights that a new run starts from; ``None`` initialises them as the config says.
        initial_statistics: Norm statistics that replace that checkpoint's.
        dataset: Replaces the train loader's.
    """

    initial_checkpoint: str | None
    initial_statistics: Mapping[str, Tensor] = field(default_factory=dict)
    dataset: Dataset | None = None
    skip_training: bool = False
