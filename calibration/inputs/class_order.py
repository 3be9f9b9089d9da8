"""Which of the model's classes each folder of images is, where no name says so."""

from dataclasses import replace

import numpy as np

from calibration.checks import Alarm
from calibration.data.dataset import Dataset
from calibration.data.labels import by_their_numbers
from calibration.stats.paired import clearly_more_accurate
from guard.tensors import Array

_LISTED_FOLDERS = 30


def with_class_order(
    dataset: Dataset, index: Array, prediction: Array
) -> tuple[Dataset, Alarm | None]:
    """Labels in the order that the `prediction` of the rows at `index` shows, or an alarm.

    torchvision and Keras sort folders as text, so that 10 comes before 2. Others sort by number.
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
        return dataset, _alarm(orders[1], ours, theirs)
    labels = dataset.labels_by_folder(orders[0])[index]
    return dataset, _other_order(orders[0], labels, prediction)


def _other_order(order: list[str], labels: Array, prediction: Array) -> Alarm | None:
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
    return _alarm([order[folder] for folder in best_classes(slice(None)).argsort()], ours, theirs)


def _alarm(order: list[str], ours: Array, theirs: Array) -> Alarm:
    listed = ",".join(order[:_LISTED_FOLDERS]) + ",..." * (len(order) > _LISTED_FOLDERS)
    return Alarm(
        "class-order",
        f"accuracy rises from {ours.mean():.1%} to {theirs.mean():.1%} with the class folders in "
        f"another order; give the one that the model has, such as --class-names {listed}",
    )
