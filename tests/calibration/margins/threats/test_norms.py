import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from scipy.stats import kstest

from calibration.margins.threats.balls import sample_ball
from calibration.margins.threats.norms import NORMS
from calibration.margins.threats.space import Space
from calibration.margins.threats.threat_model import ThreatModel
from support.graphs import ORDERS


def box_around(x, bounds):
    return Space.of(ThreatModel("linf", bounds)).box(x)


def solve(norm, x, gradient, gap):
    """The length of the shortest step within [0, 1], by a general solver."""
    size, box = len(x), [(-value, 1 - value) for value in x]
    if norm == "l2":
        plane = {"type": "eq", "fun": lambda step: gradient @ step + gap}
        result = minimize(lambda s: s @ s, np.zeros(size), bounds=box, constraints=plane, tol=1e-12)
        return np.linalg.norm(result.x)
    # The step, then either one bound on all its sizes or one on each.
    sizes = np.ones((size, 1)) if norm == "linf" else np.eye(size)
    extra = sizes.shape[1]
    rows = np.block([[np.eye(size), -sizes], [-np.eye(size), -sizes], [gradient, np.zeros(extra)]])
    cost = np.r_[np.zeros(size), np.ones(extra)]
    return linprog(
        cost, rows, np.r_[np.zeros(2 * size), -gap], bounds=box + [(0, None)] * extra
    ).fun


def step_to_plane(norm, x, gradient, gap, bounds):
    x, gradient, gap = (torch.tensor(np.float32([v])) for v in (x, gradient, gap))
    return NORMS[norm].step_to_plane(gradient, gap, box_around(x, bounds))[0].double().numpy()


@pytest.mark.parametrize("norm", NORMS)
@given(seed=st.integers(0, 2**32), size=st.integers(1, 12), share=st.floats(0.01, 0.99))
def test_the_step_is_as_short_as_a_solver_finds(norm, seed, size, share):
    rng = np.random.default_rng(seed)
    x = np.r_[0.5, rng.uniform(-0.3, 1.3, size).clip(0, 1)]
    gradient = np.r_[1, rng.normal(size=size) * (rng.random(size) < 0.8)]
    gap = share * np.sum(np.abs(gradient) * np.where(gradient > 0, x, 1 - x))

    step = step_to_plane(norm, x, gradient, gap, (0, 1))

    assert np.all((x + step >= -1e-6) & (x + step <= 1 + 1e-6))
    assert gradient @ step == pytest.approx(-gap, rel=1e-4)
    length = np.linalg.norm(step, ORDERS[norm])
    assert length == pytest.approx(solve(norm, x, gradient, gap), rel=1e-3)


def test_an_l1_step_may_need_more_features_than_are_sorted_at_first():
    gradient, x = np.linspace(1, 2, 300), np.full(300, 0.5)
    length = np.abs(step_to_plane("l1", x, gradient, 150, (0, 1))).sum()
    assert length == pytest.approx(solve("l1", x, gradient, 150), rel=1e-4)


@pytest.mark.parametrize("norm", NORMS)
@given(seed=st.integers(0, 2**32), size=st.integers(1, 40), share=st.floats(0.1, 0.9))
def test_a_projection_lies_in_the_box_at_about_the_radius(norm, seed, size, share):
    rng = np.random.default_rng(seed)
    x, step = (
        torch.tensor(np.float32(v)) for v in (rng.random((1, size)), rng.normal(size=(1, size)))
    )
    box = box_around(x, (0, 1))
    radius = share * NORMS[norm].length(box.clip_(step.clone()))
    projected = NORMS[norm].project(step.clone(), radius, box)
    assert torch.all((box.low <= projected) & (projected <= box.high) & (projected * step >= 0))
    assert 0.7 * radius <= NORMS[norm].length(projected) <= 1.05 * radius + 1e-3 * step.abs().max()


def test_the_l1_projection_shrinks_all_features_alike():
    step, box = (
        torch.tensor([[3.0, -2, 0.5, 9]]),
        box_around(torch.tensor([[0.0, 0, 0, 4]]), (-5, 5)),
    )
    projected = NORMS["l1"].project(step, torch.tensor([4.0]), box)
    np.testing.assert_allclose(projected, [[2, -1, 0, 1]], atol=1e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_a_plane_out_of_reach_ends_at_the_bounds(norm):
    step = step_to_plane(norm, [0.2, 0.7, 0.5], [1, -2, 0], 100, (0, 1))
    np.testing.assert_allclose(step, [-0.2, 0.3, 0], atol=1e-6)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_no_gradient_gives_no_step(norm, bounds):
    assert not step_to_plane(norm, [0.2, 0.7], [0, 0], 1, bounds).any()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("features", [2, 1000])
def test_samples_are_uniform_in_the_ball(norm, features):
    points = sample_ball(np.random.default_rng(0), ORDERS[norm], 10_000, features).astype(float)
    lengths = np.linalg.norm(points, ORDERS[norm], axis=1)
    assert lengths.max() <= 1 + 1e-6
    assert kstest(lengths**features, "uniform").pvalue > 1e-3
    assert np.mean(points > 0) == pytest.approx(0.5, abs=0.02)
