from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import calibration
from calibration.config import CalibrateSettings
from calibration.inputs.problem import load_problem
from calibration.running import tasks
from calibration.scorers.inputs import gather_scorer_inputs
from guard import Guard, GuardError
from support.graphs import (
    ORDERS,
    exact_margin,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    save,
)
from support.measuring import gradient_scores, images
from support.outside import shared

pytestmark = pytest.mark.slow
PROBES = [None, "at eps", "on the boundary"]
each_probe = pytest.mark.parametrize("probe", PROBES)


def scores(model, x, norm="linf", probe=None, eps=0.1, **options):
    return gradient_scores(load_problem(model, x, **options), eps, norm, probe)


@each_probe
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("norm", ORDERS)
def test_linear_models_get_the_closed_form_in_data_units(tmp_path, norm, classes, probe):
    (weight, bias), x = random_linear(classes), random_rows(50)
    found = scores(save(linear_model(weight, bias), tmp_path), x, norm, probe, mean=1, std=2)
    exact = exact_margin(weight / 2, bias - weight.sum(0) / 2, x, norm)
    np.testing.assert_allclose(found, exact, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("dtype", "error"), [(np.float16, 0.01), (np.float64, 1e-5)])
def test_other_precisions(tmp_path, dtype, error):
    (weight, bias), x = random_linear(3), random_rows(50)
    found = scores(
        save(linear_model(weight, bias, dtype=dtype), tmp_path), x, probe="on the boundary"
    )
    np.testing.assert_allclose(found, exact_margin(weight, bias, x), atol=error)


def test_one_output_is_a_binary_logit(tmp_path):
    model = save(linear_model([[1.0], [-2.0]], [0.0], "Sigmoid"), tmp_path)
    np.testing.assert_allclose(scores(model, np.float32([[6, 0], [0, 1.5]])), [2, 1], rtol=1e-5)


def test_a_batch_size_that_cannot_be_freed(tmp_path):
    (weight, bias), x = random_linear(3), random_rows(7)
    nodes = [make_node("Add", ["x", "zeros"], ["a"]), make_node("Gemm", ["a", "w", "b"], ["y"])]
    model = make_model(nodes, [4, 12], [4, 3], zeros=np.zeros((4, 12)), w=weight, b=bias)
    assert load_problem(save(model, tmp_path), x).model.spec.fixed_batch == 4
    found = scores(save(model, tmp_path), x, probe="on the boundary")
    np.testing.assert_allclose(found, exact_margin(weight, bias, x), rtol=1e-3)


@each_probe
@pytest.mark.parametrize("norm", ORDERS)
def test_a_feature_at_a_bound_counts_only_the_way_that_it_can_move(tmp_path, norm, probe):
    """The logit is 3a + b - 0.4. In the first row only b can fall; in the second both can rise."""
    model, x = linear_model([[3.0], [1.0]], [-0.4]), np.float32([[0, 0.5], [0, 0.3]])
    found = scores(save(model, tmp_path), x, norm, probe, bounds=(0, 1))
    slope = {"linf": 4, "l2": 10**0.5, "l1": 3}[norm]
    np.testing.assert_allclose(found, [0.1, 0.1 / slope], rtol=1e-4)


@each_probe
def test_a_row_without_a_gradient_is_never_robust(tmp_path, probe):
    nodes = [make_node("Relu", ["x"], ["z"]), make_node("Sub", ["z", "one"], ["y"])]
    model = save(make_model(nodes, ["N", 1], ["N", 1], one=1.0), tmp_path)
    assert scores(model, np.float32([[-5], [3]]), probe=probe).tolist() == pytest.approx(
        [0, 2], rel=1e-4
    )


def test_a_probe_follows_a_curve_better(tmp_path):
    nodes = [
        make_node("Exp", ["x"], ["z"]),
        make_node("Relu", ["z"], ["h"]),  # The head would look behind a bare Exp.
        make_node("Sub", ["h", "one"], ["y"]),
    ]
    model = save(make_model(nodes, ["N", 1], ["N", 1], one=1.0), tmp_path)
    distance = 1 - np.exp(-1)  # To first order, from x = 1. The true one is 1.
    expected = [
        distance,
        0.1 * distance / (1 - np.exp(-0.1)),
        distance**2 / (1 - np.exp(-distance)),
    ]
    found = [scores(model, np.float32([[1]]), probe=each)[0] for each in PROBES]
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("classes", "activation", "decision"),
    [
        (1, "Sigmoid", {}),
        (1, "Sigmoid", {"cutoff": [0.2, 0.7]}),
        (2, "Softmax", {"cutoff": 0.3}),
        (3, "Sigmoid", {"multi_label": True, "cutoff": 0.4}),
        (2, "Softmax", {"cutoff": [0.2, 0.7], "flips": [(0, 2), (1, 2), (2, 0)]}),
    ],
)
def test_on_a_linear_model_the_probe_is_the_first_order_distance_under_any_rule(
    tmp_path, classes, activation, decision
):
    model = save(linear_model(*random_linear(classes), activation), tmp_path)
    plain, probed = (scores(model, random_rows(50), "l2", r, **decision) for r in (None, "at eps"))
    np.testing.assert_allclose(probed, plain, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("rows", "learns"), [(120, False), (600, True)])
def test_it_serves_a_linear_models_margins_with_or_without_a_head(tmp_path, rows, learns):
    """Without one, the logit gaps choose the rivals, and miss the nearest now and then."""
    (weight, bias), x, sample = random_linear(4), random_rows(5000, seed=3), random_rows(rows)
    eps = float(np.sort(exact_margin(weight, bias, sample))[65 if rows == 120 else 200])
    model, out = save(linear_model(weight, bias), tmp_path), tmp_path / "b"
    report = calibration.calibrate(model, sample, eps=eps, scorer="gradient", out=out).report
    assert ("pseudo" in report.scorers) == learns
    errors = np.abs(Guard.load(out).predict(x).margin / exact_margin(weight, bias, x) - 1)
    assert np.mean(errors < 0.01) > (0.99 if learns else 0.8)


@each_probe
@pytest.mark.parametrize("name", ["resnet_2b", "cifar10_vit_pgd_2_3_16", "mnist_lenet5_pgd_eps0.3"])
def test_reusing_the_forward_pass_changes_no_score(name, probe):
    x = images("mnist" if "mnist" in name else "cifar10", slice(12))
    problem = load_problem(shared(f"models/{name}.onnx"), x)
    found = (gradient_scores(problem, 0.01, "linf", probe, reuses) for reuses in (False, True))
    np.testing.assert_allclose(*found, rtol=1e-2)


def test_the_reusing_graph_has_no_layer_of_the_forward_pass():
    problem = load_problem(shared("models/resnet_2b.onnx"), images("cifar10", slice(12)))
    gradients = gather_scorer_inputs(problem, CalibrateSettings(0.01, "linf", "standard")).gradients
    whole, reusing = (
        Counter(
            node.op_type
            for node in onnx.load_from_string(gradients.write(None, None, r)).graph.node
        )
        for r in (False, True)
    )
    assert (whole["Conv"] - reusing["Conv"], reusing["Relu"]) == (6, 0)


def test_a_model_without_a_backward_graph_is_refused_before_the_attack(tmp_path, monkeypatch):
    nodes = [make_node("Einsum", ["x", "w"], ["y"], equation="ij,jk->ik")]
    model = save(make_model(nodes, ["N", 12], ["N", 3], w=random_linear(3)[0]), tmp_path)
    result = calibration.calibrate(model, random_rows(300), eps=0.1)
    assert list(result.report.scorers) == ["logit", "pseudo"]
    assert "Einsum" in str(result)

    monkeypatch.setattr(tasks.Attack, "__call__", lambda *_: pytest.fail("it attacked"))
    with pytest.raises(GuardError, match=r"no rule for Einsum.*--scorer auto"):
        calibration.calibrate(model, random_rows(500), eps=0.1, scorer="cascade")
