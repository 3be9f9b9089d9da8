import numpy as np
import pytest
import torch
from scipy.stats import binomtest

import calibration
from calibration.report.quality import quality
from calibration.scorers.geometry import Geometry
from calibration.scorers.head import HeadInputs
from calibration.scorers.logit import fit_logit
from calibration.scorers.pseudo import FOLDS, TrainingSet, cross_validate, fit_head
from calibration.scorers.quantile_map import QuantileMap
from calibration.scorers.training_set import slopes_from_margins
from calibration.scorers.validation import Validation
from calibration.stats.evaluation import (
    calibration_error,
    kendall_tau,
    reliability,
    tau_interval,
)
from calibration.stats.risk import fit_risk
from calibration.stats.split import split_rows
from guard import GuardError
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.decision import DecisionRule
from guard.detection.rules import Rule
from guard.detection.scorers import FEATURES, LOGITS, GraphScorer
from guard.detection.verdicts import logit_margin
from support.graphs import exact_margin, random_linear, random_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def free_scores(graph, logits, features=None):
    return GraphScorer(OnnxGraph(graph))({LOGITS: np.float32(logits), FEATURES: features})


def training_set(logits, margin, features=None):
    """As for a model without gradients."""
    logits, margin = np.float32(logits), np.float32(margin)
    geometry = Geometry.of(DecisionRule(), logits.shape[1], None, 0)
    features = np.float32(logits[:, :0] if features is None else features)
    rows = HeadInputs.of(geometry, torch.tensor(logits), torch.tensor(features))
    slopes = slopes_from_margins(rows.gaps, margin, float(np.median(margin)))
    return TrainingSet(geometry, rows, slopes, np.arange(len(margin)) % FOLDS, len(margin))


def learned(rows, margin, rng):
    head = fit_head(rows, rng)
    return head.export(QuantileMap(rows.distances(head).min(axis=1), margin))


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
    logits, margin = np.float32([[0, 1, 4], [2, 0, 1], [5, 5, 0]]), np.array([0.3, 0.1, np.nan])
    np.testing.assert_allclose(free_scores(fit_logit(logits, margin), logits), [0.3, 0.1, 0], 1e-6)


def test_from_margins_alone_the_head_learns_from_features_what_logits_do_not_show(rng):
    logits, features = rng.normal(size=(2000, 3)), np.float32(rng.normal(5, 3, size=(2000, 20)))
    margin = logit_margin(logits) * np.exp(features[:, 0] / 5)
    rows = training_set(logits[:1000], margin[:1000], features[:1000])
    graphs = (learned(each, margin[:1000], rng) for each in (rows.with_features(0), rows))
    plain, rich = (
        kendall_tau(free_scores(g, logits, features)[1000:], margin[1000:]) for g in graphs
    )
    assert plain < 0.75 < 0.9 < rich


def test_margins_far_from_proportional_to_the_logit_margin_are_learned_too(rng):
    logits = rng.normal(size=(2000, 4))
    margin = logit_margin(logits) ** 0.15
    graph = learned(training_set(logits[:1000], margin[:1000]), margin[:1000], rng)
    scores = free_scores(graph, logits[1000:])
    assert kendall_tau(scores, margin[1000:]) > 0.97
    assert np.median(np.abs(scores / margin[1000:] - 1)) < 0.01
    assert free_scores(graph, [[3, 3, 0, 0]]) == 0


def test_the_head_is_kept_only_where_it_helps(rng):
    def kept(margin):
        scores = cross_validate(training_set(logits, margin), rng).min(axis=1)
        validation = Validation(margin, np.quantile(margin, 0.3), 0.95, rng)
        return validation.is_better(scores, logit_margin(logits))

    (weight, bias), x = random_linear(6), random_rows(800)
    logits = x @ weight + bias
    assert kept(exact_margin(weight, bias, x))
    assert not kept(logit_margin(logits) * rng.lognormal(0, 0.3, 800))


@pytest.mark.parametrize(("added_cost", "pays"), [(0.1, True), (1, False)])
def test_a_gain_of_a_tenth_pays_for_a_little_cost_and_not_for_much(rng, added_cost, pays):
    margin, noise = rng.random(3000), rng.normal(0, 0.1, 3000)
    validation = Validation(margin, 0.3, 0.95, rng)
    assert validation.pays(margin + 0.9 * noise, margin + noise, added_cost) == pays


def test_risk_matches_a_known_probability(rng):
    score = rng.lognormal(size=20_000)
    margin = score * np.exp(rng.logistic(scale=0.2, size=len(score)))
    curve = fit_risk(score, margin <= 0.5, eps=0.5)
    truth = 1 / (1 + (score / 0.5) ** 5)
    np.testing.assert_allclose(Rule(0.5, 0.5, curve).risk(score), truth, atol=0.02)


@pytest.mark.parametrize(
    ("scorer", "has_gradients", "brittle", "fitted"),
    [
        ("auto", False, 118, 500),
        ("auto", False, 117, 0),
        ("logit", True, 300, 0),
        ("auto", True, 60, 0),
        ("auto", True, 64, 78),
        ("cascade", True, 300, 250),
        ("pseudo", True, 950, 500),
    ],
)
def test_attacked_rows_go_to_the_guarantee_first(rng, scorer, has_gradients, brittle, fitted):
    margin = np.arange(1.0, 1001)
    split = split_rows(margin, np.arange(1000), brittle, scorer, 59, rng, None, has_gradients)
    assert sorted([*split.fit, *split.held_out]) == list(range(1000))
    assert np.sum(margin[split.held_out] <= brittle) >= 59
    assert len(split.fit) == pytest.approx(fitted, abs=2)


def test_a_scorer_that_must_learn_says_how_many_rows_it_needs(linear):
    x = random_rows(300)
    eps = float(np.sort(exact_margin(linear.weight, linear.bias, x))[60])
    with pytest.raises(GuardError, match=r"--scorer cascade too few to learn from; give about \d+"):
        calibration.calibrate(linear.model, x, eps=eps, scorer="cascade")
