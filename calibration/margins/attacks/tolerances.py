"""The attack under a table's tolerances: the server's column search, bisected over the radius.

A margin is then the least multiple of the tolerances that flips the row.
"""

import numpy as np

from calibration.margins.attacks.efforts import Effort
from calibration.margins.examples import in_data_units, with_needed_changes
from calibration.margins.radius_search import bisected_margins
from calibration.models.classifier import Classifier
from guard.tensors import Array
from guard.verification.column_search import ColumnSearch
from guard.verification.outcome import Outcome
from guard.verification.slices import finish

_STARTS_A_RESTART = 5  # Each radius is searched anew, so it gets a share of the effort's starts.


def margins_under_tolerances(
    classifier: Classifier, x: Array, norm: str, effort: Effort
) -> tuple[Array, Array, Array]:
    """Margins and examples, both NaN where none was found, and the rows that could be searched."""
    served, preprocessing = classifier.served, classifier.preprocessing
    restarts = effort.starts // _STARTS_A_RESTART
    search = ColumnSearch(served, served.imported.spec, preprocessing, norm, restarts)
    batch = served.imported.tensor(x)
    logits = served(batch)

    def attack_at(rows: Array, radius: Array) -> Outcome:
        found, example = finish(search.seeking(batch[rows], logits[rows], radius))
        return Outcome(np.zeros_like(found), found, example)

    _, margins, changed = bisected_margins(attack_at, search.lengths, batch, proves=False)
    examples = np.full_like(x, np.nan)
    if (found := np.isfinite(margins)).any():
        decision = classifier.rule.decide(logits[found])
        needed = with_needed_changes(classifier, batch[found], changed[found], decision)
        margins[found] = np.minimum(margins[found], search.lengths(batch[found], needed))
        examples[found] = in_data_units(classifier, x[found], needed, decision)
    is_lost = np.isnan(examples).all(axis=1)
    could_search = search.tolerances.covers(search.tolerances.rows(batch)) & ~(found & is_lost)
    return np.where(is_lost, np.nan, margins).astype(np.float32), examples, could_search
