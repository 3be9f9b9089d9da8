import numpy as np
import pytest

from calibration.stats.flag_share import eps_for_share, expected_shares, split_at_random
from calibration.stats.threshold import guaranteed_threshold
from support.traffic import too_often


def population(rows, rng, noise=0.3):
    margin = rng.exponential(size=rows)
    return margin * rng.lognormal(0, noise, rows), margin


def test_the_expected_share_is_the_mean_over_simulated_calibrations():
    rng = np.random.default_rng(0)
    score, margin = population(100_000, rng)
    samples = (rng.choice(len(score), 2000) for _ in range(400))
    thresholds = [guaranteed_threshold(score[s][margin[s] <= 0.1], 0.95, 0.95) for s in samples]
    simulated = np.mean([np.mean(score <= threshold) for threshold in thresholds])
    (expected,) = expected_shares(score, margin, np.array([0.1]), 2000, 0.95, 0.95)
    assert expected == pytest.approx(simulated, rel=0.02)


@pytest.mark.slow
def test_a_chosen_eps_flags_the_share_and_keeps_the_promise():
    rng = np.random.default_rng(0)
    all_scores, all_margins = population(100_000, rng)
    shares, misses = [], 0
    for _ in range(20):
        score, margin = population(6000, rng)
        split = split_at_random(np.arange(6000), np.zeros(6000, bool), rng)
        eps = eps_for_share(score[split.fit], margin[split.fit], 0.1, 3000, 0.95, 0.95)
        brittle = split.held_out[margin[split.held_out] <= eps]
        flagged = all_scores <= guaranteed_threshold(score[brittle], 0.95, 0.95)
        shares.append(flagged.mean())
        misses += int(flagged[all_margins <= eps].mean() < 0.95)
    assert np.mean(shares) == pytest.approx(0.1, abs=0.005)
    assert not too_often(misses, 20)


def test_an_exact_score_makes_that_share_brittle():
    _, margin = population(5000, np.random.default_rng(0))
    eps = eps_for_share(margin, margin, 0.1, 5000, 0.95, 0.95)
    assert np.mean(margin <= eps) == pytest.approx(0.1, abs=0.001)
