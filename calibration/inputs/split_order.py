"""Whether a table's columns are in a tree model's order, by where the trees split them.

A tree learns its thresholds from the values of its own feature, so they part that column's rows.
This needs no labels.
"""

from collections.abc import Sequence

import numpy as np

from calibration.checks import Alarm
from calibration.data.dataset import Dataset
from calibration.graph.encoder.lookups import Lookup
from guard.bundle.preprocessing import Preprocessing
from guard.errors import quote
from guard.tensors import Array

_FEWEST_ROWS, _MOST_ROWS = 50, 2000
_MOST_COLUMNS = 500
_FEWEST_THRESHOLDS = 5
_POOR, _GOOD = 0.15, 0.5  # Of the fit, from 0 to 1.


def split_order(
    dataset: Dataset, preprocessing: Preprocessing, lookups: Sequence[Lookup]
) -> Alarm | None:
    """An alarm if the thresholds of two features each miss their own column, and fit another."""
    names = dataset.columns or ()
    if len(dataset) < _FEWEST_ROWS or not 1 < len(names) == len(lookups) <= _MOST_COLUMNS:
        return None
    index = dataset.spread(min(len(dataset), _MOST_ROWS))
    columns = [np.sort(each[~np.isnan(each)]) for each in preprocessing.prepare(dataset.x[index]).T]
    thresholds = {
        place: np.sort(list(lookup.thresholds))
        for place, lookup in enumerate(lookups)
        if len(lookup.thresholds) >= _FEWEST_THRESHOLDS
    }
    own_fit = {place: _fit(cuts, columns[place]) for place, cuts in thresholds.items()}
    # A column that fits its own place is not the one that another place is missing.
    free = [place for place in range(len(columns)) if own_fit.get(place, 0) < _GOOD]
    best = [
        max((_fit(thresholds[place], columns[other]), place, other) for other in free)
        for place, fit in own_fit.items()
        if fit < _POOR and _varies(columns[place])
    ]
    misplaced = [each for each in best if each[0] > _GOOD]
    if len(misplaced) < 2:
        return None
    _, place, other = max(misplaced)
    return Alarm(
        "column-order",
        f"the trees' thresholds for feature {place} miss the column {quote(names[place])} that is "
        f"in that place, and fit {quote(names[other])}; list the columns with --columns, in the "
        "order that the model was trained on",
    )


def _varies(values: Array) -> bool:
    """A sample of a sparse column may show none of the values that the trees split."""
    tenth = len(values) // 10
    return bool(len(values) and values[tenth] < values[-1 - tenth])


def _fit(thresholds: Array, values: Array) -> float:
    """The share of the thresholds that part the sorted `values` each in another way."""
    ways = np.unique(values.searchsorted(thresholds))
    inside = ((ways > 0) & (ways < len(values))).sum()
    return float(inside / min(len(thresholds), len(values) // 2 + 1))
