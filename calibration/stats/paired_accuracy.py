"""Comparing two accuracies on the same rows. Each argument marks the rows that one gets right."""

import math

import numpy as np

from guard.tensors import Array

_STANDARD_ERRORS = 3


def clearly_more_accurate(ours: Array, theirs: Array) -> bool:
    """By McNemar's test."""
    gained, lost = (ours & ~theirs).sum(), (theirs & ~ours).sum()
    return bool(gained - lost > _STANDARD_ERRORS * math.sqrt(gained + lost))


def balanced_accuracy(right: Array, labels: Array) -> float:
    """The mean of the accuracies in each class that has rows."""
    _, which, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return float((right / counts[which]).sum() / len(counts))


def clearly_fairer(ours: Array, theirs: Array, labels: Array) -> bool:
    """Whether `ours` clearly leads in balanced accuracy, allowing each class an unsampled loss."""
    _, which, counts = np.unique(labels, return_inverse=True, return_counts=True)
    gains = (ours.astype(float) - theirs) / counts[which]
    variance = np.square(gains).sum() + np.square(1 / counts).sum()
    return bool(gains.sum() > _STANDARD_ERRORS * math.sqrt(variance))
