"""What flips a row, in the user's own columns and units."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch

from calibration.data.reading import text_array
from calibration.data.stored import StoredRows
from calibration.inputs.problem import Problem
from calibration.margins.gaps import Goal
from guard.bundle.columns import Column
from guard.tensors import Array

_MAX_WEIGHED = 256  # With more changes than this, their sizes rank them.
_NAMED_FEATURES = 3


@dataclass(frozen=True)
class Change:
    feature: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.feature} {self.before} to {self.after}"


@dataclass(frozen=True)
class FeatureFigures:
    """Shares of the adversarial examples."""

    name: str
    main_ratio: float  # Its change does most to flip the row.
    changed_ratio: float


def explain(problem: Problem, index: Array, examples: Array) -> list[list[Change]]:
    """For the rows at `index`: each one's changes, from the one that does most to flip it down."""
    rows = zip(problem.rows(index), examples, problem.logits[index], strict=True)
    return [_changes(problem, x, moved, logits) for x, moved, logits in rows]


def count_features(explained: Sequence[Sequence[Change]]) -> list[FeatureFigures]:
    found = [changes for changes in explained if changes]
    main = Counter(changes[0].feature for changes in found)
    changed = Counter(change.feature for changes in found for change in changes)
    names = sorted(changed, key=lambda name: (-main[name], -changed[name]))
    return [FeatureFigures(n, main[n] / len(found), changed[n] / len(found)) for n in names]


def on_features(features: Sequence[FeatureFigures]) -> str:
    named = [
        f"{'column ' if f.name.isdigit() else ''}{f.name} ({f.main_ratio:.0%})"
        for f in features[:_NAMED_FEATURES]
        if f.main_ratio
    ]
    return f"What most often flips a row is a change of {', '.join(named)}." if named else ""


def explanation_columns(
    problem: Problem, examples: StoredRows, margin: Array
) -> tuple[dict[str, Array], list[FeatureFigures]]:
    """For a margin file of all rows."""
    moved = examples[:]
    found = np.flatnonzero(np.isfinite(margin))
    explained = explain(problem, found, moved[found]) if len(found) else []
    told = np.full(len(moved), "", object)
    told[found] = ["; ".join(map(str, changes)) for changes in explained]
    columns = {"explanation": text_array(told)}
    if problem.preprocessing.is_text.any():
        table = problem.preprocessing.table or ()
        stored = problem.preprocessing.as_stored(moved)
        cells = [[_cell(c, value) for c, value in zip(table, row, strict=True)] for row in stored]
        columns["example_text"] = text_array(chain(*cells)).reshape(moved.shape)
    return columns, count_features(explained)


def _changes(problem: Problem, x: Array, moved: Array, logits: Array) -> list[Change]:
    preprocessing = problem.preprocessing
    changed = np.flatnonzero((x != moved) & ~(np.isnan(x) & np.isnan(moved)))
    if len(changed) > _MAX_WEIGHED:
        effect = (np.abs(moved - x) / np.fmax(preprocessing.scale or 1, 1e-30))[changed]
    else:
        undone = np.where(np.arange(len(x)) == changed[:, None], x, moved)
        goal = Goal.of(problem.rule, torch.tensor(problem.rule.scores(logits[None])))
        effect = goal.lead(torch.from_numpy(problem.classifier.served_logits(undone))).numpy()
    table = preprocessing.table or (Column(),) * len(x)
    return [
        Change(
            preprocessing.feature_name(n),
            *(
                _cell(table[n], row[n]) or "missing"
                for row in map(preprocessing.as_stored, (x, moved))
            ),
        )
        for n in changed[np.argsort(-effect, kind="stable")].tolist()
    ]


def _cell(column: Column, value: float) -> str:
    """A number is written in full, since a rounded one might not flip the row."""
    if column.texts is not None:
        return column.text(value)
    return "" if math.isnan(value) else np.format_float_positional(value, trim="-")
