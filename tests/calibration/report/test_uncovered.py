"""The stated share of uncovered rows is that of traffic, not of the sample that set the rules."""

import numpy as np
import pytest

import calibration
from calibration.data.dataset import Dataset
from calibration.data.stored import StoredRows
from calibration.report.text import summary
from calibration.report.uncovered import uncovered_share
from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from support.bundles import PLAIN
from support.graphs import linear_model, save


def estimated(x, *table):
    x, names = np.float32(x), tuple(f"column {chr(97 + n)}" for n in range(len(table)))
    dataset = Dataset(StoredRows.of(x), np.arange(len(x)), None, -np.inf, np.inf, columns=names)
    preprocessing = Preprocessing((len(table),), (0,), (1,), 0, None, columns=names, table=table)
    return uncovered_share(preprocessing, dataset)


def category(values):
    seen = tuple(np.unique(values).astype(float).tolist())
    return Column(categories=seen, seen=seen)


@pytest.mark.parametrize(
    "weights",
    [np.ones(170), np.ones(500), 1 / np.arange(1, 200) ** 1.5, np.r_[900, np.full(40, 4)]],
    ids=["thrice each", "once each", "zipf", "rare tail"],
)
def test_the_bound_holds_for_the_categories_that_a_sample_lacks(weights):
    rng, shares, results = np.random.default_rng(0), weights / weights.sum(), []
    for _ in range(400):
        codes = rng.choice(len(shares), 500, p=shares)
        share, (_, high) = estimated(codes[:, None], category(codes))
        results.append((1 - shares[np.unique(codes)].sum(), share, high))
    true, share, high = np.array(results).T
    assert (true <= high).mean() >= 0.95
    assert share.mean() == pytest.approx(true.mean(), rel=0.1)


@pytest.mark.parametrize("odd", [np.nan, 0.5, -1, 2])
@pytest.mark.parametrize(("copies", "share"), [(1, 0.01), (2, 0)])
def test_a_row_counts_if_it_alone_kept_a_rule_from_being_learned(odd, copies, share):
    x = np.arange(100.0)[:, None] % 2
    x[:copies] = odd
    assert estimated(x, Column(has_missing=odd != odd))[0] == share


def test_a_category_that_the_bundle_does_not_cover_counts_however_often_it_occurs():
    assert estimated([[0]] * 97 + [[1]] * 3, category([0]))[0] == 0.03


@pytest.mark.slow
def test_the_report_states_it(tmp_path):
    rng = np.random.default_rng(0)
    x = np.float32(np.c_[rng.normal(size=400), np.r_[2:10, np.arange(392) % 2]])
    model = save(linear_model(np.float32([[1, -1], [0, 0]]), np.zeros(2)), tmp_path)
    threat = {"eps": 0.5, "categorical": {"1": 1}}
    report = calibration.calibrate(model, x, out=tmp_path / "b", **threat, **PLAIN).report
    assert report.uncovered_ratio == 8 / 400
    assert "GuardUncoveredRows" in summary(report)
