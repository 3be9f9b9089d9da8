"""`guard score` and `guard predict` mark each row that they cannot judge, and say why."""

import json

import numpy as np
import pandas as pd
import pytest

import calibration
from guard import Guard
from support.bundles import PLAIN
from support.graphs import save
from support.running import serving
from support.tables import applicants, logit, scorecard


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    """The bundle of a model that has no answer for an unknown home, or for missing kids."""
    folder = tmp_path_factory.mktemp("closed")
    model, rows = (
        save(scorecard(ignores_unknown=False), folder),
        applicants(200).dropna(subset="home"),
    )
    options = {"eps": 0.4, "recall": 0.5, "feature_bounds": {"age": (18, 99)}, **PLAIN}
    calibration.calibrate(model, rows, out=folder / "closed", **options)
    with serving(folder / "closed") as server:
        yield {"score": folder / "closed", "predict": server.grpc}


@pytest.mark.parametrize("command", ["score", "predict"])
def test_a_row_that_cannot_be_judged_is_marked_and_the_others_are_scored(
    guard, closed, tmp_path, command
):
    frame = applicants(30, seed=4).dropna(subset="home")[:12].reset_index(drop=True)
    expected = Guard.load(closed["score"]).predict(frame)
    spoilt = frame.astype(object)
    faults = {
        1: ("home", "barge", "unknown_category"),
        4: ("kids", None, "missing_value"),
        5: ("age", 140, "out_of_bounds"),
        9: ("income", np.inf, "out_of_bounds"),
    }
    for row, (column, value, _) in faults.items():
        spoilt.loc[row, column] = value
    spoilt.to_csv(tmp_path / "in.csv", index=False)
    code, out, _ = guard(command, closed[command], tmp_path / "in.csv", "-o", tmp_path / "out.csv")
    assert (code, "4 are uncovered" in out) == (0, True)
    found = pd.read_csv(tmp_path / "out.csv")
    marked, others = found[found["uncovered"] == 1], found[found["uncovered"] == 0]
    assert marked["reason"].to_dict() == {row: fault[2] for row, fault in faults.items()}
    assert (marked[["brittle", "risk", "margin"]] == [1, 1, 0]).all(axis=None)
    assert marked["prediction"][:3].tolist() == [-1, -1, int(logit(spoilt[5:6])[0] > 0)]
    np.testing.assert_allclose(others["margin"], expected.margin[others.index], rtol=1e-6)
    probability = 1 / (1 + np.exp(-logit(frame)))
    np.testing.assert_allclose(others["scores_0"], probability[others.index], atol=1e-6)


def test_even_all_rows_may_be_uncovered(guard, linear, tmp_path):
    np.save(tmp_path / "x.npy", np.full((3, 12), np.nan))
    code, out, _ = guard("score", linear.bundle, tmp_path / "x.npy", "--json")
    found = json.loads(out)
    assert (code, found["uncovered_rows"], found["reason"]) == (0, 3, ["missing_value"] * 3)
