import numpy as np
import pytest

from calibration.stats.disclosure import are_guessable, coarse, coarse_rules
from calibration.stats.rules import HeldOut, rule_table
from guard.bundle.decision import EXEMPT

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("rows", "guessable"),
    [
        (RNG.integers(0, 100, (256, 10)), True),
        (RNG.normal(size=(256, 3)), True),
        (RNG.random((256, 1000)) < 0.005, True),
        (np.full((256, 50), np.nan), True),
        (RNG.normal(size=(256, 12)), False),
        (RNG.integers(0, 256, (20, 3072)), False),
    ],
)
def test_narrow_and_sparse_tables_are_guessable_and_images_are_not(rows, guessable):
    assert are_guessable(np.float32(rows)) == guessable


def test_a_coarse_figure_stays_on_its_side_of_the_cut():
    values = np.float32([0, 0.01234, 0.1231, 0.1236, 0.129, 987, EXEMPT])
    for cut in (0.1233, 0.1291):
        assert (coarse(values, cut) <= cut).tolist() == (values <= cut).tolist()
    assert (
        coarse(values, 1).tolist() == np.float32([0, 0.012, 0.12, 0.12, 0.13, 990, EXEMPT]).tolist()
    )


def test_coarse_rules_lower_no_threshold_and_raise_them_little():
    rng = np.random.default_rng(1)
    margin = np.float32(rng.exponential(size=1000))
    score = np.float32(margin * rng.lognormal(0, 0.3, 1000))
    exact = rule_table(HeldOut(score, margin, np.ones(1000, bool)), 0.3, 0.95, 0.95)
    rounded = coarse_rules(exact, 0.3)
    assert not np.isin(rounded["eps"], margin).any()
    eps = np.concatenate([exact["eps"], rounded["eps"]])
    eps = eps[(eps >= rounded["eps"][0]) & (eps <= rounded["eps"][-1])]
    new, old = (t["threshold"][t["eps"].searchsorted(eps, "right") - 1] for t in (rounded, exact))
    assert (new >= old).all()
    assert np.mean(new / old) < 1.01
