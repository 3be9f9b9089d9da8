import json
import re
import shutil

import numpy as np
import pytest
from onnx.helper import make_node
from scipy.stats import binomtest

import calibration
from calibration.running import tasks
from calibration.scorers.candidates import Learner
from calibration.workflows import fit
from guard import Guard, GuardError
from support.graphs import exact_margin, linear_model, make_model, random_rows, run_onnx, save


@pytest.fixture
def attacked(monkeypatch):
    """The sizes of the batches that reach the attack."""
    sizes, real = [], tasks.confirmed_margins

    def counting(classifier, x, *settings):
        sizes.append(len(x))
        return real(classifier, x, *settings)

    monkeypatch.setattr(tasks, "confirmed_margins", counting)
    return sizes


def test_whole_calibrations_miss_the_promise_no_more_often_than_allowed(
    linear, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "calibration.workflows.fit._CLEVER_ROWS", 1
    )  # For time; it sets no threshold.
    x = random_rows(50_000, seed=7)
    brittle = x[exact_margin(linear.weight, linear.bias, x) <= linear.eps]
    misses = 0
    for seed in range(10):
        sample = random_rows(1500, seed=100 + seed)
        result = calibration.calibrate(linear.model, sample, eps=linear.eps, scorer="pseudo")
        result.save(tmp_path / "b")
        misses += Guard.load(tmp_path / "b").predict(brittle).brittle.mean() < 0.95
    assert binomtest(int(misses), 10, 0.05, alternative="greater").pvalue > 0.01


def test_the_report_foretells_unseen_rows(linear):
    x = random_rows(50_000, seed=7)
    brittle = exact_margin(linear.weight, linear.bias, x) <= linear.eps
    verdicts = Guard.load(linear.bundle).predict(x)
    report = json.loads((linear.bundle / "report.json").read_text())

    assert report["scorer"] == "pseudo"
    assert verdicts.brittle[brittle].mean() == pytest.approx(report["recall"], abs=0.04)
    assert verdicts.brittle[~brittle].mean() <= 0.03
    assert verdicts.brittle.mean() == pytest.approx(report["flagged_ratio"], abs=0.03)
    assert brittle.mean() == pytest.approx(report["brittle_ratio"], abs=0.03)
    assert verdicts.risk.mean() == pytest.approx(brittle.mean(), abs=0.01)
    assert report["clever"]["median_ratio"] == pytest.approx(1, abs=1e-3)


def test_the_threshold_comes_from_served_scores_of_rows_that_fitted_nothing(
    linear, tmp_path, monkeypatch
):
    seen = set()

    def spy(lessons, *rest):
        seen.update(lessons.margin.tolist())
        return Learner(lessons, *rest)

    monkeypatch.setattr(fit, "Learner", spy)
    result = calibration.calibrate(linear.model, linear.data, eps=linear.eps, out=tmp_path / "b")

    held_out = np.load(tmp_path / "b/held_out.npz")
    assert len(seen) > 700
    assert seen.isdisjoint(held_out["margin"].tolist())
    served = Guard.load(tmp_path / "b").predict(np.load(linear.data)["x"][held_out["row"]]).margin
    np.testing.assert_allclose(held_out["score"], served, rtol=1e-5)
    assert (
        np.abs(served[held_out["margin"] <= linear.eps] / result.report.threshold - 1).min() < 2e-4
    )


def test_the_same_seed_gives_the_same_bundle_whatever_the_labels(linear, tmp_path):
    calibration.calibrate(linear.model, np.load(linear.data)["x"], eps=linear.eps).save(
        tmp_path / "b"
    )
    for name in ("manifest.json", "model.onnx", "scorer.onnx"):
        assert (tmp_path / "b" / name).read_bytes() == (linear.bundle / name).read_bytes()


def test_too_few_brittle_rows_says_how_many_and_keeps_the_margins(linear, tmp_path, attacked):
    settings = {"eps": linear.eps, "out": tmp_path / "b"}
    with pytest.raises(GuardError, match=r"only \d+ of 120 rows are brittle") as refusal:
        calibration.calibrate(linear.model, linear.data, limit=120, **settings)
    kept = tmp_path / "b.kept-margins.npz"
    assert str(kept) in str(refusal.value)
    assert list(tmp_path.iterdir()) == [kept]
    exact = exact_margin(linear.weight, linear.bias, np.load(linear.data)["x"][:120])
    np.testing.assert_allclose(np.load(kept)["margin"], exact, atol=1e-3)

    rows = int(re.search(r"give about (\d+) rows", str(refusal.value))[1])
    assert 59 <= rows * np.mean(exact <= linear.eps) <= 90
    calibration.calibrate(linear.model, linear.data, limit=rows, **settings)
    assert sum(attacked) == rows
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def test_the_eps_that_a_refusal_suggests_works(linear):
    with pytest.raises(GuardError, match="raise --eps") as refusal:
        calibration.calibrate(linear.model, linear.data, eps=1e-9, limit=200)
    eps = float(re.search(r"raise --eps to ([\d.]+)", str(refusal.value))[1])
    report = calibration.calibrate(linear.model, linear.data, eps=eps, limit=200).report
    assert 59 <= report.guarantee.brittle_rows <= 62


@pytest.mark.parametrize(
    ("change", "rows_attacked"),
    [
        ({}, 0),
        ({"seed": 5}, 0),
        ({"norm": "l2"}, 300),
        ({"std": 0.5}, 300),
        ({"effort": "fast"}, 300),
    ],
)
def test_margins_are_reused_only_where_they_still_hold(
    linear, tmp_path, attacked, change, rows_attacked
):
    out = shutil.copytree(linear.bundle, tmp_path / "b")
    calibration.calibrate(linear.model, linear.data, eps=0.2, limit=300, out=out, **change)
    assert sum(attacked) == rows_attacked


@pytest.mark.parametrize("change", [{"eps": 0.1}, {"recall": 0.9}, {"scorer": "logit"}])
def test_another_promise_measures_nothing_again(linear, tmp_path, monkeypatch, change):
    out = shutil.copytree(linear.bundle, tmp_path / "b")
    for name in ("confirmed_margins", "searched_margins", "clever"):
        monkeypatch.setattr(tasks, name, lambda *_: pytest.fail("it measured again"))
    calibration.calibrate(linear.model, linear.data, out=out, **{"eps": linear.eps} | change)
    assert (out / "manifest.json").read_bytes() != (linear.bundle / "manifest.json").read_bytes()
    assert (out / "margins.npz").read_bytes() == (linear.bundle / "margins.npz").read_bytes()


def test_margins_of_other_weights_are_not_reused(linear, tmp_path, attacked):
    out = shutil.copytree(linear.bundle, tmp_path / "b")
    model = save(linear_model(linear.weight, linear.bias + 0.01, batch=1), tmp_path)
    calibration.calibrate(model, linear.data, eps=0.2, limit=300, out=out)
    assert sum(attacked) == 300


def test_a_softmax_model_keeps_its_output(linear, tmp_path):
    model, x = linear_model(linear.weight, linear.bias, "Softmax"), random_rows(300)
    calibration.calibrate(save(model, tmp_path), x, eps=0.1, out=tmp_path / "b")
    verdicts = Guard.load(tmp_path / "b").predict(x)
    assert list(verdicts.outputs) == ["y"]
    np.testing.assert_allclose(verdicts.outputs["y"], run_onnx(model, x), atol=1e-6)
    top = np.sort(x @ linear.weight + linear.bias)
    np.testing.assert_allclose(verdicts.logit_margin, top[:, -1] - top[:, -2], atol=1e-4)


def test_rows_without_a_margin_count_as_brittle_up_to_a_limit(tmp_path):
    nodes = [make_node("Relu", ["x"], ["z"]), make_node("Sub", ["z", "one"], ["y"])]
    model = save(make_model(nodes, ["N", 1], ["N", 1], one=1.0), tmp_path)
    x = np.linspace(0.005, 1.995, 200, dtype=np.float32)[:, None]

    x[:4] -= 1
    result = calibration.calibrate(model, x, eps=0.5)
    assert (result.report.not_found_rows, result.report.guarantee.brittle_rows) == (4, 104)
    assert "counted as brittle" in " ".join(str(result).split())

    x[4:11] -= 1
    with pytest.raises(GuardError, match="no example for 11 of 200 rows"):
        calibration.calibrate(model, x, eps=0.5)


def test_accuracy_near_chance_gets_a_warning(linear, caplog):
    data = (random_rows(300), np.arange(300) % 5)
    result = calibration.calibrate(linear.model, data, eps=0.1)
    assert "near chance" in caplog.text
    assert "near chance" in result.report.warnings[0]
