import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, binomtest

from calibration.stats.evaluation import is_brittle
from calibration.stats.rules import rule_table
from calibration.stats.split import split_rows
from calibration.stats.threshold import brittle_rows_needed, guaranteed_threshold
from guard import GuardError
from guard.detection.rules import Rules

MANIFEST = SimpleNamespace(eps=None, threshold=None, risk=None)  # So that the table always answers.


@pytest.mark.parametrize(
    ("recall", "confidence", "rows"), [(0.95, 0.95, 59), (0.99, 0.95, 299), (0.9, 0.9, 22)]
)
def test_sample_sizes_are_wilks(recall, confidence, rows):
    assert brittle_rows_needed(recall, confidence) == rows
    with pytest.raises(ValueError, match="too few"):
        guaranteed_threshold(np.ones(rows - 1), recall, confidence)


@given(st.floats(0.5, 0.995), st.floats(0.5, 0.995), st.integers(0, 2000))
def test_the_rank_is_the_lowest_that_keeps_the_promise(recall, confidence, spare):
    count = brittle_rows_needed(recall, confidence) + spare
    rank = int(guaranteed_threshold(np.arange(1.0, count + 1), recall, confidence))

    def chance_of_keeping_it(k):
        return beta.sf(recall, k, count - k + 1) if k else 0

    assert chance_of_keeping_it(rank) >= confidence - 1e-9
    assert chance_of_keeping_it(rank - 1) < confidence + 1e-9


@given(st.integers(0, 10**6), st.integers(80, 250), st.sampled_from([5, 1000]), st.floats(0, 1))
def test_the_table_holds_the_threshold_that_calibration_sets_at_any_eps(seed, rows, levels, eps):
    rng = np.random.default_rng(seed)
    margin, score = np.float32(rng.integers(0, levels, (2, rows)) / levels)
    margin[:3] = np.nan
    margin[-10:] = 2
    table = rule_table(score, margin, 1.0, 0.95, 0.95)
    rules, brittle = Rules(MANIFEST, table), is_brittle(margin, eps)
    if brittle.sum() < 59 or eps < 1e-30:
        with pytest.raises(GuardError, match="outside the range"):
            rules.at(eps)
    else:
        assert rules.at(eps).threshold == guaranteed_threshold(score[brittle], 0.95, 0.95)


def test_a_sharp_scorer_flags_all_that_it_can_without_a_false_flag():
    margin = np.arange(1, 1001, dtype=np.float32)
    score = margin.copy()
    score[[0, 500]] = 700, 496.5
    rules = Rules(MANIFEST, rule_table(score, margin, 500, 0.95, 0.95))
    assert [rules.at(eps).threshold for eps in (500, 600)] == [496, 600]
    assert rules.at(900).threshold < 880  # Too few other rows to tell.


def test_the_range_that_a_refusal_names_is_served():
    margin = np.float32(np.random.default_rng(0).lognormal(-3, 1, 500))
    rules = Rules(MANIFEST, rule_table(margin, margin, 0.05, 0.95, 0.95))
    with pytest.raises(GuardError) as refusal:
        rules.at(1e300)
    low, high = map(float, re.search(r"from (\S+) to (\S+),", str(refusal.value)).groups())
    assert [np.sum(margin <= rules.at(eps).eps) for eps in (low, high)] == [59, 489]


@pytest.mark.parametrize("rows", [250, 450, 3000])
@pytest.mark.parametrize("levels", [12, 10**6], ids=["ties", "continuous"])
def test_simulated_calibrations_miss_the_promise_no_more_often_than_allowed(rows, levels):
    """Split at one eps, as calibration does, then ask at that one and at another."""
    rng = np.random.default_rng(rows)

    def draw(count):
        margin = rng.random(count)
        return margin, np.ceil(levels * margin * rng.lognormal(0, 0.3, count))

    traffic_margin, traffic_score = draw(2_000_000)
    traffic = {eps: np.sort(traffic_score[traffic_margin <= eps]) for eps in (0.4, 0.7)}
    misses = Counter()
    for _ in range(1000):
        margin, score = draw(rows)
        held_out = split_rows(margin, 0.4, "auto", 59, rng).held_out
        for eps, brittle_traffic in traffic.items():
            scores = score[held_out][margin[held_out] <= eps]
            ours, plain = guaranteed_threshold(scores, 0.95, 0.95), np.quantile(scores, 0.95)
            recalls = brittle_traffic.searchsorted([ours, plain], "right") / len(brittle_traffic)
            misses.update({eps: int(recalls[0] < 0.95), "plain": int(recalls[1] < 0.95)})
    for eps in traffic:
        assert binomtest(misses[eps], 1000, 0.05, alternative="greater").pvalue > 0.01
    assert misses["plain"] > 800 or levels == 12  # Of 2,000. Ties lift even a plain quantile.
