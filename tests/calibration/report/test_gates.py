import json
import shutil
import signal
import subprocess

import pytest

import calibration
from guard import Guard, GuardError
from guard.bundle.folder import read_manifest
from support.bundles import PLAIN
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


def test_a_failed_gate_exits_with_1_and_leaves_the_good_bundle(calibrate, linear, tmp_path, caplog):
    code, out, errors = calibrate(LOOSE | {"--max-false-positive-rate": 0, "--min-tau": 0.99})
    assert code == 1
    assert [gate["passed"] for gate in json.loads(out)["gates"]] == [False, True, True, False, True]
    assert "--max-false-positive-rate 0 failed" in errors
    assert "--min-tau 0.99 failed" in errors
    assert all(
        p.read_bytes() == (tmp_path / "b" / p.name).read_bytes() for p in linear.bundle.iterdir()
    )
    assert not (tmp_path / "b.report.html").exists()

    failed = tmp_path / "b.failed"
    assert str(failed) in errors
    assert "failed a gate" in (failed / "report.html").read_text()
    (failed / "report.json").unlink()
    assert len(Guard.load(failed).predict(random_rows(2))) == 2
    assert "failed the gate --max-false-positive-rate and --min-tau" in caplog.text


def test_saving_from_python_replaces_no_bundle_either(linear, tmp_path):
    gates = {"max_flagged_ratio": 0}
    result = calibration.calibrate(linear.model, random_rows(300), eps=0.2, gates=gates, **PLAIN)
    good = shutil.copytree(linear.bundle, tmp_path / "v7")
    (tmp_path / "current").symlink_to(good)
    assert result.save(tmp_path / "current") == result.path == tmp_path / "current.failed"
    assert read_manifest(good) == read_manifest(linear.bundle)
    assert result.save(tmp_path / "new") == tmp_path / "new"


def test_a_folder_in_the_way_of_a_failed_bundle_is_refused_first(calibrate, tmp_path):
    (tmp_path / "b.failed/notes").mkdir(parents=True)
    code, _, errors = calibrate(LOOSE)
    assert (code, "b.failed exists and is not a bundle" in errors) == (2, True)


def test_a_server_tells_of_a_failed_gate_until_it_is_mended(calibrate, tmp_path):
    shutil.rmtree(tmp_path / "b")
    calibrate({"--min-tau": 0.99})
    with serving(tmp_path / "b", stderr=subprocess.PIPE) as server:
        assert server.metric("guard_calibration_failed_gates") == 1
        calibrate({"--min-tau": 0.1})
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.metric("guard_reloads_total") == 1)
        assert server.metric("guard_calibration_failed_gates") == 0
        server.process.terminate()
        log = list(map(json.loads, server.process.stderr))
    warnings = [entry["message"] for entry in log if entry["level"] == "warning"]
    assert ["failed the gate --min-tau" in message for message in warnings] == [True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gates": {"max_false_positive_rate": 5}}, "--max-false-positive-rate is 5; give"),
        ({"gates": {"max_fpr": 0.1}}, "no gate 'max_fpr'"),
        ({"gates": {"min_robust_accuracy": 0.5}}, "needs labels"),
        ({"budget": 0.5}, "--budget is 0.5"),
        ({"report_examples": -1}, "--report-examples is -1"),
    ],
)
def test_settings_that_cannot_work_are_refused(linear, options, cause):
    with pytest.raises(GuardError, match=cause):
        calibration.calibrate(linear.model, random_rows(300), eps=0.1, **options)
