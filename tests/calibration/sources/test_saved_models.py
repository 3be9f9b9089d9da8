"""MLflow's folders, pickles and skops files as MODEL."""

import json
import pickle
import sys

import numpy as np
import pytest
import skops.io
import yaml
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from calibration.inputs.problem import load_problem
from guard import GuardError
from support.native import applicants, lgb, xgb

FRAME, RISK = applicants(200)
NUMBERS, BAD = FRAME[["net income", "balance"]].fillna(50), (RISK > 0).astype(int)
SHUFFLED = NUMBERS.assign(note="x").iloc[:, ::-1]


def as_mlflow(folder, flavour, file):
    """With the keys that MLflow 3 writes."""
    inputs = [{"type": "double", "name": name, "required": True} for name in NUMBERS]
    own = {"pickled_model" if flavour == "sklearn" else "data": file, "code": None}
    described = {
        "flavors": {"python_function": {"loader_module": f"mlflow.{flavour}"}, flavour: own},
        "signature": {"inputs": json.dumps(inputs), "outputs": None, "params": None},
    }
    (folder / "MLmodel").write_text(yaml.safe_dump(described))
    return folder


def write_onnx(model, path):
    path.write_bytes(to_onnx(model, np.zeros((1, 2), np.float32)).SerializeToString())


@pytest.mark.parametrize(
    ("flavour", "file", "make", "write"),
    [
        ("xgboost", "model.ubj", xgb, lambda model, path: model.save_model(path)),
        ("lightgbm", "model.lgb", lgb, lambda model, path: model.booster_.save_model(path)),
        ("lightgbm", "model.skops", lgb, skops.io.dump),
        ("sklearn", "model.skops", LogisticRegression, skops.io.dump),
        ("onnx", "model.onnx", LogisticRegression, write_onnx),
    ],
)
def test_a_signature_names_the_columns_of_a_model_that_has_no_names(
    flavour, file, make, write, tmp_path, caplog
):
    model = make().fit(NUMBERS.to_numpy(), BAD)
    write(model, tmp_path / file)
    problem = load_problem(as_mlflow(tmp_path, flavour, file), SHUFFLED)
    np.testing.assert_array_equal(problem.prediction, model.predict(NUMBERS.to_numpy()))
    assert "does not name its features" not in caplog.text


def test_a_path_in_a_folder_must_stay_in_it(tmp_path):
    xgb().fit(NUMBERS, BAD).save_model(outside := tmp_path / "model.json")
    (folder := tmp_path / "folder").mkdir()
    (folder / "link.json").symlink_to(outside)
    for file in ("../model.json", str(outside), "link.json", "absent.json", None):
        with pytest.raises(GuardError, match="no file inside that folder"):
            load_problem(as_mlflow(folder, "xgboost", file), NUMBERS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("flavors: {keras: {}}", "has the flavours"), ("flavors: [", "cannot read"), ("7", "cannot")],
)
def test_another_flavour_or_a_damaged_description_is_refused(text, cause, tmp_path):
    (tmp_path / "MLmodel").write_text(text)
    with pytest.raises(GuardError, match=cause):
        load_problem(tmp_path, NUMBERS)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).mkdir, (self.path,)


def test_a_pickle_is_loaded_only_if_it_is_trusted(tmp_path):
    path = tmp_path / "model.pkl"
    path.write_bytes(pickle.dumps(MakesAFolder(trace := tmp_path / "loaded")))
    for model in (path, as_mlflow(tmp_path, "lightgbm", path.name)):
        with pytest.raises(GuardError, match="--trust-model"):
            load_problem(model, NUMBERS)
    assert not trace.exists()
    with pytest.raises(GuardError, match="holds a 'NoneType'"):
        load_problem(path, NUMBERS, trust_model=True)
    assert trace.exists()

    path.write_bytes(pickle.dumps(model := lgb().fit(FRAME, BAD)))
    problem = load_problem(tmp_path, FRAME, trust_model=True)
    np.testing.assert_array_equal(problem.prediction, model.predict(FRAME))


def unchanged(rows):
    return rows


def test_a_skops_file_that_names_other_code_needs_trust_too(tmp_path):
    model = make_pipeline(FunctionTransformer(unchanged), LogisticRegression()).fit(NUMBERS, BAD)
    skops.io.dump(model, tmp_path / "model.skops")
    with pytest.raises(GuardError, match=r"unchanged.*--trust-model"):
        load_problem(tmp_path / "model.skops", NUMBERS)


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    xgb().fit(NUMBERS, BAD).save_model(tmp_path / "model.json")
    monkeypatch.setitem(sys.modules, "xgboost", None)
    monkeypatch.delitem(sys.modules, "calibration.sources.native.from_xgboost", raising=False)
    with pytest.raises(GuardError, match=r"xgboost is not installed.*\[boosters\]"):
        load_problem(tmp_path / "model.json", NUMBERS)
