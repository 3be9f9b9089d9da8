"""Converting a verifier's examples, which are the model's tensors, to rows in data units."""

import numpy as np

from calibration.models.classifier import Classifier
from guard.tensors import Array
from guard.verification.explaining import Explainer, nudged
from guard.verification.slices import finish
from guard.verification.tolerances import same


def in_data_units(classifier: Classifier, x: Array, changed: Array, decision: Array) -> Array:
    """Convert `changed`, the examples of the rows `x`, to [rows, features] in data units.

    A row is NaN if, once converted, it no longer flips the model from `decision`.
    """
    imported = classifier.served.imported
    before, after = (each.reshape(x.shape) for each in (imported.tensor(x), changed))
    rows = imported.preprocessing.denormalise(changed).reshape(x.shape)
    rows = np.where(same(before, after), x, rows.clip(*imported.preprocessing.limits()))
    rows = nudged(rows, lambda each: imported.tensor(each).reshape(x.shape), before, after)
    if changed.dtype == np.float64 and not imported.preprocessing.normalises:
        # A report gives each float32 in its fewest digits, which such a model tells from it.
        origin = np.array(imported.preprocessing.origin or 0)
        rows = nudged(rows, lambda each: each.astype(str).astype(float) + origin, before, after)
    rows[~_flips(classifier, imported.tensor(rows), decision)] = np.nan
    return rows


def with_needed_changes(
    classifier: Classifier, batch: Array, changed: Array, decision: Array
) -> Array:
    """Undo each change that an example does not need, as a search in Linf makes many for free."""
    served = classifier.served
    explainer = Explainer(served.imported.spec, served.imported.preprocessing, served)
    return finish(explainer.pruning(batch, changed, decision))


def _flips(classifier: Classifier, batch: Array, decision: Array) -> Array:
    rule = classifier.rule
    return rule.flipped(decision, rule.decide(classifier.served(batch)))
