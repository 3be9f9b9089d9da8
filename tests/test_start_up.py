"""What a command imports. Each large library costs it a second or so, before any work."""

import sys

import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier

from support.native import applicants, lgb, xgb
from support.running import succeed

# It runs as the `guard` command does, and lists the modules last.
COMMAND = """
import atexit, sys
from guard.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Trees as ONNX and as each library's own file, and rows for them."""
    folder = tmp_path_factory.mktemp("trees")
    frame, risk = applicants(300)
    frame, bad = frame[["net income", "balance"]].fillna(50).astype("float32"), risk > 0
    frame.assign(bad=bad.astype(int)).to_csv(folder / "rows.csv", index=False)
    trees = GradientBoostingClassifier(n_estimators=5).fit(frame.to_numpy(), bad.astype(int))
    (folder / "trees.onnx").write_bytes(to_onnx(trees, frame.to_numpy()).SerializeToString())
    xgb().fit(frame, bad).save_model(folder / "trees.json")
    lgb().fit(frame, bad).booster_.save_model(folder / "trees.txt")
    return folder


def imported_by(folder, command, model, *flags):
    arguments = [command, model, "rows.csv", "--label-column=bad", *flags]
    output = succeed(sys.executable, "-c", COMMAND, *arguments, cwd=folder)
    modules = set(output.splitlines()[-1].split())
    assert "onnxruntime" in modules
    return modules


@pytest.mark.parametrize("model", ["trees.onnx", "trees.json", "trees.txt"])
def test_verifying_trees_loads_no_torch_and_no_scikit_learn(folder, model):
    modules = imported_by(folder, "verify", model, "--scale=std", "--eps=0.1", "-o", "rows.npz")
    assert not modules & {"torch", "sklearn", "scipy.stats", "matplotlib"}


def test_the_other_commands_on_trees_load_no_torch(folder):
    for line in (
        "margins trees.json --save-examples -o margins.npz",
        "robust-accuracy trees.json --eps=1",
        "calibrate trees.json --eps=1 -o bundle",
    ):
        assert "torch" not in imported_by(folder, *line.split()), line


def test_a_program_that_opens_a_boosters_file_keeps_the_librarys_estimators(folder):
    program = """
import calibration
calibration.verify("trees.json", "rows.csv", label_column="bad", eps=1)
import sklearn.base, xgboost
print(issubclass(xgboost.XGBClassifier, sklearn.base.BaseEstimator))
"""
    assert succeed(sys.executable, "-c", program, cwd=folder).strip() == "True"
