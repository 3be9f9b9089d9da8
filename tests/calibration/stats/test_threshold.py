import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, binomtest

from calibration.stats import rules as rules_module
from calibration.stats.rules import HeldOut, rule_table, threshold_at
from calibration.stats.split import split_rows
from calibration.stats.threshold import brittle_rows_needed, guaranteed_threshold
from guard import GuardError
from guard.detection.rules import Rules
from support.traffic import Traffic, too_often

MANIFEST = SimpleNamespace(  # So that the table always answers.
    eps=None, threshold=None, risk=None, only_eps=False, guarantee=SimpleNamespace(proven=False)
)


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


@given(st.integers(0, 10**6), st.integers(80, 200), st.sampled_from([5, 1000]), st.floats(0, 1))
def test_the_table_holds_the_threshold_that_calibration_sets_at_any_eps(seed, rows, levels, eps):
    rng = np.random.default_rng(seed)
    margin, score = np.float32(rng.integers(0, levels, (2, rows)) / levels)
    margin[:3] = 0
    margin[-10:] = 2, 2, 2, 2, 2, *[np.inf] * 5
    unseen = (rng.random(rows) < 0.9) | (np.arange(rows) < 60)
    held_out = HeldOut(score, margin, unseen)
    rules, brittle = Rules(MANIFEST, rule_table(held_out, 1.0, 0.95, 0.95)), margin <= eps
    if np.sum(brittle & unseen) < 59 or eps < 1e-30:
        with pytest.raises(GuardError, match="outside the range"):
            rules.at(eps)
    else:
        assert rules.at(eps).threshold == threshold_at(held_out, eps, 0.95, 0.95)
        assert rules.at(eps).threshold == max(
            guaranteed_threshold(score[counted], 0.95, 0.95)
            for counted in (brittle, brittle & unseen)
        )


def distinct(score, margin):
    return HeldOut(score, margin, np.ones(len(score), bool))


def test_a_sharp_scorer_flags_all_that_it_can_without_a_false_flag():
    margin = np.arange(1, 1001, dtype=np.float32)
    score = margin.copy()
    score[[0, 500]] = 700, 496.5
    rules = Rules(MANIFEST, rule_table(distinct(score, margin), 500, 0.95, 0.95))
    assert [rules.at(eps).threshold for eps in (500, 600)] == [496, 600]
    assert rules.at(900).threshold < 880  # Too few other rows to tell.


def test_the_range_that_a_refusal_names_is_served():
    margin = np.float32(np.random.default_rng(0).lognormal(-3, 1, 500))
    rules = Rules(MANIFEST, rule_table(distinct(margin, margin), 0.05, 0.95, 0.95))
    with pytest.raises(GuardError) as refusal:
        rules.at(1e300)
    low, high = map(float, re.search(r"from (\S+) to (\S+),", str(refusal.value)).groups())
    assert [np.sum(margin <= rules.at(eps).eps) for eps in (low, high)] == [59, 489]


@pytest.mark.parametrize("rows", [250, 450, 3000])
@pytest.mark.parametrize("levels", [12, 10**6], ids=["ties", "continuous"])
@pytest.mark.slow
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
        held_out = split_rows(margin, np.arange(rows), 0.4, "auto", 59, rng, None, True).held_out
        for eps, brittle_traffic in traffic.items():
            scores = score[held_out][margin[held_out] <= eps]
            ours, plain = guaranteed_threshold(scores, 0.95, 0.95), np.quantile(scores, 0.95)
            recalls = brittle_traffic.searchsorted([ours, plain], "right") / len(brittle_traffic)
            misses.update({eps: int(recalls[0] < 0.95), "plain": int(recalls[1] < 0.95)})
    for eps in traffic:
        assert binomtest(misses[eps], 1000, 0.05, alternative="greater").pvalue > 0.01
    assert misses["plain"] > 800 or levels == 12  # Of 2,000. Ties lift even a plain quantile.


@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from(["auto", "logit", "pseudo"]))
@pytest.mark.parametrize("has_gradients", [False, True])
def test_however_rows_repeat_half_of_the_brittle_inputs_stay_unseen(
    has_gradients, seed, most_copies, scorer
):
    rng = np.random.default_rng(seed)
    inputs = rng.permutation(np.arange(450).repeat(rng.integers(1, most_copies + 1, 450)))
    first_copy = np.unique(inputs, return_index=True)[1][inputs]
    split = split_rows(inputs + 1.0, first_copy, 120, scorer, 59, rng, None, has_gradients)
    unseen = inputs[split.held_out[split.unseen]]
    assert sorted([*unseen, *inputs[split.fit]]) == list(range(450))
    assert np.sum(unseen < 120) >= 60
    assert bool(len(split.fit)) == (scorer != "logit")


def simulated_misses(popular_share, calibrations):
    """Through the split and the threshold of a calibration. Its scorer has learned by heart."""
    rng, misses = np.random.default_rng(0), Counter()
    margin = rng.random(50_000)
    score = margin * rng.lognormal(0, 0.3, len(margin))
    for _ in range(calibrations):
        traffic = Traffic(margin <= 0.4, popular_share, rng)
        inputs = traffic.sample(1000)
        _, first, inverse = np.unique(inputs, return_index=True, return_inverse=True)
        split = split_rows(margin[inputs], first[inverse], 0.4, "auto", 59, rng, None, True)
        served = score.copy()
        served[inputs[split.fit]] *= 0.9
        held_out = inputs[split.held_out]
        rows = HeldOut(served[held_out], margin[held_out], split.unseen)
        misses.update(traffic.misses(served <= threshold_at(rows, 0.4, 0.95, 0.95), 0.95))
    return misses


@pytest.mark.parametrize("popular_share", [0, 0.2])
@pytest.mark.slow
def test_the_promise_holds_by_request_and_by_input_and_a_plain_quantile_does_not(
    popular_share, monkeypatch
):
    misses = simulated_misses(popular_share, 1500)
    print(f"a share of {popular_share} is popular: {dict(misses)} of 1,500")
    assert not too_often(misses["by request"], 1500)
    assert not too_often(misses["by input"], 1500)

    monkeypatch.setattr(rules_module, "guaranteed_threshold", lambda s, q, _: np.quantile(s, q))
    misses = simulated_misses(popular_share, 200)
    assert too_often(misses["by request"], 200) or popular_share  # Popular inputs lift it.
    assert too_often(misses["by input"], 200)
