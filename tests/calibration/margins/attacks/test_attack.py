"""The attack on small models whose margins are known."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from calibration.inputs.problem import load_problem
from calibration.margins.attacks.confirm import confirmed_margins
from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.threat_model import ThreatModel
from support.graphs import (
    DUAL_ORDERS,
    exact_margin,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    relu_model,
    run_onnx,
    save,
)
from support.measuring import attack


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("classes", [2, 3, 8])
def test_linear_models_get_the_closed_form(tmp_path, norm, classes, effort):
    weight, bias = random_linear(classes)
    x = random_rows(60)
    found = attack(save(linear_model(weight, bias), tmp_path), x, norm, effort)
    exact = exact_margin(weight, bias, x, norm)
    assert np.all(found["margin"] >= exact)
    np.testing.assert_allclose(found["margin"], exact, rtol=1e-3, atol=1e-4)


def test_margins_are_in_data_units(tmp_path):
    weight, bias = random_linear(3)
    x, std = random_rows(20), np.linspace(0.5, 2, 12)
    found = attack(save(linear_model(weight, bias), tmp_path), x, mean=0.3, std=std)
    exact = exact_margin(weight / std[:, None], bias, x - 0.3)
    np.testing.assert_allclose(found["margin"], exact, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("activation", ["Identity", "Sigmoid"])
@pytest.mark.parametrize("shape", [[-1, 1], [-1]])
def test_one_output_is_a_binary_logit(tmp_path, activation, shape):
    nodes = [make_node("Reshape", ["x", "shape"], ["z"]), make_node(activation, ["z"], ["y"])]
    model = save(make_model(nodes, ["N", 1], None, shape=shape), tmp_path)
    found = attack(model, np.float32([[-3], [0.01], [3]]))
    assert found["prediction"].tolist() == [0, 1, 1]
    np.testing.assert_allclose(found["margin"], [3, 0.01, 3], rtol=1e-3)


@pytest.mark.parametrize("activation", ["Softmax", "LogSoftmax"])
def test_a_saturated_final_activation_changes_nothing(tmp_path, activation):
    weight, bias = (100 * array for array in random_linear(3))
    x = random_rows(20)
    assert np.ptp(x @ weight, axis=1).max() > 110
    found = attack(save(linear_model(weight, bias, activation), tmp_path), x)
    np.testing.assert_allclose(found["margin"], exact_margin(weight, bias, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_examples_hold_in_other_precisions(tmp_path, dtype):
    weight, bias = random_linear(3)
    model, x = linear_model(weight, bias, dtype=dtype), random_rows(40)
    found = attack(save(model, tmp_path), x)
    np.testing.assert_allclose(found["margin"], exact_margin(weight, bias, x), atol=5e-3)
    assert np.all(run_onnx(model, found["example"].astype(dtype)).argmax(1) != found["prediction"])


@pytest.mark.parametrize("last", ["Identity", "Sqrt"], ids=["zero", "nan"])
def test_rows_without_a_gradient_are_not_found(tmp_path, last):
    nodes = [
        make_node("Mul", ["x", "x"], ["square"]),
        make_node(last, ["square"], ["size"]),
        make_node("Sub", ["size", "one"], ["y"]),
    ]
    model = save(make_model(nodes, ["N", 1], ["N", 1], one=1.0), tmp_path)
    margin = attack(model, np.float32([[0.75], [0], [1.5]]))["margin"]
    np.testing.assert_allclose(margin, [0.25, 1, 0.5], rtol=1e-2)


def test_an_example_counts_only_if_onnx_runtime_agrees(tmp_path):
    problem = load_problem(save(linear_model(*random_linear(3)), tmp_path), random_rows(1))
    unmoved = replace(problem.classifier, model_logits=lambda _: problem.logits.copy())
    margin, example = confirmed_margins(
        unmoved, random_rows(1), ThreatModel("linf"), EFFORTS["fast"]
    )
    assert np.isnan(margin).all()
    assert np.isnan(example).all()


@pytest.mark.parametrize("norm", NORMS)
def test_rows_that_nearly_tie_get_examples_that_onnx_runtime_confirms(tmp_path, norm):
    model = linear_model([[1.0, 0.0], [0.0, 1.0]], [0.0, 0.0])
    x = np.float32([[1, 1], [1 + 1e-6, 1], [1, 1 + 1e-6], [0, 0]])
    found = attack(save(model, tmp_path), x, norm)
    assert found["check"].warning is None
    assert np.all((found["margin"] > 0) & (found["margin"] < 1e-4))
    assert np.all(run_onnx(model, found["example"]).argmax(1) != run_onnx(model, x).argmax(1))


@pytest.mark.parametrize("norm", NORMS)
def test_a_class_that_cannot_change_within_bounds_is_unbroken(tmp_path, norm):
    model = save(linear_model([[1.0], [1.0]], [5.0]), tmp_path)
    assert np.isinf(attack(model, np.float32([[0.5, 0.5]]), norm, bounds=(0, 1))["margin"]).all()


def test_labels_change_nothing(tmp_path):
    model, x = relu_model(), random_rows(40)
    right = run_onnx(model, x).argmax(1)
    shuffled = np.random.default_rng(0).permutation(right)
    margins = [attack(save(model, tmp_path), d)["margin"] for d in (x, (x, right), (x, shuffled))]
    assert np.all(np.array(margins) == margins[0])


def test_the_same_seed_gives_the_same_result_and_another_gives_other_restarts(tmp_path):
    model, x = save(relu_model(), tmp_path), random_rows(40)
    first, again, other = (
        attack(model, x, "l2", "thorough", seed)["example"] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.filterwarnings("error")
def test_a_read_only_array_is_unchanged(tmp_path):
    x = random_rows(10)
    x.setflags(write=False)
    assert np.isfinite(attack(save(relu_model(), tmp_path), x)["margin"]).all()
    assert np.array_equal(x, random_rows(10))


@pytest.mark.parametrize("norm", NORMS)
def test_a_dormant_unit_that_hides_a_shorter_way_is_found(tmp_path, norm):
    """The logit is x0 - 100 * relu(x1 - 0.5), so the true gradient at (1, 0) ignores x1."""
    nodes = [
        make_node("Gemm", ["x", "first", "bias"], ["z"]),
        make_node("Relu", ["z"], ["h"]),
        make_node("Gemm", ["h", "second", "offset"], ["y"]),
    ]
    weights = {"first": np.eye(2), "bias": [1, -0.5], "second": [[1.0], [-100]], "offset": [-1.0]}
    model = save(make_model(nodes, ["N", 2], ["N", 1], **weights), tmp_path)
    found = attack(model, np.float32([[1, 0]]), norm)
    assert found["gradient_margin"][0] == pytest.approx(
        51 / np.linalg.norm([1, 100], DUAL_ORDERS[norm]), rel=0.01
    )
