"""Preflight checks that a table's columns and the folders of images are in the model's order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibration.checks import Alarm
from calibration.data.dataset import Dataset
from calibration.data.labels import by_their_numbers
from calibration.graph.encoder.lookups import Lookup
from calibration.stats.paired import clearly_more_accurate
from guard.bundle.preprocessing import Preprocessing
from guard.errors import quote
from guard.tensors import Array

_FEWEST_ROWS, _MOST_ROWS = 50, 2000
_MOST_COLUMNS = 500
_FEWEST_THRESHOLDS = 5
_POOR, _GOOD = 0.15, 0.5  # Of the fit, from 0 to 1.
_LISTED_FOLDERS = 30


def split_order(
    dataset: Dataset, preprocessing: Preprocessing, lookups: Sequence[Lookup]
) -> Alarm | None:
    """An alarm if the thresholds of two features each miss their own column, and fit another.

    A tree learns its thresholds from the values of its own feature, so they divide that column's
    rows. This check therefore needs no labels.
    """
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
    """Whether the sorted `values` differ between their first and last deciles.

    A sample of a sparse column may show none of the values that the trees split.
    """
    tenth = len(values) // 10
    return bool(len(values) and values[tenth] < values[-1 - tenth])


def _fit(thresholds: Array, values: Array) -> float:
    """The share of the thresholds that each divide the sorted `values` at a place of their own."""
    ways = np.unique(values.searchsorted(thresholds))
    inside = ((ways > 0) & (ways < len(values))).sum()
    return float(inside / min(len(thresholds), len(values) // 2 + 1))


def with_class_order(
    dataset: Dataset, index: Array, prediction: Array
) -> tuple[Dataset, Alarm | None]:
    """The dataset with its folders in the order that the model fits, and any alarm.

    torchvision and Keras sort folders as text, so that 10 comes before 2, and others sort by
    number. The order that is clearly more accurate is taken. `prediction` is for the rows at
    `index`.
    """
    if dataset.labels is None or dataset.labels.ndim > 1 or not dataset.folders:
        return dataset, None
    orders = [list(dataset.folders), by_their_numbers(dataset.folders)]
    if not np.array_equal(dataset.labels_by_folder(orders[0]), dataset.labels):
        orders.reverse()
    ours, theirs = (prediction == dataset.labels_by_folder(each)[index] for each in orders)
    if clearly_more_accurate(theirs, ours):
        orders.reverse()
        dataset = replace(dataset, labels=dataset.labels_by_folder(orders[0]), classes=orders[0])
    elif orders[0] != orders[1] and theirs.sum() > ours.sum():
        return dataset, _class_order_alarm(orders[1], ours, theirs)
    labels = dataset.labels_by_folder(orders[0])[index]
    return dataset, _better_class_order(orders[0], labels, prediction)


def _better_class_order(order: list[str], labels: Array, prediction: Array) -> Alarm | None:
    """An alarm if the order that fits half of the rows best is clearly better on the others."""
    ours = prediction == labels
    if ours.all():
        return None
    from scipy.optimize import linear_sum_assignment

    def best_classes(rows: slice) -> Array:
        counts = np.eye(len(order)) / 2  # A folder stays where it is, unless rows say otherwise.
        np.add.at(counts, (labels[rows], prediction[rows]), 1)
        return np.asarray(linear_sum_assignment(counts, maximize=True)[1])

    even, odd = slice(0, None, 2), slice(1, None, 2)
    theirs = np.empty(len(labels), bool)
    for fitted, judged in ((even, odd), (odd, even)):
        theirs[judged] = best_classes(fitted)[labels[judged]] == prediction[judged]
    if not clearly_more_accurate(theirs, ours) or theirs.mean() < 1.25 / len(order) + 0.1:
        return None
    return _class_order_alarm(
        [order[folder] for folder in best_classes(slice(None)).argsort()], ours, theirs
    )


def _class_order_alarm(order: list[str], ours: Array, theirs: Array) -> Alarm:
    listed = ",".join(order[:_LISTED_FOLDERS]) + ",..." * (len(order) > _LISTED_FOLDERS)
    return Alarm(
        "class-order",
        f"accuracy rises from {ours.mean():.1%} to {theirs.mean():.1%} with the class folders in "
        f"another order; give the one that the model has, such as --class-names {listed}",
    )
