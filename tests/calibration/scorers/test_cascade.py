import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibration
from calibration.graph.counting import count_work
from calibration.scorers.cascade import FREE_COST, SlidingBand, affordable_share, best_part_below
from guard import Client, Guard
from guard.bundle.decision import DecisionRule
from guard.bundle.folder import GRADIENT, SCORER, read_bundle
from guard.bundle.manifest import Band
from guard.detection.detector import Detector
from guard.detection.scorers import Cascade, logit_evidence
from support.graphs import linear_model, random_rows, relu_model, run_onnx, save
from support.measuring import attack
from support.running import serving

pytestmark = pytest.mark.slow


@given(st.floats(1.25, 100), st.floats(0.1, 1000))
def test_the_plan_stays_within_the_budget(budget, gradient_cost):
    share = affordable_share(budget, gradient_cost)
    assert 0 < share <= 1
    assert FREE_COST + share * gradient_cost <= budget


def test_only_rows_in_the_band_reach_the_costly_scorer():
    def costly(evidence):
        asked.append(evidence["logits"].tolist())
        return -evidence["logits"]

    asked, scorer = [], Cascade(lambda evidence: evidence["logits"].copy(), costly, Band(2, 4))
    assert scorer(logit_evidence(np.array([1.0, 3, 4, 2]), DecisionRule())).tolist() == [
        1,
        -3,
        4,
        -2,
    ]
    assert scorer({"logits": np.array([9.0])}).tolist() == [9]
    assert asked == [[3, 2]]


def test_the_band_goes_where_the_free_score_errs():
    """The free score is up to 0.2 too high, so the rows in doubt are those from 0.6 to 0.8."""
    rng = np.random.default_rng(0)
    margin = rng.random(4000)
    free = margin + rng.uniform(0, 0.2, 4000)
    below, left = best_part_below(free, margin, margin <= 0.6, 0.3, 0.95)
    band = SlidingBand.of(free, 0.3, below).at(0.6)
    assert band.low <= 0.6 < 0.75 < band.high
    assert left == 0


@given(st.integers(2, 300), st.floats(0.01, 1), st.floats(0.2, 0.9), st.floats(0, 1.2))
def test_a_band_holds_its_threshold_and_uses_its_share_unless_scores_tie(
    levels, share, below, threshold
):
    free = np.float32(np.arange(300) % levels / levels)
    band = SlidingBand.of(free, share, below).at(threshold)
    assert band.holds(free).mean() <= share
    if levels == 300:
        assert band.low <= np.float32(threshold) < band.high
        assert band.holds(free).mean() > share - 1.01 / 300


@given(st.integers(0, 99), st.integers(2, 1000), st.floats(0.01, 1), st.floats(0.2, 0.9))
def test_the_least_threshold_tells_what_every_band_would_flag(seed, levels, share, below):
    rng = np.random.default_rng(seed)
    fitted, free, costly = np.float32(rng.integers(levels, size=(3, 200)) / levels)
    sliding = SlidingBand.of(fitted, share, below)
    least = sliding.least_threshold(free, costly)
    for threshold in [0, 2, *free[:10], *np.float32(rng.random(10))]:
        served = np.where(sliding.at(threshold).holds(free), costly, free)
        assert np.array_equal(served <= threshold, least <= threshold)


def test_work_is_counted_from_the_shapes():
    weight, bias = np.ones((300, 200)), np.ones(200)
    graph = linear_model(weight, bias).SerializeToString()
    one, four = (count_work(graph, "y", {"x": np.ones((n, 300), np.float32)}, 0) for n in (1, 4))
    assert four == 4 * one
    assert one == pytest.approx(300 * 200, rel=0.1)


def test_the_share_of_gradients_is_as_planned_and_they_cut_false_flags(cascade):
    report = json.loads((cascade / "report.json").read_text())
    assert 0.05 < report["gradient_ratio"] < affordable_share(12, 30)
    rates = {name: scorer["fpr_at_95_recall"] for name, scorer in report["scorers"].items()}
    assert rates["cascade"] < rates["pseudo"] < rates["logit"]


def test_a_verdict_depends_on_neither_the_batch_nor_the_way_it_is_served(cascade):
    guard, x = Guard.load(cascade), random_rows(300, seed=5)
    together = guard.predict(x)
    alone = [guard.predict(row[None]) for row in x]
    with serving(cascade) as server, Client(server.grpc) as client:
        served = [client.predict(part) for part in np.split(x, [1, 4, 100])]
    for parts in (alone, served):
        assert np.concatenate([v.brittle for v in parts]).tolist() == together.brittle.tolist()
        margin = np.concatenate([v.margin for v in parts])
        np.testing.assert_allclose(margin, together.margin, rtol=1e-3, atol=1e-5)
    assert list(served[0].outputs) == ["y"]


def test_the_logits_only_variant_keeps_the_promise_from_a_plain_reply(cascade, tmp_path):
    whole, x = read_bundle(cascade), random_rows(4000, seed=5)
    variant = whole.logits_only()
    assert GRADIENT not in variant.files
    assert variant.files[SCORER] != whole.files[SCORER]

    detector = Detector(variant)
    margin = attack(save(relu_model(), tmp_path), x, "l2")["margin"]
    verdicts = detector.detect(x, {"y": run_onnx(relu_model(), x)}, detector.coverage.reasons(x))
    for eps in (0.3, 0.5):
        flagged = detector.rules.at(eps).applied_to(verdicts).brittle
        assert flagged[margin <= eps].mean() >= 0.94
        assert flagged[margin > eps].mean() <= 0.5


def test_one_seed_gives_one_bundle_whose_band_holds_its_threshold(cascade, tmp_path):
    options = {"clever": False, "adaptive_attack": False, "out": tmp_path / "b"}
    calibration.calibrate(cascade, random_rows(2000), **options)
    manifest = read_bundle(cascade).manifest
    assert replace(read_bundle(tmp_path / "b").manifest, settings=manifest.settings) == manifest
    assert manifest.band.low <= manifest.threshold < manifest.band.high
