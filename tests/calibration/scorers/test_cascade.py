import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibration
from calibration.graph.cost_model import Count, count_work
from calibration.scorers.cascade import SlidingBand, best_part_below
from calibration.scorers.costs import Cost
from calibration.scorers.runner import PairMargins
from guard import Client, Guard, GuardError
from guard.bundle.decision import DecisionRule
from guard.bundle.folder import GRADIENT, SCORER, read_bundle
from guard.bundle.manifest import Band
from guard.detection.detector import Detector
from guard.detection.scorers import EVERY_SCORE, Cascade, chosen_pairs, logit_evidence
from support.graphs import linear_model, random_rows, relu_model, run_onnx, save
from support.measuring import attack
from support.running import serving

pytestmark = pytest.mark.slow


def sliding(free, pairs_a_row, below, ratio=1.5):
    return SlidingBand.each(np.float32(free), ratio, pairs_a_row, np.array([below]))[0]


@given(st.floats(1.25, 100), st.floats(0, 0.2), st.floats(0.5, 20))
def test_the_plan_spends_the_budget(budget, head, pair):
    """On a model so large that only the work for each row counts."""
    cost = Cost(Count(1e12), Count((1 + head) * 1e12), Count(pair * 1e12))
    assert cost.affordable_pairs(budget, 3) == pytest.approx(
        min(3, (budget - 1 - head) / pair), 0.1
    )


def test_only_near_pairs_in_the_band_reach_the_costly_graph():
    class Graph:
        inputs = ("logits", "rival")

        def __init__(self, margin):
            self.output = lambda _, tensors: margin(tensors)

    def costly(pairs):
        asked.append(np.take_along_axis(pairs["logits"], pairs["rival"], 1)[:, 0].tolist())
        return np.where(np.array(asked[-1]) == 3.5, np.inf, 10 * np.array(asked[-1]))

    asked, free = [], Graph(lambda evidence: evidence["logits"].copy())
    scorer = Cascade(free, Graph(costly), Band(2, 4), 1.5)
    margins = np.array([[1, 3], [3, 2.5], [2, 3.25], [3, 4], [4, 5], [3.5, 9]])
    assert scorer(logit_evidence(margins, DecisionRule())).tolist() == [1, 25, 3.25, 4, 4, 0]
    assert scorer({"logits": np.array([[9.0, 9.0]])}).tolist() == [9]
    assert asked == [[3, 2.5, 2, 3, 3.5]]
    # As many pairs as rows: one of each row, and both of one row.
    assert scorer({"logits": np.array([[3.0, 90], [90, 2]])}).tolist() == [30, 20]
    assert scorer({"logits": np.array([[9.0, 9], [2.5, 3]])}).tolist() == [9, 25]


def test_the_band_goes_where_the_free_score_errs():
    """The free score is up to 0.2 too high, so the rows in doubt are those from 0.6 to 0.8."""
    rng = np.random.default_rng(0)
    margin = rng.random((4000, 1))
    free = margin + rng.uniform(0, 0.2, (4000, 1))
    below, left = best_part_below(PairMargins(free, margin), margin[:, 0] <= 0.6, 1, 0.3, 0.95)
    band = sliding(free, 0.3, below).at(0.6)
    assert band.low <= 0.6 < 0.75 < band.high
    assert left == 0


@given(st.integers(0, 99), st.floats(0.1, 1), st.floats(0.2, 0.9), st.floats(0, 1.2))
def test_a_band_holds_its_threshold_and_uses_its_pairs(seed, pairs_a_row, below, threshold):
    free = np.random.default_rng(seed).random((400, 3), np.float32)
    band = sliding(free, pairs_a_row, below).at(threshold)
    assert band.low <= np.float32(threshold) < band.high
    assert chosen_pairs(free, band, 1.5).sum() == pytest.approx(400 * pairs_a_row, abs=3)


@given(st.integers(0, 99), st.integers(2, 1000), st.floats(0, 2), st.floats(0.2, 0.9))
def test_the_least_threshold_tells_what_every_band_would_flag(seed, levels, pairs_a_row, below):
    rng = np.random.default_rng(seed)
    fitted, free, costly = np.float32(rng.integers(levels, size=(3, 200, 3)) / levels)
    costly = np.where(chosen_pairs(free, EVERY_SCORE, 1.5), costly, free)
    bands = sliding(fitted, pairs_a_row, below)
    least = bands.least_threshold(PairMargins(free, costly))
    for threshold in [0, 2, *free[:10, 0], *np.float32(rng.random(10))]:
        served = np.where(chosen_pairs(free, bands.at(threshold), 1.5), costly, free).min(axis=1)
        assert np.array_equal(served <= threshold, least <= threshold)


def test_work_is_counted_from_the_shapes():
    graph = linear_model(np.ones((900, 600)), np.ones(600)).SerializeToString()
    one, four = (count_work(graph, ["y"], {"x": np.ones((n, 900), np.float32)}) for n in (1, 4))
    assert four == one
    assert one.per_row == pytest.approx(900 * 600, rel=0.15)


def test_gradients_for_some_rows_cut_false_flags(cascade):
    report = json.loads((cascade / "report.json").read_text())
    assert 0.05 < report["gradient_ratio"] < 0.9
    rates = {name: scorer["fpr_at_95_recall"] for name, scorer in report["scorers"].items()}
    assert rates["cascade"] < rates["pseudo"] < rates["logit"]


def test_a_large_batch_holds_only_a_slice_of_its_activations(tmp_path):
    model, x = save(relu_model((12, 20_000, 3)), tmp_path), random_rows(3000)
    options = {"scorer": "gradient", "recall": 0.5, "clever": False, "adaptive_attack": False}
    calibration.calibrate(model, x[:30], eps=0.15, out=tmp_path / "b", **options)
    guard = Guard.load(tmp_path / "b")
    x[2500, 0] = np.nan
    with pytest.raises(GuardError, match=r"2,?500"):
        guard.predict(x)
    tracemalloc.start()
    verdicts = guard.predict(x[:2500])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 2500 * 20_000 * 4
    np.testing.assert_allclose(verdicts.margin[-9:], guard.predict(x[2491:2500]).margin, rtol=1e-2)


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
