"""`make gpu-check`: its comparisons can fail, and it stops without a GPU."""

import numpy as np
import pytest
import torch

import gpu_check
from gpu_check import Calibration, compare_answers, compare_calibrations, passes
from guard import GuardError

RNG = np.random.default_rng(0)
MARGIN, LOGITS = RNG.uniform(0.01, 0.2, 400), RNG.normal(size=(400, 10)).astype(np.float32)
REPORT = {"gradients": "exact", "brittle_ratio": 0.3, "flagged_ratio": 0.35}
ANSWERS = {
    "logits": LOGITS,
    "prediction": LOGITS.argmax(1),
    "margin": MARGIN,
    "brittle": MARGIN < 0.08,
    "uncovered": np.zeros(400, bool),
}


def failed(checks):
    return [check.name for check in checks if not check.passed]


def test_the_rounding_of_float32_passes():
    nearly = ANSWERS | {"logits": LOGITS * (1 + 1e-6), "margin": MARGIN * (1 + 1e-4)}
    assert passes(compare_answers(ANSWERS, nearly))
    odd = np.r_[2 * MARGIN[0], MARGIN[1:]]
    assert passes(compare_calibrations(Calibration(REPORT, MARGIN), Calibration(REPORT, odd)))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("logits", LOGITS.astype(np.float16)),  # It has TF32's ten bits.
        ("logits", np.r_[LOGITS[:-1], np.full((1, 10), np.nan)]),
        ("logits", LOGITS[[1, 0, *range(2, 400)]]),
        ("margin", MARGIN * 1.02),
        ("prediction", np.roll(ANSWERS["prediction"], 1)),
        ("brittle", MARGIN < 0.07),
        ("uncovered", np.ones(400, bool)),
    ],
)
def test_a_wrong_answer_fails(name, wrong):
    (only,) = failed(compare_answers(ANSWERS, ANSWERS | {name: wrong}))
    assert name.rstrip("s") in only


@pytest.mark.parametrize(
    ("name", "report", "margin"),
    [
        ("margins", {}, MARGIN * 1.05),
        ("margins", {}, np.where(MARGIN < 0.05, np.nan, MARGIN)),
        ("gradients", {"gradients": "stand-in"}, MARGIN),
        ("brittle_ratio", {"brittle_ratio": 0.25}, MARGIN),
        ("flagged_ratio", {"flagged_ratio": 0.4}, MARGIN),
    ],
)
def test_a_weaker_calibration_fails(name, report, margin):
    other = Calibration(REPORT | report, margin)
    (only,) = failed(compare_calibrations(Calibration(REPORT, MARGIN), other))
    assert name in only


def differing(*_):
    yield from compare_answers(ANSWERS, ANSWERS | {"logits": -LOGITS})


def stopping(*_):
    yield from compare_answers(ANSWERS, ANSWERS)
    raise GuardError("the server stopped")


@pytest.mark.parametrize("checks", [differing, stopping])
def test_one_failure_fails_the_command(checks, monkeypatch, capsys):
    monkeypatch.setattr(gpu_check, "run_checks", checks)
    assert gpu_check.main(["--device", "cpu"]) == 1
    printed = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("  FAIL") for line in printed) == 2  # One for each network.
    assert printed[-1].startswith("FAILED")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_stops_without_a_gpu(capsys):
    assert gpu_check.main([]) == 2
    assert "Nothing was checked: --device is cuda, but" in capsys.readouterr().err


@pytest.mark.release
def test_it_passes_with_the_cpu_on_both_sides(capsys):
    assert gpu_check.main(["--device", "cpu"]) == 0
    assert "says nothing of a GPU" in capsys.readouterr().out
