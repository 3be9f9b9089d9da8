import json
import shutil

import pytest

import calibration
from guard import Guard, GuardError
from support.graphs import random_rows

LOOSE = {
    "--max-false-positive-rate": 0.5,
    "--max-flagged-ratio": 0.9,
    "--max-brittle-ratio": 0.9,
    "--min-tau": 0.5,
    "--min-robust-accuracy": "1/10",
}


@pytest.fixture
def calibrate(guard, linear, tmp_path):
    out = shutil.copytree(linear.bundle, tmp_path / "b")

    def run(limits):
        flags = [f"{flag}={limit}" for flag, limit in limits.items()]
        arguments = [linear.model, linear.data, "--eps=0.06", "--scorer=logit", "-o", out]
        return guard("calibrate", *arguments, *flags, "--json")

    return run


def test_gates_that_hold_exit_with_0_and_are_on_record(calibrate):
    code, out, _ = calibrate(LOOSE)
    report = json.loads(out)
    assert code == 0
    assert [gate["value"] for gate in report["gates"] if gate["passed"]] == [
        *(report[key] for key in ("false_positive_rate", "flagged_ratio", "brittle_ratio")),
        report["scorers"]["logit"]["kendall_tau"],
        report["robust_accuracy"],
    ]


def test_a_failed_gate_exits_with_1_and_still_leaves_the_bundle(calibrate, tmp_path):
    code, out, errors = calibrate(LOOSE | {"--max-false-positive-rate": 0, "--min-tau": 0.99})
    assert code == 1
    assert [gate["passed"] for gate in json.loads(out)["gates"]] == [False, True, True, False, True]
    assert "--max-false-positive-rate 0 failed" in errors
    assert "--min-tau 0.99 failed" in errors
    assert "failed a gate" in (tmp_path / "b/report.html").read_text()
    assert len(Guard.load(tmp_path / "b").predict(random_rows(2))) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gates": {"max_false_positive_rate": 5}}, "--max-false-positive-rate is 5; give"),
        ({"gates": {"max_fpr": 0.1}}, "no gate 'max_fpr'"),
        ({"gates": {"min_robust_accuracy": 0.5}}, "needs labels"),
        ({"budget": 0.5}, "--budget is 0.5"),
        ({"report_examples": -1}, "--report-examples is -1"),
        ({"scorer": "cascade"}, "--scorer cascade needs 400"),
    ],
)
def test_settings_that_cannot_work_are_refused(linear, options, cause):
    with pytest.raises(GuardError, match=cause):
        calibration.calibrate(linear.model, random_rows(300), eps=0.1, **options)
