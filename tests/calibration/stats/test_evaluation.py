"""Intervals, and the test that names a class: against SciPy's, and by simulation."""

import numpy as np
import pytest
from scipy.stats import binomtest

from calibration.stats.evaluation import clearly_below, share_interval
from calibration.stats.threshold import guaranteed_threshold

TRIALS = 1000
# Three standard errors above the 2.5% that is allowed.
MOST_FALSE_ALARMS = 0.025 + 3 * np.sqrt(0.025 * 0.975 / TRIALS)


@pytest.mark.parametrize(("count", "rows"), [(0, 1), (1, 1), (0, 40), (24, 40), (4999, 5000)])
def test_the_interval_is_clopper_and_pearsons(count, rows):
    assert share_interval(count, rows) == pytest.approx(binomtest(count, rows).proportion_ci())


def test_a_lone_group_is_marked_where_its_interval_is_below():
    for rows in (1, 2, 7, 59, 200):
        marked = [clearly_below(np.array([k]), np.array([rows]), 0.95)[0] for k in range(rows + 1)]
        assert marked == [binomtest(k, rows).proportion_ci().high < 0.95 for k in range(rows + 1)]


@pytest.mark.parametrize(
    "rows",
    [np.full(2, 500), np.full(10, 60), np.full(1000, 50), 2000 // np.arange(1, 1001), np.arange(9)],
    ids=["2", "10", "1,000", "1,000 with a long tail", "tiny"],
)
def test_classes_that_just_keep_the_promise_are_seldom_named(rows):
    caught = np.random.default_rng(0).binomial(rows, 0.95, (TRIALS, len(rows)))
    assert np.mean([clearly_below(each, rows, 0.95).any() for each in caught]) < MOST_FALSE_ALARMS


def test_nor_are_they_where_the_same_rows_set_the_threshold():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        score, classes = rng.random(2000), rng.integers(0, 100, 2000)
        caught = np.bincount(classes, score <= guaranteed_threshold(score, 0.95, 0.5))
        alarms += clearly_below(caught, np.bincount(classes), 0.95).any()
    assert alarms / TRIALS < MOST_FALSE_ALARMS


@pytest.mark.parametrize(
    ("own", "others", "least"),
    [(40, np.full(9, 40), 0.98), (40, np.full(999, 40), 0.95), (20, np.ones(999, int), 0.95)],
    ids=["of 10", "of 1,000", "of 1,000 that are too small to judge"],
)
def test_a_class_with_a_recall_of_60_percent_is_named(own, others, least):
    rows, recall = np.append(own, others), np.append(0.6, np.full(len(others), 0.96))
    caught = np.random.default_rng(0).binomial(rows, recall, (300, len(rows)))
    assert np.mean([clearly_below(each, rows, 0.95)[0] for each in caught]) > least
