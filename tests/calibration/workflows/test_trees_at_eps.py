"""Calibrating a tree model at one eps, against the whole margins of a full calibration."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import kendalltau

import calibration
from calibration.config import CalibrateSettings
from calibration.inputs.problem import load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running import local, trees_at_eps
from calibration.running.work import working
from calibration.workflows.forecast import forecast
from guard import Guard, GuardError
from support.forests import random_forest
from support.graphs import save
from support.measuring import margins

pytestmark = pytest.mark.slow

EPS = 0.02
X = np.float32(np.random.default_rng(1).uniform(1, 2, (700, 6)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    forest = random_forest(np.random.default_rng(3), features=6, outputs=3, trees=20, depth=3)
    return save(forest, tmp_path_factory.mktemp("forest"))


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return calibration.calibrate(model, X, eps=EPS, out=tmp_path_factory.mktemp("whole") / "b")


@pytest.fixture(scope="module")
def margin(whole):
    return np.load(whole.path / "margins.npz")["margin"]


@pytest.fixture(scope="module")
def at_eps(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("at_eps") / "b"
    return calibration.calibrate(model, X, eps=EPS, only_eps=True, out=out)


def test_it_flags_the_brittle_rows_at_any_eps(at_eps, margin):
    assert 100 < (margin <= EPS).sum() < 600
    assert at_eps.report.brittle_ratio == (margin <= EPS).mean()
    guard = Guard.load(at_eps.path)
    for eps in (EPS, 3 * EPS):
        verdicts = guard.predict(X, eps=eps)
        np.testing.assert_array_equal(verdicts.brittle, margin <= eps)
        np.testing.assert_array_equal(verdicts.margin <= np.float32(eps), margin <= eps)


def test_its_margin_file_holds_true_bounds(at_eps, margin):
    file = np.load(at_eps.path / "margins.npz")
    assert ((file["lower_bound"] <= margin) & (margin <= file["upper_bound"])).all()
    np.testing.assert_array_equal(file["estimate"] <= np.float32(EPS), margin <= EPS)


def test_its_report_gives_no_figure_that_needs_margins(at_eps, whole):
    report = json.loads((at_eps.path / "report.json").read_text())
    assert (report["has_margins"], report["median_margin"], report["unbroken_rows"]) == (
        False,
        None,
        0,
    )
    taus = {name: each["kendall_tau"] for name, each in report["scorers"].items()}
    assert taus == {"logit": None, "verified": None}
    assert report["curves"]["robust_against_eps"]["x"] == []
    assert len(report["examples"]) == 6
    for page, result in (("without", at_eps), ("with", whole)):
        text = (result.path / "report.html").read_text()
        assert ("The median margin is" in text) == ("How robust is" in text) == (page == "with")


def test_a_gate_on_tau_gets_the_margins_that_it_needs(model, whole):
    report = calibration.calibrate(model, X, eps=EPS, only_eps=True, gates={"min_tau": 0}).report
    assert report.gates[0].value == whole.report.scorers["verified"].kendall_tau > 0


@pytest.mark.parametrize("share", [0.05, 0.6])
def test_flag_share_chooses_the_eps_that_whole_margins_give(model, margin, share):
    report = calibration.calibrate(model, X, flag_share=share, only_eps=True).report
    assert report.eps == np.sort(margin)[int(share * len(X)) - 1]
    assert report.flagged_ratio == int(share * len(X)) / len(X)


def test_an_estimated_flag_keeps_its_promise_and_serves_no_other_eps(model, margin, tmp_path):
    calibration.calibrate(model, X, eps=EPS, only_eps=True, scorer="logit", out=tmp_path / "b")
    guard = Guard.load(tmp_path / "b")
    assert 0.95 <= guard.predict(X).brittle[margin <= EPS].mean() < 1
    with pytest.raises(GuardError, match="--only-eps"):
        guard.predict(X, eps=2 * EPS)


def test_compare_judges_both_bundles_at_eps(at_eps, whole, margin):
    found = calibration.compare(whole.path, at_eps.path, X, only_eps=True)
    assert found.brittle.old_ratio == found.brittle.new_ratio == (margin <= EPS).mean()
    assert found.new.median_margin is None


def test_a_proven_flag_learns_no_score(model, whole):
    assert (set(whole.report.scorers), whole.report.guarantee.rows) == ({"logit", "verified"}, 700)
    wider = {"eps": 3 * EPS, "report_examples": 0}
    assert "pseudo" not in calibration.calibrate(model, X, **wider).report.scorers
    assert "pseudo" in calibration.calibrate(model, X, scorer="pseudo", **wider).report.scorers


def test_a_long_calibration_is_told_what_the_flag_would_save(model):
    problem = load_problem(model, X)
    threat, settings = ThreatModel.of("linf", problem.preprocessing), CalibrateSettings(EPS)
    with working(problem) as work:
        found = forecast(work, threat, settings, least_seconds=0)
    assert found.rows == len(X)
    assert "and the report would have no margins" in str(found)


@pytest.fixture
def few_whole_margins(monkeypatch):
    monkeypatch.setattr(trees_at_eps, "ROWS_TIMES_LEAVES", 0)


def test_many_rows_get_verdicts_and_a_sample_gets_whole_margins(
    model, margin, few_whole_margins, tmp_path
):
    labels = (np.arange(len(X)) % 3).astype(int)
    options = {"eps": EPS, "accept": ["accuracy"]}
    sampled = calibration.calibrate(model, (X, labels), out=tmp_path / "b", **options)
    report, file = sampled.report, np.load(tmp_path / "b/margins.npz")
    exact = file["lower_bound"] == file["upper_bound"]
    assert report.sampled_margin_rows == exact.sum() == trees_at_eps.FEWEST_SAMPLED
    assert "300 random rows" in str(sampled)
    np.testing.assert_array_equal(file["margin"][exact], margin[exact])

    # What the promise and the gates rest on is still of all rows.
    assert report.brittle_ratio == (margin <= EPS).mean()
    assert report.robust_accuracy == ((margin > EPS) & (file["prediction"] == labels)).mean()
    verdicts = Guard.load(sampled.path).predict(X)
    np.testing.assert_array_equal(verdicts.brittle, margin <= EPS)

    some = exact & np.isfinite(margin)
    assert report.median_margin == pytest.approx(np.median(margin[some]))
    tau = kendalltau(verdicts.margin[some], margin[some]).statistic
    assert report.scorers["verified"].kendall_tau == pytest.approx(tau, abs=1e-3)


def test_a_gate_on_tau_gets_every_rows_margin(model, margin, few_whole_margins):
    report = calibration.calibrate(model, X, eps=EPS, gates={"min_tau": 0.01}).report
    assert (report.sampled_margin_rows, report.exact_margin_rows) == (None, len(X))


def test_a_share_gets_its_eps_from_all_rows_though_margins_are_sampled(
    model, margin, few_whole_margins
):
    report = calibration.calibrate(model, X, flag_share=0.2).report
    assert report.sampled_margin_rows == trees_at_eps.FEWEST_SAMPLED
    assert (margin <= report.eps).mean() == pytest.approx(0.2, abs=0.005)


def test_a_comparison_of_many_rows_judges_all_and_samples_margins(
    whole, margin, few_whole_margins, tmp_path
):
    found = calibration.compare(whole.path, whole.path, X, report=tmp_path / "page.html")
    assert found.brittle.old_ratio == found.brittle.new_ratio == (margin <= EPS).mean()
    np.testing.assert_array_equal(found.table["old_margin"], found.table["new_margin"])
    exact = (found.table["old_margin"] == margin) & np.isfinite(margin)
    assert 250 < exact.sum() <= trees_at_eps.FEWEST_SAMPLED
    assert found.old.median_margin == pytest.approx(np.median(margin[exact]))


def test_a_long_search_goes_to_processes_and_gives_the_same_margins(model, margin, monkeypatch):
    started, real = [], local.map_in_processes
    monkeypatch.setattr(local, "SECONDS_BEFORE_PROCESSES", 0)
    monkeypatch.setattr(local, "allowed_cores", lambda: 2)
    monkeypatch.setattr(local, "map_in_processes", lambda *a: started.append(a[-1]) or real(*a))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        np.testing.assert_array_equal(margins(model, X)["margin"], margin)
    finally:
        torch.set_num_threads(before)
    assert started == [2]
