"""A verifier's examples, which are the model's tensors, as rows in data units."""

import numpy as np

from calibration.models.classifier import Classifier
from guard.tensors import Array

_NUDGES = 8
_PRUNING_ROUNDS = 2


def in_data_units(classifier: Classifier, x: Array, changed: Array, decision: Array) -> Array:
    """Like `x`: [rows, features]. NaN for a row that, converted, no longer flips the model."""
    imported = classifier.served.imported
    before, after = (each.reshape(x.shape) for each in (imported.tensor(x), changed))
    is_same = (before == after) | (np.isnan(before) & np.isnan(after))
    rows = imported.preprocessing.denormalise(changed).reshape(x.shape)
    rows = np.where(is_same, x, rows.clip(*imported.preprocessing.limits()))
    way = np.sign(after - before)
    for _ in range(_NUDGES):  # An example for trees lies on a threshold, so rounding matters.
        is_short = (imported.tensor(rows).reshape(x.shape) - after) * way < 0
        if not is_short.any():
            break
        rows[is_short] = np.nextafter(rows, np.copysign(np.inf, way).astype(np.float32))[is_short]
    rows[~_flips(classifier, imported.tensor(rows), decision)] = np.nan
    return rows


def with_needed_changes(
    classifier: Classifier, batch: Array, changed: Array, decision: Array
) -> Array:
    """A search in Linf moves features for free. This takes back each change that is not needed."""
    before = batch.reshape(len(batch), -1)
    after = changed.reshape(before.shape).copy()
    for _ in range(_PRUNING_ROUNDS):
        differs = (before != after) & ~(np.isnan(before) & np.isnan(after))
        for feature in np.flatnonzero(differs.any(axis=0)):
            rows = np.flatnonzero(differs[:, feature])
            trials = after[rows]
            trials[:, feature] = before[rows, feature]
            flips = _flips(classifier, trials.reshape(-1, *batch.shape[1:]), decision[rows])
            after[rows[flips]] = trials[flips]
    return after.reshape(batch.shape)


def _flips(classifier: Classifier, batch: Array, decision: Array) -> Array:
    rule = classifier.rule
    return rule.flipped(decision, rule.decide(classifier.served(batch)))
