import json
import shutil
import signal
import subprocess

import pytest

import calibration
from guard import Guard, GuardError
from support.graphs import random_rows
from support.running import eventually, serving

pytestmark = pytest.mark.slow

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


def test_a_failed_gate_exits_with_1_and_still_leaves_the_bundle(calibrate, tmp_path, caplog):
    code, out, errors = calibrate(LOOSE | {"--max-false-positive-rate": 0, "--min-tau": 0.99})
    assert code == 1
    assert [gate["passed"] for gate in json.loads(out)["gates"]] == [False, True, True, False, True]
    assert "--max-false-positive-rate 0 failed" in errors
    assert "--min-tau 0.99 failed" in errors
    assert "failed a gate" in (tmp_path / "b/report.html").read_text()
    (tmp_path / "b/report.json").unlink()
    assert len(Guard.load(tmp_path / "b").predict(random_rows(2))) == 2
    assert "failed the gate --max-false-positive-rate and --min-tau" in caplog.text


def test_a_server_tells_of_a_failed_gate_at_each_load_until_it_is_mended(calibrate, tmp_path):
    calibrate({"--min-tau": 0.99})
    with serving(tmp_path / "b", stderr=subprocess.PIPE) as server:
        for reloads, (failed, limit) in enumerate([(1, 0.99), (1, 0.1)], start=1):
            assert server.metric("guard_calibration_failed_gates") == failed
            calibrate({"--min-tau": limit})
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda n=reloads: server.metric("guard_reloads_total") == n)
        assert server.metric("guard_calibration_failed_gates") == 0
        server.process.terminate()
        log = list(map(json.loads, server.process.stderr))
    warnings = [entry["message"] for entry in log if entry["level"] == "warning"]
    assert ["failed the gate --min-tau" in message for message in warnings] == [True, True]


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
