"""The two models that a run's report compares."""

from dataclasses import dataclass

from ..selection.selection_result import SelectionResult


@dataclass(frozen=True)
class ModelPair:
    """The baseline, which is the first of `SelectionResult.candidates`, and one other candidate.

    Args:
        baseline_name: The baseline's name in the report, as in "the source model".
        candidate_index: The saved model or, if that is the baseline, the best student. If there is no student either,
            it is 0.
        is_rejected: The candidate is a student that was not saved.
    """

    baseline_name: str
    candidate_index: int
    is_rejected: bool = False

    @property
    def has_candidate(self) -> bool:
        return self.candidate_index != 0


def select_model_pair(selection: SelectionResult, baseline_name: str = 'source') -> ModelPair:
    if selection.selected_index == 0 and selection.student_index is not None:
        return ModelPair(baseline_name, selection.student_index, is_rejected=True)
    return ModelPair(baseline_name, selection.selected_index)
