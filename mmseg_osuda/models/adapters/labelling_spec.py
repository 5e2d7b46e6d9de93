"""What a `SelfTrainingAdapter` asks for when it has the target labelled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...utils.errors import InputError
from ..layers.norm_layers import check_source_statistics_weight


@dataclass(frozen=True)
class LabellingSettings:
    """How the source models label the target.

    Args:
        prior: Eq. 1's lambda for their norm update; 1 disables it.
        threshold: The cap on Eq. 2's thresholds, in steps of 0.004.
        per_class: False uses ``threshold`` for every class (Table 11, uniform thresholds).
        amp: Use bfloat16 where the hardware has it.
        only_refined: Make no labels, so that nothing is trained, if no shift is detected or every refiner declines.
        candidates: Norm updates to select from by view consistency. Each may set a ``prior`` above this one, and
            the ``depth``: the fraction of the norm layers, from the first, that it updates.
        second_view: Arguments of `AugmentedView`. Each source's output is averaged with its output for this view.
    """

    prior: float = 0.0
    threshold: float = 0.9
    per_class: bool = True
    amp: bool = True
    only_refined: bool = False
    candidates: Sequence[dict] = ()
    second_view: dict | None = None

    def __post_init__(self) -> None:
        check_source_statistics_weight(self.prior)


@dataclass(frozen=True)
class LabellingSpec:
    """The arguments of `SelfTrainingAdapter` that determine its pseudo-labels."""

    sources: Sequence[Mapping[str, Any]]
    settings: LabellingSettings
    refiner: dict | Sequence[dict] | None = None
    more_refiners: Sequence[dict] = ()

    @classmethod
    def from_arguments(
        cls,
        sources: Sequence[dict] | None = None,
        labelling: dict | None = None,
        refiner: dict | Sequence[dict] | None = None,
        more_refiners: Sequence[dict] = (),
        **other_arguments: Any,
    ) -> 'LabellingSpec':
        """Return the spec of an adapter with these arguments, without building its segmentor."""
        return cls(sources or (), LabellingSettings(**(labelling or {})), refiner, more_refiners)

    @property
    def refiners(self) -> list[dict]:
        """The configs of all the refiners, in order."""
        if not self.refiner:
            return []
        return [*([self.refiner] if isinstance(self.refiner, Mapping) else self.refiner), *self.more_refiners]

    @property
    def encoders(self) -> list[Any]:
        """The ``encoder`` entries of the refiners' configs."""
        return [config['encoder'] for config in self.refiners if config.get('encoder')]

    def with_default_source(self, model: dict, checkpoint: str | None) -> 'LabellingSpec':
        """Return the spec with this source model, unless it names its own."""
        if not self.sources and checkpoint is None:
            raise InputError('No source model is set. Add: --cfg-options load_from=CHECKPOINT')
        return replace(self, sources=self.sources or [dict(model=model, checkpoint=checkpoint)])
