"""The result of selection, and its entry in ``summary.json``."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..recipes.recipe_settings import SelectionSettings
from .candidates import Candidate
from .labelled_scores import Scores


@dataclass(frozen=True)
class SelectionResult:
    """The selected candidate, and the scores of all candidates.

    Args:
        candidates: The first is the source model.
        chosen_by: The criterion that decided: ``'guard'`` is view consistency, and ``'recipe'`` is none.
        consistency: View consistency on ``image_count`` target images, by the index of each candidate that was scored.
        validation, source_domain: Each candidate's scores on the validation labels, and on the held-out source
            labels. They are empty if the run has no such labels.
    """

    settings: SelectionSettings
    candidates: list[Candidate]
    selected_index: int
    reason: str
    chosen_by: Literal['recipe', 'guard', 'validation'] = 'recipe'
    consistency: Mapping[int, float] = field(default_factory=dict)
    image_count: int = 0
    validation: Sequence[Scores] = ()
    source_domain: Sequence[Scores] = ()

    @property
    def selected(self) -> Candidate:
        return self.candidates[self.selected_index]

    @property
    def student_index(self) -> int | None:
        """The index of the best student by the deciding criterion, whether or not it is the selected candidate."""
        if self.selected.is_student:
            return self.selected_index
        scores = {index: scores.miou for index, scores in enumerate(self.validation)} or self.consistency
        student_indices = [index for index, candidate in enumerate(self.candidates) if candidate.is_student]
        return max(student_indices, key=scores.__getitem__, default=None)

    def as_json(self) -> dict[str, Any]:
        """Return the ``selection`` entry of ``summary.json``."""
        entries, students = [], []
        for index, candidate in enumerate(self.candidates):
            entry: dict[str, Any] = dict(name=candidate.name, selected=index == self.selected_index)
            for key, scores in dict(validation=self.validation, source_domain=self.source_domain).items():
                if scores:
                    entry[key] = scores[index].as_json()['miou']
            if self.consistency:
                entry['consistency'] = self.consistency.get(index)
                if candidate.is_student:
                    students.append(dict(source_share=candidate.source_fraction, agreement=entry['consistency']))
            entries.append(entry)
        return dict(
            kept='adapted' if self.selected_index else 'source',
            reason=self.reason,
            chosen_by=self.chosen_by,
            source_share=self.selected.source_fraction or 0.0,
            blends=students,
            candidates=entries,
        )
