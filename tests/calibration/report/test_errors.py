import numpy as np
import pytest
from scipy.special import softmax

from calibration.report.errors import count_errors
from calibration.report.units import Unit, eps_text
from guard.bundle.decision import DecisionRule


@pytest.mark.parametrize(
    ("rule", "classes", "sureness"),
    [
        (DecisionRule(), 5, lambda z: softmax(z, axis=1).max(axis=1)),
        (DecisionRule((0.2,)), 2, lambda z: abs(softmax(z, axis=1)[:, 1] - 0.2)),
    ],
)
def test_the_softmax_baseline_flags_as_many_rows(rule, classes, sureness):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(2000, classes)).astype(np.float32)
    wrong = rng.random(2000) > sureness(logits)
    flagged = rng.random(2000) < 0.2
    errors = count_errors(rule, logits, wrong, flagged)
    assert errors.flagged_rows == np.sum(wrong & flagged)
    assert errors.softmax_flagged_rows == wrong[sureness(logits).argsort()[: flagged.sum()]].sum()


def test_rows_that_tie_count_in_proportion():
    wrong = np.arange(100) < 40
    assert count_errors(DecisionRule(), np.zeros((100, 3)), wrong, wrong).softmax_flagged_rows == 16


@pytest.mark.parametrize(
    ("eps", "text", "half"),
    [
        (2 / 255, "2/255", "1/255"),
        (0.0123 / 255, "0.0123/255", "0.00615/255"),
        (0.2, "0.2", "0.1"),
        (3e-5, "0.00003", "0.000015"),
        (1500, "1500", "750"),
    ],
)
def test_distances_keep_to_the_unit_of_eps(eps, text, half):
    assert (eps_text(eps), Unit.of(eps).text(eps / 2)) == (text, half)
