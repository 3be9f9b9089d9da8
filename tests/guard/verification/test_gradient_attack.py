"""Examples by gradient steps, against closed forms."""

import numpy as np
import pytest

from calibration.inputs.problem import load_problem
from calibration.models.gradients import backward_graph
from guard.verification.gradient_attack import RIVALS, STEPS, GradientAttack
from support.graphs import (
    ORDERS,
    exact_margin,
    linear_model,
    random_linear,
    random_rows,
    relu_model,
    run_onnx,
    save,
)
from support.measuring import attack


def search(path, x, eps, norm="linf", served=None, **options):
    """The problem, which rows have an example, and the examples."""
    problem = load_problem(path, x, **options)
    backward = backward_graph(problem.imported, problem.classifier)
    logits = served or problem.model.logits
    steps = GradientAttack(backward, logits, problem.model.spec, problem.preprocessing, norm)
    return problem, *steps.examples(problem.batch(slice(None)), problem.logits, eps)


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize(("classes", "batch"), [(1, "N"), (2, 3), (3, "N")])
def test_each_brittle_row_of_a_linear_model_gets_one(tmp_path, norm, classes, batch):
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(12, classes)), rng.normal(size=classes)
    x = random_rows(200)
    pair = (np.c_[0 * weight, weight], np.r_[0, bias]) if classes == 1 else (weight, bias)
    margins = exact_margin(*pair, x, norm)
    eps = float(np.median(margins))
    _, found, example = search(
        save(linear_model(weight, bias, batch=batch), tmp_path), x, eps, norm
    )
    assert found.tolist() == (margins < eps).tolist()
    assert (np.linalg.norm(np.float64(example) - x, ORDERS[norm], axis=1) <= eps * found).all()


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_example_keeps_to_the_threat_model_once_it_is_rounded(tmp_path, norm, dtype):
    weight, bias = random_linear(classes=4)
    model = linear_model(weight, bias, dtype=dtype)
    x = np.random.default_rng(0).uniform(-0.3, 1.3, (200, 12)).clip(0, 1).astype(np.float32)
    eps = {"linf": 0.1, "l2": 0.3, "l1": 0.7}[norm]
    units = {"mean": 0.43, "std": 0.27, "bounds": (0, 1), "freeze": [3]}
    problem, found, example = search(save(model, tmp_path), x, eps, norm, **units)
    assert found.sum() > 30
    assert example.dtype == dtype
    batch = problem.batch(slice(None))
    change = (np.float64(example) - batch) * np.float32(0.27)
    assert not change[:, 3].any()
    assert (np.linalg.norm(change, ORDERS[norm], axis=1) <= eps * found).all()
    moved = problem.preprocessing.denormalise(example)[change != 0]
    assert 0 <= moved.min() <= moved.max() <= 1
    assert ((run_onnx(model, example).argmax(1) != problem.prediction) == found).all()


@pytest.mark.parametrize(
    "rule", [{"cutoff": (0.2, 0.6)}, {"multi_label": True}, {"flips": [(0, 2), (1, 0), (2, 1)]}]
)
def test_under_each_decision_rule_it_finds_what_the_attack_does(tmp_path, rule):
    path = save(relu_model((12, 16, 2 if "cutoff" in rule else 3)), tmp_path)
    x = random_rows(60)
    brittle = attack(path, x, effort="fast", **rule)["margin"] <= 0.15
    _, found, _ = search(path, x, 0.15, **rule)
    assert brittle.sum() > 10
    assert found[brittle].mean() >= 0.9


def test_only_the_served_model_confirms_and_work_is_bounded(tmp_path):
    """This one is always just short of a flip, so no row ever looks hopeless."""
    weight, bias = random_linear(classes=9)
    x = random_rows(1)
    own = (x @ weight + bias).argmax()
    calls = []

    def stubborn(batch):
        calls.append(len(batch))
        return np.float32([np.arange(9) == own]) * 1e-6

    _, found, example = search(save(linear_model(weight, bias), tmp_path), x, 5, served=stubborn)
    assert not found.any()
    assert (example == x).all()
    assert STEPS < sum(calls) <= RIVALS + STEPS


def test_a_hopeless_row_costs_one_step(tmp_path):
    model = relu_model()
    calls = []

    def counted(batch):
        calls.append(len(batch))
        return run_onnx(model, batch)

    search(save(model, tmp_path), random_rows(50), 1e-5, served=counted)
    assert sum(calls) == 50
