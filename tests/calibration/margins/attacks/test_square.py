"""The check for misleading gradients."""

import json

import numpy as np
import pytest
from onnx.helper import make_node

import calibration
from calibration.margins.threats.norms import NORMS
from support.graphs import exact_margin, make_model, random_linear, random_rows, run_onnx, save
from support.measuring import attack

pytestmark = pytest.mark.slow

WEIGHT, BIAS = random_linear(3)
# Each moves an input by at most 0.001, so the margins are the linear model's. Not so the gradients.
DISGUISES = {
    "staircase": [("Mod", "x", "step"), ("Sub", "x", "0")],
    "floor": [("Mul", "x", "many"), ("Floor", "0"), ("Div", "1", "many")],
    "ripple": [("Mul", "x", "very_many"), ("Sin", "0"), ("Div", "1", "many"), ("Add", "2", "x")],
}


def disguised(kind, folder):
    nodes = [
        make_node(op, inputs, [str(i)], fmod=1 if op == "Mod" else None)
        for i, (op, *inputs) in enumerate(DISGUISES[kind])
    ]
    nodes.append(make_node("Gemm", [str(len(nodes) - 1), "w", "b"], ["y"]))
    sizes = {"step": 1e-3, "many": 1e3, "very_many": 1e5}
    return save(make_model(nodes, ["N", 12], ["N", 3], w=WEIGHT, b=BIAS, **sizes), folder)


@pytest.mark.parametrize(
    ("kind", "norm"),
    [*(("staircase", norm) for norm in NORMS), ("ripple", "linf"), ("ripple", "l2")],
)
def test_where_gradients_mislead_the_search_takes_over_and_warns(tmp_path, caplog, kind, norm):
    model, x = disguised(kind, tmp_path), random_rows(12)
    found = attack(model, x, norm)
    exact = exact_margin(WEIGHT, BIAS, x, norm)
    assert "gradients mislead" in caplog.text
    assert found["searched"].all()
    assert not np.median(found["gradient_margin"] / exact) < 1.3
    assert np.median(found["margin"] / exact) < 1.1
    assert np.all(run_onnx(model, found["example"]).argmax(1) != found["prediction"])
    lengths = np.linalg.norm(found["example"] - x, NORMS[norm].order, axis=1)
    np.testing.assert_allclose(lengths, found["margin"], rtol=1e-5)


def test_a_floor_misleads_no_gradient_since_it_has_a_surrogate(tmp_path, caplog):
    x = random_rows(12)
    found = attack(disguised("floor", tmp_path), x)
    np.testing.assert_allclose(found["margin"], exact_margin(WEIGHT, BIAS, x), 0.02, 2e-3)
    assert "gradients mislead" not in caplog.text


def test_honest_gradients_are_checked_on_a_few_rows_and_pass(linear, caplog):
    found = attack(linear.model, linear.data)
    assert (found["searched"].sum(), found["check"].beaten_rows) == (23, 0)
    assert np.array_equal(found["margin"], found["gradient_margin"])
    assert not caplog.text


def test_no_gate_comparison_or_audit_passes_on_misleading_gradients(guard, tmp_path):
    model, x, out = disguised("staircase", tmp_path), random_rows(30), tmp_path / "b"
    options = {"eps": 0.15, "recall": 0.5, "confidence": 0.5, "out": out}
    gates = {"max_flagged_ratio": 1, "max_brittle_ratio": 1}
    report = calibration.calibrate(model, x, gates=gates, **options).report
    assert (report.gradient_check.misleading, report.not_found_rows) == (True, 0)
    assert "gradients mislead" in report.warnings[0]
    assert [gate.passed for gate in report.gates] == [True, False]
    assert "search often beat the attack" in report.gates[1].why_unreliable

    gates = {"max_changed_ratio": 1, "max_brittle_increase": 1}
    compared = calibration.compare(out, out, x, gates=gates)
    assert [gate.passed for gate in compared.gates] == [True, False]

    np.save(tmp_path / "x.npy", random_rows(12, seed=9))
    audited = json.loads(guard("audit", out, tmp_path / "x.npy", "--json")[1])
    assert (audited["outcome"], audited["cause"]) == ("inconclusive", "gradient_masking")


@pytest.mark.parametrize("kind", ["staircase", "ripple"])
def test_where_gradients_mislead_a_flagged_share_is_chosen_from_whole_margins(tmp_path, kind):
    x, promise = random_rows(40), {"recall": 0.5, "confidence": 0.5, "report_examples": 0}
    options = {"flag_share": 0.7, "only_eps": True, "effort": "fast", "scorer": "logit", **promise}
    report = calibration.calibrate(disguised(kind, tmp_path), x, **options).report
    assert report.triage is None
    assert 0.4 < np.mean(exact_margin(WEIGHT, BIAS, x) <= report.eps) < 0.9
