import shutil

import pytest

from calibration.inputs.problem import load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running import provenance
from calibration.running.code_version import code_version
from calibration.running.tasks import Attack
from support.graphs import random_rows, relu_model, save
from support.outside import ROOT


def installed(folder):
    caches = shutil.ignore_patterns("__pycache__")
    names = ("calibration", "guard")
    return tuple(shutil.copytree(ROOT / name, folder / name, ignore=caches) for name in names)


@pytest.mark.parametrize(
    "fixed", ["calibration/margins/criterion.py", "guard/verification/perturbations.py"]
)
def test_any_change_of_the_code_is_a_new_version_and_a_move_is_not(tmp_path, fixed):
    assert code_version(installed(tmp_path / "moved")) == code_version()
    packages = installed(tmp_path)
    (tmp_path / fixed).write_text((tmp_path / fixed).read_text() + "TOLERANCE = 0\n")
    assert code_version(packages) != code_version()


def test_results_of_another_version_have_another_key(tmp_path, monkeypatch):
    keys = provenance.Provenance(
        load_problem(save(relu_model(), tmp_path), random_rows(4)).imported
    )
    task = Attack(ThreatModel("linf"), "fast", 0, examples=False)
    before = keys.key(task)
    monkeypatch.setattr(provenance, "code_version", lambda: "after a fix")
    assert keys.key(task) != before
