"""The search that checks proven rows of trees must not take rounding for a broken proof."""

import numpy as np
import pandas as pd
import pytest

from support.measuring import margins
from support.native import lgb


def test_lightgbms_split_just_above_zero_is_no_broken_proof():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"rain": (rng.random(200) * (rng.random(200) < 0.5)).round(2)})
    frame["wind"] = rng.random(200).round(2)
    model = lgb().fit(frame, frame["rain"] > 0)
    tolerances = {
        "default": "fixed",
        "max_changed": 1,
        "columns": {"rain": {"down": 0.05, "up": 0.04}},
    }
    found = margins(model, frame, tolerances=tolerances)["margin"]
    dry = frame["rain"].to_numpy() == 0
    assert (found[dry] < 1e-20).all()
    np.testing.assert_allclose(found[~dry], frame["rain"][~dry] / 0.05, rtol=1e-4)


@pytest.mark.parametrize("tolerances", [None, {"columns": {"pressure": 0.5}}])
def test_a_value_far_larger_than_its_margin_is_no_broken_proof(tolerances):
    pressure = (1027 + np.arange(200) % 20 / 10).round(1)
    frame = pd.DataFrame({"pressure": pressure})
    model = lgb(min_child_samples=1).fit(frame, pressure > 1027.55)
    found = margins(model, frame, tolerances=tolerances)["margin"]
    unit = 0.5 if tolerances else 1
    np.testing.assert_allclose(found * unit, np.abs(pressure - 1027.55), atol=2e-4)
