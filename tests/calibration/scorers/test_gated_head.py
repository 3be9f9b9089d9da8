"""The pseudo-margin through `calibrate`, against closed forms, and its graph against torch."""

import numpy as np
import pytest
import torch
from onnx.helper import make_node

import calibration
from calibration.graph.features import LastLayer
from calibration.inputs.problem import load_problem
from calibration.margins.slopes import step_slopes
from calibration.margins.threats.threat_model import ThreatModel
from calibration.scorers.geometry import Geometry
from calibration.scorers.head import Head, HeadInputs
from calibration.scorers.quantile_map import QuantileMap
from guard import Guard
from guard.bundle.decision import DecisionRule
from guard.bundle.folder import SCORER, read_bundle
from guard.detection.scorers import FEATURES, ScorerGraphs, logit_evidence
from support.graphs import (
    DUAL_ORDERS,
    ORDERS,
    exact_margin,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    relu_model,
    save,
)

pytestmark = pytest.mark.slow
QUICK = {"clever": False, "adaptive_attack": False}
RULES = {
    "highest": (5, DecisionRule()),
    "flips": (5, DecisionRule(flips=((0, 1), (0, 2), (3, 1)))),
    "one cut-off": (2, DecisionRule(cutoffs=(0.3,), flips=((1, 0),))),
    "bands": (2, DecisionRule(cutoffs=(0.2, 0.5, 0.9))),
    "labels": (5, DecisionRule(cutoffs=(0.4,), multi_label=True, link="sigmoid")),
    "top-k": (5, DecisionRule(top_k=2)),
    "confidence": (5, DecisionRule(min_confidence=0.6)),
    "votes": (5, DecisionRule(min_confidence=0.6, link="votes")),
    "many classes": (500, DecisionRule()),
}


@pytest.mark.parametrize("reads", ["logits", "mask", "features", "more layers", "another tensor"])
@pytest.mark.parametrize("rule", RULES)
def test_the_graph_gives_what_was_trained(rule, reads):
    (classes, rule), rng = RULES[rule], np.random.default_rng(0)
    last = LastLayer("h", np.float32(rng.normal(size=(classes, 20))), reads != "features")
    geometry = Geometry.of(rule, classes, last, 0 if reads == "another tensor" else 20)
    logits = np.float32(rng.normal(size=(200, classes)))
    width = {"logits": 0, "more layers": 30}.get(reads, 20)
    features = np.float32(rng.normal(size=(200, width)).clip(0))
    rows = HeadInputs.of(geometry, torch.tensor(logits), torch.tensor(features))
    head = Head(geometry, rows, torch.tensor([0.01, 1, 100]), rng)
    for each in (*head.weights, *head.biases):
        each += torch.tensor(rng.normal(0, 0.2, each.shape))
    quantile_map = QuantileMap(rng.random(100), rng.random(100))
    evidence = logit_evidence(logits, rule)
    evidence[FEATURES] = features
    score, by_rival = (
        ScorerGraphs(head.export(quantile_map, each)).open()(evidence) for each in (0, 1)
    )
    expected = quantile_map(head.distances(rows).numpy())
    np.testing.assert_allclose(by_rival, expected, rtol=2e-3, atol=1e-5)
    np.testing.assert_allclose(score, expected.min(axis=1), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("norm", ORDERS)
def test_a_step_measures_a_linear_models_slopes(tmp_path, norm):
    (weight, bias), x = random_linear(5), random_rows(30)
    problem = load_problem(save(linear_model(weight, bias), tmp_path), x)
    threat = ThreatModel.of(norm, problem.preprocessing)
    order = np.argsort(-problem.logits, axis=1)
    exact = np.linalg.norm(
        weight.T[order[:, :1]] - weight.T[order[:, 1:4]], DUAL_ORDERS[norm], axis=2
    )
    found = step_slopes(problem.classifier, x, threat, 0.1, 3, np.inf)
    np.testing.assert_allclose(found, exact, rtol=5e-3)
    assert not step_slopes(problem.classifier, x, threat, 0.1, 3, 0)[:, 1:].any()


def test_a_step_that_overshoots_keeps_a_share_of_the_first_order_slope(tmp_path):
    """The logit is |x| + 1. From 0.1, a step of 1 ends higher than it began."""
    nodes = [make_node("Abs", ["x"], ["h"]), make_node("Gemm", ["h", "w", "b"], ["y"])]
    model = save(make_model(nodes, ["N", 1], ["N", 1], w=[[1.0]], b=[1.0]), tmp_path)
    problem = load_problem(model, x := np.float32([[0.1], [3]]))
    threat = ThreatModel.of("linf", problem.preprocessing)
    np.testing.assert_allclose(
        step_slopes(problem.classifier, x, threat, 1, 1, np.inf), [[0.3], [1]]
    )


@pytest.mark.parametrize(
    ("norm", "rows", "options"),
    [("linf", 1000, {}), ("l1", 1000, {}), ("l2", 250, {}), ("linf", 400, {"only_eps": True})],
)
def test_it_learns_a_linear_models_margins_even_from_a_small_sample(tmp_path, norm, rows, options):
    (weight, bias), x, others = random_linear(4), random_rows(rows), random_rows(2000, seed=2)
    eps = float(np.quantile(exact_margin(weight, bias, x, norm), 0.35))
    model, out = save(linear_model(weight, bias), tmp_path), tmp_path / "b"
    report = calibration.calibrate(model, x, eps=eps, norm=norm, out=out, **options, **QUICK).report
    assert report.scorer == "pseudo"
    assert 59 <= report.guarantee.brittle_rows >= 0.66 * 0.35 * rows
    verdicts, exact = Guard.load(out).predict(others), exact_margin(weight, bias, others, norm)
    ours, plain = (np.log(each / exact) for each in (verdicts.margin, verdicts.logit_margin))
    assert np.median(np.abs(ours)) < 0.04 < 0.1 < np.median(np.abs(plain - np.median(plain)))


def test_a_steep_class_with_a_low_score_is_not_overlooked(linear):
    x = random_rows(5000, seed=2)
    errors = Guard.load(linear.bundle).predict(x).margin / exact_margin(
        linear.weight, linear.bias, x
    )
    assert np.quantile(errors, 0.995) < 1.15


@pytest.mark.parametrize(
    ("classes", "decision"),
    [
        (6, {}),
        (6, {"top_k": 2}),
        (6, {"min_confidence": 0.25}),
        (6, {"multi_label": True}),
        (2, {"cutoff": 0.45}),
    ],
)
def test_it_reads_a_networks_mask_under_any_rule(tmp_path, classes, decision):
    """With one hidden layer, the mask is all that the gradient depends on."""
    model, x = save(relu_model((12, 12, classes), seed=2), tmp_path), random_rows(900)
    options = {"flag_share": 0.4, "effort": "fast", **decision, **QUICK}
    report = calibration.calibrate(model, x, **options).report
    assert (report.scorer, report.features_tensor) == ("pseudo", "h1")
    logit, pseudo = (1 - report.scorers[name].kendall_tau for name in ("logit", "pseudo"))
    assert pseudo < 0.6 * logit


def test_features_that_tell_nothing_are_left_out(tmp_path):
    """The network is linear, so its features say no more of a slope than its logits do."""
    (first, _), (second, bias) = random_linear(300), random_linear(4, 300)
    nodes = [make_node("MatMul", ["x", "a"], ["h"]), make_node("Gemm", ["h", "w", "b"], ["y"])]
    model = save(make_model(nodes, ["N", 12], ["N", 4], a=first, w=second, b=bias), tmp_path)
    report = calibration.calibrate(model, random_rows(600), eps=0.1, **QUICK).report
    assert (report.scorer, report.features_tensor) == ("pseudo", None)


def test_it_stays_small_for_a_thousand_classes(tmp_path):
    model = save(relu_model((12, 256, 1000)), tmp_path)
    options = {"scorer": "pseudo", "features": "h1", "out": tmp_path / "b", "only_eps": True}
    report = calibration.calibrate(model, random_rows(500), eps=0.03, **options).report
    assert len(read_bundle(tmp_path / "b").files[SCORER]) < 1e6
    assert report.scorers["pseudo"].kendall_tau > report.scorers["logit"].kendall_tau - 0.05
