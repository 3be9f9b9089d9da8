import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import calibration
from calibration.inputs.problem import load_problem
from calibration.running import tasks
from calibration.stats.robust_count import count_robust
from guard import GuardError
from guard.detection.verdicts import logit_margin
from support.graphs import exact_margin, random_rows
from support.outside import RESNET, shared

pytestmark = pytest.mark.slow


def surveys(score, margin, eps, budget, runs, confidence=0.95):
    """Each run's error, and whether its interval held."""
    truth = np.sum(margin > eps)
    counts = [
        count_robust(score, margin.__getitem__, eps, budget, confidence, np.random.default_rng(run))
        for run in range(runs)
    ]
    errors = np.array([count.estimate - truth for count in counts])
    return errors, np.array([count.low <= truth <= count.high for count in counts])


@pytest.mark.parametrize("confidence", [0.8, 0.95])
@pytest.mark.parametrize("case", ["good", "useless", "reversed", "rare surprises", "tied"])
def test_whatever_the_score_it_is_unbiased_and_the_interval_holds(case, confidence):
    rng = np.random.default_rng(0)
    margin = rng.lognormal(size=3000)
    score = {
        "good": margin * rng.lognormal(0, 0.2, 3000),
        "useless": rng.random(3000),
        "reversed": 1 / margin,
        "rare surprises": np.where(rng.random(3000) < 0.02, 100, margin),
        "tied": np.round(margin),
    }[case]
    errors, held = surveys(score, margin, 1.0, 100, 500, confidence)
    assert abs(errors.mean()) < 3 * errors.std() / 500**0.5
    assert binomtest(int(held.sum()), 500, confidence, alternative="less").pvalue > 0.01


@given(st.integers(0, 10**6), st.integers(0, 150), st.integers(20, 120), st.floats(0, 2))
def test_it_keeps_to_its_budget_and_to_what_is_possible(seed, rows, budget, eps):
    rng, asked = np.random.default_rng(seed), []
    margin = np.where(rng.random(rows) < 0.05, np.nan, rng.random(rows))

    def attack(index):
        asked.extend(index.tolist())
        return margin[index]

    count = count_robust(rng.integers(0, 4, rows), attack, eps, budget, 0.95, rng)
    assert len(asked) == len(set(asked)) == count.attacked == min(rows, budget)
    seen = np.sum(margin[asked] > eps)
    assert seen <= count.low <= count.estimate <= count.high <= seen + rows - len(asked)


@pytest.mark.parametrize("model", ["resnet_2b", "resnet_4b"])
def test_500_attacks_come_within_07_points_on_real_margins(model):
    truth = np.load(shared(f"truth/{model}_linf.npz"))
    data = np.load(shared("data/cifar10_test.npz"))
    x, y = data["x"][truth["rows"]], data["y"][truth["rows"]]
    problem = load_problem(shared(f"models/{model}.onnx"), x, **RESNET)
    right = problem.prediction == y
    score, margin = logit_margin(problem.logits[right]), truth["margin"][right]
    errors, held = surveys(score, margin, 2 / 255, 500, 300)
    assert np.abs(errors).mean() / len(x) <= 0.007
    assert held.mean() >= 0.95


def test_the_command_attacks_only_its_share_and_brackets_the_closed_form(
    guard, linear, tmp_path, monkeypatch
):
    x, attacked, real = random_rows(5000), [], tasks.Attack.__call__
    y = (x @ linear.weight + linear.bias).argmax(1)
    y[:1000] = (y[:1000] + 1) % 5
    np.savez(tmp_path / "x.npz", x=x, y=y)
    monkeypatch.setattr(tasks.Attack, "__call__", lambda *a: attacked.append(len(a[2])) or real(*a))
    command = ["robust-accuracy", linear.model, tmp_path / "x.npz", "--eps", "1/10"]
    found = json.loads(guard(*command, "--attack-rows", 300, "--json")[1])
    exact = np.sum(exact_margin(linear.weight, linear.bias, x[1000:]) > 0.1) / 5000
    assert (sum(attacked), found["attacked_rows"], found["accuracy"]) == (300, 300, 0.8)
    assert found["interval"][0] < exact < found["interval"][1] < exact + 0.06

    code, out, _ = guard(*command, "--attack-rows", 4000)
    assert (code, "Every rightly classified row" in out) == (0, True)
    assert f"is {exact:.1%}" in out


def test_it_needs_labels(linear):
    with pytest.raises(GuardError, match="needs labels"):
        calibration.robust_accuracy(linear.model, random_rows(100), eps=0.1)
