"""Brittleness and recall for each predicted class. The guarantee covers them only together."""

from collections import Counter
from dataclasses import dataclass

from calibration.report.findings import Findings
from calibration.stats.evaluation import share_interval
from guard.bundle.decision import ABSTAIN_NAME
from guard.bundle.decision_kinds import ABSTAIN
from guard.tensors import Array


@dataclass(frozen=True)
class ClassFigures:
    number: int
    name: str | None
    # Over all rows.
    rows: int
    brittle_ratio: float
    # Over the held-out rows.
    brittle_rows: int
    recall: float | None
    recall_interval: tuple[float, float] | None


def by_class(found: Findings) -> list[ClassFigures]:
    """The figures of each class that is predicted. A row counts for each in its decision."""
    prediction, classes = found.problem.prediction, found.manifest.model.decisions
    rule, held_out = found.problem.rule, prediction[found.held_out]

    def count(chosen: Array) -> dict[int, int]:
        numbers = chosen if chosen.ndim == 1 else rule.members(chosen)[1]
        return Counter(numbers.tolist())

    rows, brittle, held_brittle, caught = (
        count(chosen)
        for chosen in (
            prediction,
            prediction[found.bounds.brittle(found.manifest.eps)],
            held_out[found.brittle],
            held_out[found.brittle & found.flagged],
        )
    )
    return [
        ClassFigures(
            number=c,
            name=ABSTAIN_NAME if c == ABSTAIN else found.problem.class_name(c),
            rows=rows[c],
            brittle_ratio=brittle[c] / rows[c],
            brittle_rows=held_brittle[c],
            recall=caught[c] / held_brittle[c] if held_brittle[c] else None,
            recall_interval=share_interval(caught[c], held_brittle[c]) if held_brittle[c] else None,
        )
        for c in (*range(classes), ABSTAIN)
        if rows[c]
    ]
