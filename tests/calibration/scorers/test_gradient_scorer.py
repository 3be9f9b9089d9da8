import numpy as np
import pytest
from onnx.helper import make_node

import calibration
from calibration.config import CalibrateSettings
from calibration.inputs.problem import load_problem
from calibration.running import tasks
from calibration.scorers.inputs import gather_scorer_inputs
from calibration.scorers.observer import Observer
from guard import Guard, GuardError
from guard.detection.scorers import ScorerGraphs
from support.graphs import (
    ORDERS,
    exact_margin,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    save,
)

pytestmark = pytest.mark.slow
REFINEMENTS = [None, "halfway", "probe"]
each_refinement = pytest.mark.parametrize("refinement", REFINEMENTS)


def scores(model, x, norm="linf", refinement=None, eps=0.1, **options):
    problem = load_problem(model, x, **options)
    scorer_inputs = gather_scorer_inputs(
        problem, CalibrateSettings(eps, norm, "standard", scorer="gradient")
    )
    graphs = ScorerGraphs(gradient=scorer_inputs.gradients.write(3, refinement))
    return Observer(problem, problem.model).scores(graphs, np.arange(len(x)))


@each_refinement
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("norm", ORDERS)
def test_linear_models_get_the_closed_form_in_data_units(tmp_path, norm, classes, refinement):
    (weight, bias), x = random_linear(classes), random_rows(50)
    found = scores(save(linear_model(weight, bias), tmp_path), x, norm, refinement, mean=1, std=2)
    exact = exact_margin(weight / 2, bias - weight.sum(0) / 2, x, norm)
    np.testing.assert_allclose(found, exact, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("dtype", "error"), [(np.float16, 0.01), (np.float64, 1e-5)])
def test_other_precisions(tmp_path, dtype, error):
    (weight, bias), x = random_linear(3), random_rows(50)
    found = scores(save(linear_model(weight, bias, dtype=dtype), tmp_path), x, refinement="halfway")
    np.testing.assert_allclose(found, exact_margin(weight, bias, x), atol=error)


def test_one_output_is_a_binary_logit(tmp_path):
    model = save(linear_model([[1.0], [-2.0]], [0.0], "Sigmoid"), tmp_path)
    np.testing.assert_allclose(scores(model, np.float32([[6, 0], [0, 1.5]])), [2, 1], rtol=1e-5)


def test_a_batch_size_that_cannot_be_freed(tmp_path):
    (weight, bias), x = random_linear(3), random_rows(7)
    nodes = [make_node("Add", ["x", "zeros"], ["a"]), make_node("Gemm", ["a", "w", "b"], ["y"])]
    model = make_model(nodes, [4, 12], [4, 3], zeros=np.zeros((4, 12)), w=weight, b=bias)
    assert load_problem(save(model, tmp_path), x).model.spec.fixed_batch == 4
    found = scores(save(model, tmp_path), x, refinement="halfway")
    np.testing.assert_allclose(found, exact_margin(weight, bias, x), rtol=1e-3)


@each_refinement
@pytest.mark.parametrize("norm", ORDERS)
def test_a_feature_at_a_bound_counts_only_the_way_that_it_can_move(tmp_path, norm, refinement):
    """The logit is 3a + b - 0.4. In the first row only b can fall; in the second both can rise."""
    model, x = linear_model([[3.0], [1.0]], [-0.4]), np.float32([[0, 0.5], [0, 0.3]])
    found = scores(save(model, tmp_path), x, norm, refinement, bounds=(0, 1))
    slope = {"linf": 4, "l2": 10**0.5, "l1": 3}[norm]
    np.testing.assert_allclose(found, [0.1, 0.1 / slope], rtol=1e-4)


@each_refinement
def test_a_row_without_a_gradient_is_never_robust(tmp_path, refinement):
    nodes = [make_node("Relu", ["x"], ["z"]), make_node("Sub", ["z", "one"], ["y"])]
    model = save(make_model(nodes, ["N", 1], ["N", 1], one=1.0), tmp_path)
    assert scores(model, np.float32([[-5], [3]]), refinement=refinement).tolist() == pytest.approx(
        [0, 2], rel=1e-4
    )


def test_the_halfway_slope_and_the_probe_follow_a_curve_better(tmp_path):
    nodes = [
        make_node("Exp", ["x"], ["z"]),
        make_node("Relu", ["z"], ["h"]),  # The head would look behind a bare Exp.
        make_node("Sub", ["h", "one"], ["y"]),
    ]
    model = save(make_model(nodes, ["N", 1], ["N", 1], one=1.0), tmp_path)
    distance = 1 - np.exp(-1)  # To first order, from x = 1. The true one is 1.
    expected = [
        distance,
        2 * distance / (1 + np.exp(-distance / 2)),
        0.1 * distance / (1 - np.exp(-0.1)),
    ]
    found = [scores(model, np.float32([[1]]), refinement=each)[0] for each in REFINEMENTS]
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
    plain, probed = (scores(model, random_rows(50), "l2", r, **decision) for r in (None, "probe"))
    np.testing.assert_allclose(probed, plain, rtol=1e-3, atol=1e-6)


def test_it_serves_from_too_few_rows_to_learn_from(tmp_path):
    (weight, bias), x = random_linear(4), random_rows(5000, seed=3)
    model = save(linear_model(weight, bias), tmp_path)
    calibration.calibrate(model, random_rows(300), eps=0.1, scorer="gradient", out=tmp_path / "b")
    verdicts = Guard.load(tmp_path / "b").predict(x)
    np.testing.assert_allclose(verdicts.margin, exact_margin(weight, bias, x), atol=1e-5)


def test_a_model_without_a_backward_graph_is_refused_before_the_attack(tmp_path, monkeypatch):
    nodes = [make_node("Einsum", ["x", "w"], ["y"], equation="ij,jk->ik")]
    model = save(make_model(nodes, ["N", 12], ["N", 3], w=random_linear(3)[0]), tmp_path)
    result = calibration.calibrate(model, random_rows(300), eps=0.1)
    assert list(result.report.scorers) == ["logit"]
    assert "Einsum" in str(result)

    monkeypatch.setattr(tasks, "confirmed_margins", lambda *_: pytest.fail("it attacked"))
    with pytest.raises(GuardError, match=r"no rule for Einsum.*--scorer auto"):
        calibration.calibrate(model, random_rows(500), eps=0.1, scorer="cascade")
