"""Calibrating on rows that are only attacked at eps, and the advice to do so."""

import json

import numpy as np
import pytest

from calibration.config import CalibrateSettings
from calibration.inputs.problem import load_problem
from calibration.margins.attacks.pgd import attack_at_eps
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.work import working
from calibration.workflows.forecast import forecast
from guard import Guard, GuardError
from support.graphs import exact_margin, random_rows, relu_model, save

pytestmark = pytest.mark.slow


def test_it_keeps_the_promise_says_what_it_skipped_and_serves_no_other_eps(guard, linear, tmp_path):
    out = tmp_path / "b"
    code, said, _ = guard(
        "calibrate", linear.model, linear.data, "--eps", linear.eps, "--only-eps", "-o", out
    )
    assert code == 0
    for text in (said, (out / "report.html").read_text()):
        assert "Brittle here means brittle to a short PGD" in " ".join(text.split())
    report = json.loads((out / "report.json").read_text())
    assert (report["eps_range"], report["clever"], report["evasion"]) == (None, None, None)
    assert report["triage"]["skipped_rows"] > report["rows"] / 2

    stored, x = np.load(out / "margins.npz"), np.load(linear.data)["x"]
    exact = exact_margin(linear.weight, linear.bias, x)
    assert (stored["upper_bound"] <= linear.eps).tolist() == (exact <= linear.eps).tolist()
    assert (stored["lower_bound"] <= exact).all()

    assert all(exact[each["row"]] < np.quantile(exact, 0.01) for each in report["examples"])
    drawn = np.array(report["curves"]["score_against_margin"]["x"])
    np.testing.assert_allclose(np.quantile(drawn, [0.1, 0.5]), np.quantile(exact, [0.1, 0.5]), 0.3)

    unseen = random_rows(20_000, seed=7)
    brittle = exact_margin(linear.weight, linear.bias, unseen) <= linear.eps
    flagged, by_full = (Guard.load(each).predict(unseen).brittle for each in (out, linear.bundle))
    assert flagged[brittle].mean() >= 0.95
    assert flagged[~brittle].mean() <= 1.5 * by_full[~brittle].mean() + 0.002
    with pytest.raises(GuardError, match="--only-eps, and holds only eps"):
        Guard.load(out).predict(unseen[:1], eps=0.05)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_pgd_confirms_rows_at_an_eps_near_the_rounding_of_their_values(linear, norm):
    """ImageNet models flip under a hundredth of a pixel level, where float32 has few steps."""
    x, eps = random_rows(60), 1e-3
    problem = load_problem(linear.model, x + np.float32(300), mean=300)
    logits = np.sort(linear.logits(x))
    rivals = linear.logits(x).argsort()[:, -2:]
    toward = (linear.weight[:, rivals[:, 0]] - linear.weight[:, rivals[:, 1]]).T
    share = (logits[:, -1] - logits[:, -2]) / (toward**2).sum(1)
    near = np.float32(x + toward * (share[:, None] - 1e-4 / np.abs(toward).sum(1, keepdims=True)))
    brittle = exact_margin(linear.weight, linear.bias, near, norm) < eps / 2
    threat = ThreatModel.of(norm, problem.preprocessing)
    pgd = attack_at_eps(problem.classifier, near + np.float32(300), threat, eps, 1.5, (2.5,))
    assert brittle.sum() > 40
    assert (pgd.distance[brittle] <= eps).all()


def test_the_reports_two_costly_checks_can_be_left_out(guard, linear, tmp_path):
    job = ["calibrate", linear.bundle, linear.data, "--limit", 390, "--json", "-o", tmp_path / "b"]
    for flag, kept, gone in (
        ("--no-clever", "evasion", "clever"),
        ("--no-adaptive-attack", "clever", "evasion"),
    ):
        report = json.loads(guard(*job, flag)[1])
        assert (report[kept] is None, report[gone] is None) == (False, True)


def test_only_a_long_run_gets_both_estimates(tmp_path):
    problem = load_problem(save(relu_model(), tmp_path), random_rows(500))
    threat, settings = (
        ThreatModel.of("linf", problem.preprocessing),
        CalibrateSettings(0.05, "linf", "standard"),
    )
    with working(problem) as work:
        found = forecast(work, threat, settings, least_seconds=0)
    assert found.rows == 500 - 24
    assert "With --only-eps it would take about" in str(found)
    with working(problem) as work:
        assert forecast(work, threat, settings, least_seconds=np.inf) is None
