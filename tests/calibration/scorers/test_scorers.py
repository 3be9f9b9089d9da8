import numpy as np
import pytest
from scipy.stats import binomtest

from calibration.report.quality import quality
from calibration.scorers.choose import clearly_better, cross_validate, free_scores
from calibration.scorers.logit import fit_logit
from calibration.scorers.pseudo import Lessons, fit_pseudo
from calibration.stats.evaluation import (
    calibration_error,
    kendall_tau,
    reliability,
    tau_interval,
)
from calibration.stats.risk import fit_risk
from calibration.stats.split import split_rows
from guard.detection.rules import Rule
from guard.detection.verdicts import logit_margin
from support.graphs import exact_margin, random_linear, random_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def lessons(logits, margin=None, slopes=None, features=None):
    logits = np.float32(logits)
    return Lessons(
        logits,
        np.float32(logits[:, :0] if features is None else features),
        np.float32(0 * logits if slopes is None else slopes),
        np.float32(logits[:, 0] if margin is None else margin),
    )


def linear_case(rows, seed):
    weight, bias = random_linear(6)
    x = random_rows(rows, seed=seed)
    logits = x @ weight + bias
    slopes = np.abs(weight.T[logits.argmax(1), None] - weight.T).sum(2)
    return lessons(logits, exact_margin(weight, bias, x), slopes)


def test_quality_on_a_case_worked_out_on_paper():
    found = quality(score=np.array([1, 3, 2, 4.0]), margin=np.array([1, 2, 3, 4.0]), eps=2)
    assert found.kendall_tau == pytest.approx((5 - 1) / 6)
    assert found.auroc == 3 / 4
    assert found.aupr == pytest.approx((1 + 2 / 3) / 2)
    assert found.fpr_at_95_recall == 1 / 2


def test_a_row_in_doubt_is_brittle_and_has_no_rank():
    found = quality(np.array([1, 2, 3.0]), np.array([1, 5, 0.0]), eps=2)
    assert (found.kendall_tau, found.auroc) == (1, 0.5)


def test_the_interval_of_tau_has_its_coverage(rng):
    """For a bivariate normal, tau is 2 asin(correlation) / pi."""
    samples = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], (400, 200))
    intervals = np.array([tau_interval(*sample.T) for sample in samples])
    truth = 2 * np.arcsin(0.9) / np.pi
    covered = (intervals[:, 0] <= truth) & (truth <= intervals[:, 1])
    assert binomtest(int(covered.sum()), 400, 0.95).pvalue > 0.01


def test_the_calibration_error_on_a_case_worked_out_on_paper():
    bins = reliability(np.array([0.02, 0.08, 0.55, 1.0]), np.array([False, False, True, True]))
    assert calibration_error(bins) == pytest.approx((2 * 0.05 + 0.45 + 0) / 4)


def test_the_logit_scorer_is_the_logit_margin_in_data_units():
    rows = lessons([[0, 1, 4], [2, 0, 1], [5, 5, 0]], [0.3, 0.1, np.nan])
    scores = free_scores(fit_logit(rows.logits, rows.margin), rows)
    np.testing.assert_allclose(scores, [0.3, 0.1, 0], rtol=1e-6)


def test_the_exported_head_learns_a_linear_models_margins(rng):
    scorer, rows = fit_pseudo(linear_case(1500, seed=1), rng).graph, linear_case(1000, seed=2)
    error, plain_error = (
        np.abs(np.log(free_scores(graph, rows) / rows.margin)).mean()
        for graph in (scorer, fit_logit(rows.logits, rows.margin))
    )
    assert error < 0.03 < 0.15 < plain_error
    assert free_scores(scorer, lessons([[3, 3, 0, 0, 0, 0]])) == 0


def test_the_head_learns_from_features_what_logits_do_not_show(rng):
    logits, features = rng.normal(size=(2000, 3)), rng.normal(5, 3, size=(2000, 20))
    rows = lessons(logits, logit_margin(logits) * np.exp(features[:, 0] / 5), features=features)
    plain, rich = (
        kendall_tau(
            free_scores(fit_pseudo(each[:1000], rng).graph, each[1000:]), rows.margin[1000:]
        )
        for each in (rows.without_features(), rows)
    )
    assert plain < 0.75 < 0.9 < rich


def test_margins_far_from_proportional_to_the_logit_margin_are_learned_too(rng):
    logits = rng.normal(size=(2000, 4))
    rows = lessons(logits, logit_margin(logits) ** 0.15)
    scores = free_scores(fit_pseudo(rows[:1000], rng).graph, rows[1000:])
    assert kendall_tau(scores, rows.margin[1000:]) > 0.99
    assert np.median(np.abs(scores / rows.margin[1000:] - 1)) < 0.01


def test_the_head_is_kept_only_where_it_helps(rng):
    def kept(rows):
        scores, eps = cross_validate(rows, rng), np.quantile(rows.margin, 0.3)
        return clearly_better(scores, logit_margin(rows.logits), rows.margin, eps, 0.95, rng)

    rows = linear_case(800, seed=1)
    assert kept(rows)
    assert not kept(lessons(rows.logits, logit_margin(rows.logits) * rng.lognormal(0, 0.3, 800)))


def test_risk_matches_a_known_probability(rng):
    score = rng.lognormal(size=20_000)
    margin = score * np.exp(rng.logistic(scale=0.2, size=len(score)))
    curve = fit_risk(score, margin <= 0.5, eps=0.5)
    truth = 1 / (1 + (score / 0.5) ** 5)
    np.testing.assert_allclose(Rule(0.5, 0.5, curve).risk(score), truth, atol=0.02)


@pytest.mark.parametrize(
    ("scorer", "brittle", "learns"),
    [
        ("auto", 118, True),
        ("auto", 117, False),
        ("pseudo", 118, True),
        ("logit", 300, False),
        ("gradient", 117, False),
        ("cascade", 118, True),
    ],
)
def test_enough_brittle_rows_are_always_held_out(rng, scorer, brittle, learns):
    margin = np.arange(1.0, 1001)
    split = split_rows(margin, np.arange(1000), brittle, scorer, 59, rng)
    assert sorted([*split.fit, *split.held_out]) == list(range(1000))
    assert np.sum(margin[split.held_out] <= brittle) >= 59
    assert bool(len(split.fit)) == learns
