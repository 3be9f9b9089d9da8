"""Features with scales and bounds of their own, against closed forms and a linear program."""

import numpy as np
import pytest
from scipy.optimize import linprog

import calibration
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.inputs.scales import scales_of
from guard import Guard, GuardError
from guard.bundle.preprocessing import Preprocessing
from support.graphs import ORDERS, exact_margin, linear_model, random_linear, random_rows, save
from support.measuring import attack, clever

SCALE = np.geomspace(0.01, 100, 12)
WEIGHT, BIAS = random_linear(3)
WEIGHT = WEIGHT / SCALE[:, None]
X = np.float32(random_rows(400) * SCALE)
FROZEN = [0, 5]
FREE_SCALE = np.where(np.isin(range(12), FROZEN), 0, SCALE)


@pytest.fixture
def model(tmp_path):
    return save(linear_model(WEIGHT, BIAS), tmp_path)


def exact(x, norm):
    """A change in scaled units moves the logits by the scaled weights, from where they are."""
    weight, origin = WEIGHT * FREE_SCALE[:, None], np.zeros((1, 12))
    return np.array([exact_margin(weight, row @ WEIGHT + BIAS, origin, norm)[0] for row in x])


@pytest.mark.parametrize("norm", ORDERS)
def test_margins_are_in_scaled_units_and_frozen_features_stay(model, norm):
    x, options = X[:20], {"scale": SCALE, "freeze": FROZEN}
    found = attack(model, x, norm, **options)
    np.testing.assert_allclose(found["margin"], exact(x, norm), rtol=2e-3, atol=1e-4)
    np.testing.assert_array_equal(found["example"][:, FROZEN], x[:, FROZEN])
    lengths = np.linalg.norm((found["example"] - x) / SCALE, ORDERS[norm], axis=1)
    np.testing.assert_allclose(lengths, found["margin"], rtol=1e-4)
    estimate = clever(model, x[:3], norm, **options)["margin"]
    np.testing.assert_allclose(estimate, exact(x[:3], norm), rtol=1e-3)


def test_each_features_bounds_hold(model):
    x = np.abs(X[:10])
    bounds = [(0, None) if n % 2 else (0, float(x[:, n].max())) for n in range(12)]
    found = attack(model, x, scale=SCALE, feature_bounds=bounds)
    assert found["example"].min() == 0
    for row, margin in zip(x, found["margin"], strict=True):
        logits, least = row @ WEIGHT + BIAS, np.inf
        box = [(-v, high and high - v) for v, (_, high) in zip(row, bounds, strict=True)]
        within = np.c_[np.vstack([np.diag(1 / SCALE), -np.diag(1 / SCALE)]), -np.ones(24)]
        for rival in {0, 1, 2} - {own := logits.argmax()}:
            crosses = np.append(WEIGHT[:, own] - WEIGHT[:, rival], 0)
            limits = [logits[rival] - logits[own], *[0] * 24]
            result = linprog(np.eye(13)[12], [crosses, *within], limits, bounds=[*box, (0, None)])
            least = min(least, result.fun if result.success else np.inf)
        assert margin == pytest.approx(least, rel=5e-3)


def test_the_gradient_scorer_serves_scaled_margins(model, tmp_path):
    wide = {1: (-1e3, 1e3)}
    options = {"scale": SCALE, "freeze": FROZEN, "feature_bounds": wide, "scorer": "gradient"}
    calibration.calibrate(model, X[:300], eps=0.15, out=tmp_path / "b", **options)
    guard = Guard.load(tmp_path / "b")
    np.testing.assert_allclose(guard.predict(X[300:]).margin, exact(X[300:], "linf"), rtol=1e-3)
    with pytest.raises(GuardError, match=r"row 0 has 2000 for the feature '1'.*--feature-bounds"):
        guard.prepare(np.full((1, 12), 2000))


def test_the_flags_name_columns(guard, model, tmp_path):
    header = ",".join(f"f {number}" for number in range(12))
    np.savetxt(tmp_path / "x.csv", X[:20], delimiter=",", header=header, comments="")
    scales = ",".join(f"f {number}={scale}" for number, scale in enumerate(SCALE))
    flags = ["--scale", scales, "--freeze", "f 0,5", "--feature-bounds", "f 1=-9:,f 2=:9"]
    assert guard("margins", model, tmp_path / "x.csv", *flags, "-o", tmp_path / "o.npz")[0] == 0
    margin = np.load(tmp_path / "o.npz")["margin"]
    np.testing.assert_allclose(margin, exact(X[:20], "linf"), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(("word", "spread"), [("std", np.std), ("range", np.ptp)])
def test_scales_may_come_from_the_data(model, word, spread):
    ours, given = (attack(model, X[:30], scale=s)["margin"] for s in (word, spread(X[:30], axis=0)))
    np.testing.assert_allclose(ours, given, rtol=1e-3)


@pytest.mark.parametrize("kind", ["std", "range"])
def test_a_scale_is_that_of_the_values_even_if_a_whole_chunk_has_none(kind):
    x = np.float32(random_rows(9000, 2) * [1, 50] + [1000, 0])
    x[:5000, 1] = np.nan
    dataset = load_dataset(x, None, Reading(takes_missing=True))
    scale = scales_of(Preprocessing((2,), (0,), (1,), 0, None), dataset, kind)
    exact = np.nanstd(x, 0, float) if kind == "std" else np.nanmax(x, 0) - np.nanmin(x, 0)
    np.testing.assert_allclose(scale, exact, rtol=1e-5)
