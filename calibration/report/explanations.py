"""What flips a row, in the user's own columns and units."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from calibration.data.reading import text_array
from calibration.data.stored import StoredRows
from calibration.inputs.problem import Problem
from guard.bundle.columns import Column
from guard.tensors import Array
from guard.verification.explaining import (
    Change,
    as_explanation,
    in_words,
    of_stored_rows,
    taken_back,
)
from guard.verification.tolerances import Tolerances

_MAX_WEIGHED = 256  # With more changes than this, their sizes rank them.
_NAMED_FEATURES = 3


@dataclass(frozen=True)
class FeatureFigures:
    """The shares of the adversarial examples in which one feature changes."""

    name: str
    main_ratio: float  # Its change is the one that does most to flip the row.
    changed_ratio: float  # It changes at all.


def explain(problem: Problem, index: Array, examples: Array) -> list[list[Change]]:
    """The changes from each row at `index` to its example, with the most effective first."""
    rows = zip(problem.rows(index), examples, problem.logits[index], strict=True)
    tolerances = of_stored_rows(problem.preprocessing)
    return [_changes(problem, tolerances, *row) for row in rows]


def count_features(explained: Sequence[Sequence[Change]]) -> list[FeatureFigures]:
    """Each changed feature's figures, with those that most often make the main change first."""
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
    """A margin file's `explanation` and `example_text` for all rows, and the features' figures."""
    moved = examples[:]
    found = np.flatnonzero(np.isfinite(margin))
    explained = explain(problem, found, moved[found]) if len(found) else []
    told = np.full(len(moved), "", object)
    told[found] = list(map(as_explanation, explained))
    columns = {"explanation": text_array(told)}
    if problem.preprocessing.is_text.any():
        table = problem.preprocessing.table or ()
        stored = problem.preprocessing.as_stored(moved)
        cells = [[_cell(c, value) for c, value in zip(table, row, strict=True)] for row in stored]
        columns["example_text"] = text_array(chain(*cells)).reshape(moved.shape)
    return columns, count_features(explained)


def _changes(
    problem: Problem, tolerances: Tolerances, x: Array, moved: Array, logits: Array
) -> list[Change]:
    """One example's changes, ranked by how far undoing each alone restores the row's decision."""
    preprocessing = problem.preprocessing
    origin = np.array(preprocessing.origin or 0)
    stored = [each[None] + origin for each in (x, moved)]
    before, after = map(tolerances.rows, stored)
    changed = np.flatnonzero(tolerances.changed(before, after))
    if len(changed) < 2:
        effect = np.zeros(len(changed))
    elif len(changed) > _MAX_WEIGHED:
        effect = (np.abs(moved - x) / np.fmax(preprocessing.scale or 1, 1e-30))[changed]
    else:
        row, example = (each.repeat(len(changed), axis=0) for each in stored)
        trials = taken_back(tolerances, row, example, np.arange(len(x)) == changed[:, None])
        scores = problem.classifier.served_logits((trials - origin).astype(x.dtype))
        kind = problem.rule.kind
        with np.errstate(all="ignore"):
            effect = kind.lead(kind.origin(problem.rule.scores(logits[None])), scores)
    (changes,) = in_words(tolerances, before, after)
    return [changes[n] for n in np.argsort(-effect, kind="stable")]


def _cell(column: Column, value: float) -> str:
    """A cell as text. A number is written in full, since a rounded one might not flip the row."""
    if column.vocabulary is not None:
        return column.text(value)
    return "" if math.isnan(value) else np.format_float_positional(value, trim="-")
