"""A lone row takes plain floats where a batch takes arrays. Both must give the same."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from onnx.helper import make_node
from prometheus_client import CollectorRegistry
from scipy.special import expit

from calibration.scorers.logit import fit_logit
from guard import Guard, GuardError
from guard.backends.onnx_runtime import OnnxGraph
from guard.bundle.decision import EXEMPT, DecisionRule
from guard.bundle.folder import SCORER, Bundle, read_bundle
from guard.bundle.input_map import InputMap
from guard.bundle.manifest import RiskCurve
from guard.bundle.preprocessing import Preprocessing
from guard.detection.coverage import Categories
from guard.detection.detector import Detector
from guard.detection.rules import Rule
from guard.tensors import TensorSpec
from support.graphs import make_model, random_rows
from support.tables import applicants

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

RULES = {
    "highest": (DecisionRule(), 5),
    "flips": (DecisionRule(flips=((1, 0), (2, 4))), 5),
    "top 2": (DecisionRule(top_k=2), 5),
    "confidence": (DecisionRule(min_confidence=0.6), 5),
    "labels": (DecisionRule(cutoffs=(0.3,), multi_label=True, link="sigmoid"), 5),
    "bands": (DecisionRule(cutoffs=(0.2, 0.7), link="sigmoid"), 2),
}
ANY_FLOAT = st.one_of(st.floats(-2, 2, width=32), st.floats(width=32))


@cache
def detector_for(path, name):
    (rule, classes), bundle = RULES[name], read_bundle(path)
    model = replace(bundle.manifest.model, decision=rule, classes=classes)
    manifest = replace(bundle.manifest, model=model, band=None, scorer="logit", threshold=0.7)
    scores = rule.decision_scores(random_rows(9, classes))
    return Detector(Bundle(manifest, {SCORER: fit_logit(scores, np.ones(9))}))


@pytest.mark.parametrize("name", RULES)
@given(data=st.data())
def test_any_logits_get_alone_what_they_get_in_a_batch(linear, name, data):
    detector = detector_for(linear.bundle, name)
    logits = data.draw(arrays("f4", (3, RULES[name][1]), elements=ANY_FLOAT, fill=st.nothing()))
    together = detector.detect_from_logits(logits, None).tensors()
    for row in range(3):
        alone = detector.detect_from_logits(logits[row : row + 1], None).tensors()
        assert list(alone) == list(together)
        for output, array in alone.items():
            expected = together[output][row : row + 1]
            np.testing.assert_array_equal(array, expected, strict=True, err_msg=output)


@given(threshold=st.floats(1e-6, 1e6), steps=st.integers(-1, 1))
def test_a_margin_at_the_threshold_falls_on_one_side(threshold, steps):
    rule = Rule(1, threshold, RiskCurve(-1, 0))
    margin = (np.float32([threshold]).view("i4") + steps).view("f4")
    assert rule.brittle(margin.item()) == rule.brittle(margin)[0] == (steps <= 0)


@given(curve=st.builds(RiskCurve, st.floats(-99, 0), st.floats(-9, 9), st.floats(-9, 0)))
def test_the_risk_is_its_curve(curve):
    rule, margin = Rule(0.5, 0.5, curve), np.geomspace(1e-5, 1e5, 41, dtype="f4")
    r = np.float64(margin) / 0.5
    expected = expit(curve.intercept + curve.slope * np.log(r) + curve.linear * (r - 1))
    margin, expected = np.append(margin, np.float32([0, EXEMPT])), [*expected, 1, 0]
    for risk in (rule.risk(margin), [*map(rule.risk, margin.tolist())]):
        np.testing.assert_allclose(risk, expected, rtol=1e-6, atol=1e-37)
        assert list(risk[-2:]) == [1, 0]


@pytest.mark.parametrize("mean", [0.0, 3.0])
@given(rows=arrays("f4", (4, 3), elements=st.sampled_from([0, 1, 1.5, 7, -1, np.nan])))
def test_categories_are_known_in_batches_of_any_size(mean, rows):
    preprocessing = Preprocessing((3,), (mean,), (1.0,), 0, None)
    categories = Categories(preprocessing, [(0, 1), None, (7, 1)])
    expected = np.c_[
        ~np.isin(rows[:, 0], [0, 1]) & ~np.isnan(rows[:, 0]),
        np.zeros(4, bool),
        ~np.isin(rows[:, 2], [7, 1]),
    ]
    for some in ([0], [1], np.arange(4), np.arange(400) % 4):
        found = categories.unknown(preprocessing.normalise(rows[some]), required=[2])
        assert np.array_equal(found, expected[some]) if expected[some].any() else found is None


def test_a_fraction_is_laid_to_its_own_input_and_row():
    parts = [("a", "FP32", 2), ("b", "INT64", 1), ("c", "INT32", 2)]
    inputs = InputMap(typed=tuple(TensorSpec(name, kind, (n,)) for name, kind, n in parts))
    for place, name in [(2, "b"), (3, "c"), (4, "c")]:
        for wrong in (0.5, np.inf, np.nan):
            batch = np.float32([[0.5, np.nan, 1, 2, 3]] * 3)
            inputs.check_whole(batch)
            batch[1, place] = wrong
            with pytest.raises(GuardError, match=f"input '{name}'.* in row 1"):
                inputs.check_whole(batch)


@pytest.mark.parametrize("kind", ["network", "table"])
def test_rows_score_and_count_alike_one_by_one_and_together(kind, cascade, scorecard_bundle):
    bundle = cascade if kind == "network" else scorecard_bundle
    registries = CollectorRegistry(), CollectorRegistry()
    one, other = (Guard.load(bundle, registry=each) for each in registries)
    rows = random_rows(150) if kind == "network" else one.prepare(applicants(150, seed=4))
    if kind == "table":
        rows[::7, -1] = 9  # No such home.
    together, alone = one.predict(rows), [other.predict(row[None]) for row in rows]
    assert 0 < together.brittle.sum() < len(rows)
    for name, array in together.tensors().items():
        joined = np.concatenate([each.tensors()[name] for each in alone])
        np.testing.assert_allclose(joined, array, rtol=1e-3, atol=1e-5, strict=True, err_msg=name)
    first, second = (
        {
            (sample.name, *sample.labels.values()): sample.value
            for family in registry.collect()
            for sample in family.samples
            if "request" not in sample.name
        }
        for registry in registries
    )
    assert first == pytest.approx(second, rel=1e-4)


@pytest.mark.parametrize("fixed", [None, 1, 3])
def test_a_graph_that_is_warmed_up_takes_any_count_of_rows(fixed):
    model = make_model([make_node("Neg", ["x"], ["y"])], [fixed or "N", 12], [fixed or "N", 12])
    graph = OnnxGraph(model.SerializeToString(), fixed_batch=fixed, threads=2)
    graph.warm_up(random_rows(2))
    for rows in map(random_rows, (1, 2, 3, 4, 300)):
        assert np.array_equal(graph.run(rows)["y"], -rows)
        assert np.array_equal(graph.output("y", {"x": rows}), -rows)


@pytest.mark.parametrize("count", [1, 3, 6000])
@pytest.mark.parametrize("wrong", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused_in_a_batch_of_any_size(cascade, count, wrong):
    rows = random_rows(count)
    rows[-1, 5] = wrong
    with pytest.raises(GuardError, match=f"row {count - 1}"):
        Guard.load(cascade).predict(rows)


def test_verdicts_share_no_array(cascade):
    guard, row = Guard.load(cascade), random_rows(1)
    first, second = (guard.predict(row).tensors().values() for _ in range(2))
    assert not any(np.shares_memory(one, other) for one in first for other in second)
