"""Brittleness and recall for each predicted class. The guarantee covers them only together."""

from dataclasses import dataclass

import numpy as np

from calibration.report.findings import Findings
from calibration.stats.evaluation import share_interval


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
    """With several labels, a row counts for each that is on."""
    prediction, classes = found.problem.prediction, found.manifest.model.decisions
    held_out = prediction[found.held_out]
    rows, brittle, held_brittle, caught = (
        (chosen.sum(axis=0) if chosen.ndim > 1 else np.bincount(chosen, minlength=classes)).tolist()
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
            name=found.problem.class_name(c),
            rows=rows[c],
            brittle_ratio=brittle[c] / rows[c],
            brittle_rows=held_brittle[c],
            recall=caught[c] / held_brittle[c] if held_brittle[c] else None,
            recall_interval=share_interval(caught[c], held_brittle[c]) if held_brittle[c] else None,
        )
        for c in range(classes)
        if rows[c]
    ]
