"""`guard tolerances`, whose file must be accepted as it is."""

import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest

from calibration.inputs.problem import load_problem
from support.graphs import linear_model, save
from support.outside import shared
from support.tables import applicants, scorecard

RNG = np.random.default_rng(0)


def written(guard, frame, folder, *flags):
    frame.to_csv(folder / "x.csv", index=False)
    assert guard("tolerances", folder / "x.csv", *flags, "-o", folder / "t.toml")[0] == 0
    return tomllib.loads((folder / "t.toml").read_text("utf-8"))


def accepted(frame, folder):
    weight = RNG.normal(size=(frame.shape[1], 2)) / frame.abs().max().to_numpy()[:, None].clip(1)
    model = save(linear_model(weight, np.zeros(2)), folder)
    return load_problem(model, folder / "x.csv", tolerances=folder / "t.toml").preprocessing


def test_odd_names_groups_and_formulas_are_written_and_accepted(guard, tmp_path):
    frame = pd.DataFrame(
        {
            'net "pay" [*]': RNG.uniform(1000, 9000, 80),
            "net*": RNG.uniform(1, 2, 80),
            "class": RNG.integers(100, 900, 80),
            "a.b # 🙂": 3,
        }
    )
    frame = frame.join(pd.get_dummies(RNG.choice(["a?", "b\\", "[c]"], 80), "job", dtype=int))
    frame["share"] = frame["class"] / frame['net "pay" [*]']
    file = written(guard, frame, tmp_path)
    assert file["columns"] == {
        'net "pay" [*]': 200,
        "net*": 0.02,
        "class": 20,
        "a.b # 🙂": "fixed",
        "job": "fixed",
    }
    stored = accepted(frame, tmp_path)
    assert stored.scale == (200, 0.02, 20, 0, 0, 0, 0, 0)
    assert stored.relations.derived == (("share", '`class` / `net "pay" [*]`'),)
    assert stored.relations.one_hot[0].labels == ("[c]", "a?", "b\\")


def test_text_like_an_id_is_commented_out(guard, tmp_path):
    frame = applicants(400).assign(plate=[f"N{n}X" for n in RNG.integers(0, 300, 400)])
    file = written(guard, frame, tmp_path)
    assert "plate" not in file["columns"]
    assert '# plate = "fixed"' in (tmp_path / "t.toml").read_text("utf-8")
    problem = load_problem(save(scorecard(), tmp_path), frame, tolerances=file)
    assert "plate" not in problem.preprocessing.columns


def test_no_amount_is_finer_than_its_column_is_recorded(guard, tmp_path):
    rain = np.r_[np.zeros(190), RNG.integers(1, 30, 8), 3, 4] / 100
    stars, price = RNG.integers(2, 11, 200) / 2, RNG.integers(20, 40, 200) * 100
    frame = pd.DataFrame({"rain": rain, "stars": stars, "price": price})
    assert written(guard, frame, tmp_path)["columns"] == {"rain": 0.01, "stars": 0.5, "price": 100}


def test_a_category_cannot_write_a_line_of_its_own(guard, tmp_path):
    frame = applicants(80).assign(y=RNG.integers(0, 2, 80))
    frame.loc[0, "home"] = 'x"\n[derived]\x7f\u2028'
    file = written(guard, frame, tmp_path, "--label-column", "y")
    assert file == {
        "columns": {"income": 0.05, "debt": 0.05, "kids": "fixed", "age": 1, "home": "fixed"}
    }
    model = save(scorecard(), tmp_path)
    assert load_problem(model, frame, tolerances=file).preprocessing.scale == (0.05, 0.05, 0, 1, 0)


def test_something_can_change_where_every_column_may_be_a_code(guard, tmp_path):
    frame = pd.DataFrame({"kids": RNG.integers(0, 4, 50), "has_car": RNG.integers(0, 2, 50)})
    assert written(guard, frame, tmp_path)["columns"] == {"kids": 1, "has_car": "any"}
    assert accepted(frame, tmp_path).scale == (1, 0)


def test_columns_whose_formula_cannot_be_written_stay_fixed(guard, tmp_path):
    frame = pd.DataFrame(RNG.normal(size=(50, 3)), columns=["a`", "b", "c"])
    frame["total"] = frame["a`"] + frame["b"]
    assert "derived" not in written(guard, frame, tmp_path)
    assert [bool(each) for each in accepted(frame, tmp_path).scale] == [False, False, True, False]


def test_a_stray_text_among_numbers_is_named(guard, tmp_path, caplog):
    frame = pd.DataFrame({"a": RNG.normal(size=40), "b": [*RNG.normal(size=39), "#REF!"]})
    assert written(guard, frame, tmp_path)["columns"]["b"] == "fixed"
    assert "'b' is written as fixed, since it has \"#REF!\"" in caplog.text


def test_an_edited_file_is_kept(guard, tmp_path):
    written(guard, applicants(40), tmp_path)
    data, out = tmp_path / "x.csv", tmp_path / "t.toml"
    assert guard("tolerances", data)[1] == out.read_text("utf-8")
    assert guard("tolerances", data, "-o", out)[0] == 0
    out.write_text("default = 1")
    code, _, error = guard("tolerances", data, "-o", out)
    assert (code, out.read_text()) == (2, "default = 1")
    assert "may hold your edits" in error


@pytest.mark.parametrize(
    ("name", "words"), [("x.npy", "is no table"), ("x.csv", "has no header"), ("y", "no such file")]
)
def test_data_without_named_columns_is_refused(guard, tmp_path, name, words):
    np.save(tmp_path / "x.npy", np.eye(3))
    np.savetxt(tmp_path / "x.csv", np.eye(3) / 3, delimiter=",")
    code, _, error = guard("tolerances", tmp_path / name)
    assert code == 2
    assert words in error


def test_parquet_is_read_without_torch_or_onnx(tmp_path):
    applicants(40).to_parquet(tmp_path / "x.parquet")
    script = (
        "import sys; sys.modules.update(torch=None, onnx=None); from guard.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "tolerances", tmp_path / "x.parquet"]
    done = subprocess.run(command, capture_output=True, check=True, encoding="utf-8")
    assert '# Text: "owner", "rent", "étage"' in done.stdout


@pytest.mark.parametrize(
    ("model", "data"), [("credit_lgbm", "credit_coded"), ("lending_xgb", "lending")]
)
def test_real_tables_have_no_derived_column_and_take_their_file(guard, tmp_path, model, data):
    model, data = shared(f"tables/{model}.onnx"), shared(f"tables/{data}.csv")
    file = tomllib.loads(guard("tolerances", data, "--label-column", "bad")[1])
    assert list(file) == ["columns"]
    assert not load_problem(model, data, label_column="bad", tolerances=file).warnings
