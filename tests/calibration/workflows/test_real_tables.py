"""Tables as they are, from the file to the flag, against the original model."""

import csv
import json
import math

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import calibration
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.inputs.problem import load_problem
from calibration.stats.evaluation import share_interval
from exact_table import feed, open_model, probability
from guard import Guard, GuardError
from guard.detection.coverage import Reason
from support.graphs import linear_model, random_rows, run_onnx, save
from support.measuring import attack
from support.outside import shared
from support.tables import applicants, enumerated_margins, logit, scorecard
from tables_against_exact import CASES, judge

pytestmark = pytest.mark.slow

LEVEL = math.log(0.2 / 0.8)


def test_the_promise_holds_against_enumeration(scorecard_bundle):
    frame = applicants(300, seed=1)
    guard = Guard.load(scorecard_bundle)
    verdicts = guard.predict(guard.prepare(frame.iloc[:, ::-1]))
    session = open_model(scorecard())
    np.testing.assert_array_equal(verdicts.outputs["p"], session.run(None, feed(session, frame))[0])
    assert verdicts.prediction.tolist() == (logit(frame) > LEVEL).tolist()
    exact = enumerated_margins(frame, LEVEL, "linf", applicants(800))
    brittle = (exact <= 0.4) & (logit(frame) > LEVEL)
    assert share_interval(int(verdicts.brittle[brittle].sum()), int(brittle.sum()))[1] >= 0.95
    own = applicants(800)[:200]
    exact = enumerated_margins(own, LEVEL, "linf", applicants(800))
    found = np.load(scorecard_bundle / "margins.npz")["margin"][:200]
    assert (found <= 0.4).tolist() == ((exact <= 0.4) & (logit(own) > LEVEL)).tolist()
    assert not verdicts.brittle[logit(frame) <= LEVEL].any()
    assert not verdicts.uncovered.any()


def test_what_calibration_never_met_is_uncovered_and_still_answered(scorecard_bundle):
    frame = applicants(4, seed=2).assign(home=["owner", "boat", None, "rent"])
    frame.loc[3, "age"] = np.nan
    guard = Guard.load(scorecard_bundle)
    verdicts = guard.predict(guard.prepare(frame))
    assert verdicts.why_uncovered.tolist() == [0, Reason.UNKNOWN_CATEGORY, 0, Reason.MISSING_VALUE]
    np.testing.assert_allclose(
        verdicts.outputs["p"][:3, 0], 1 / (1 + np.exp(-logit(frame[:3]))), 1e-5
    )
    with pytest.raises(GuardError, match="'kids': expected whole numbers"):
        guard.predict(guard.prepare(frame.assign(kids=np.nan)))
    with pytest.raises(GuardError, match="'income': 'high' is text"):
        guard.prepare(frame.assign(income="high"))


def test_a_category_that_the_model_fails_on_is_refused_as_it_would(tmp_path):
    frame = applicants(200).dropna()
    calibration.calibrate(save(scorecard(False), tmp_path), frame, eps=0.7, out=tmp_path / "b")
    guard = Guard.load(tmp_path / "b")
    for home in ("boat", None):
        with pytest.raises(GuardError, match=r"'home'.*no answer"):
            guard.predict(guard.prepare(frame.assign(home=home)))


def test_score_capture_and_audit_take_the_same_rows(guard, scorecard_bundle, tmp_path):
    frame = applicants(120, seed=3)
    frame.loc[:1, "home"] = "boat"
    frame.to_csv(tmp_path / "rows.csv", index=False, sep=";", decimal=",")
    with Guard.load(scorecard_bundle, capture=tmp_path / "capture") as loaded:
        verdicts = loaded.predict(batch := loaded.prepare(frame))
    assert guard("score", scorecard_bundle, tmp_path / "rows.csv", "-o", tmp_path / "s.csv")[0] == 0
    scores = pd.read_csv(tmp_path / "s.csv")
    assert scores["brittle"].tolist() == verdicts.brittle.tolist()
    assert scores["class"].tolist() == np.where(logit(frame) > LEVEL, "<b>deny", "grant").tolist()
    assert np.isinf(scores["margin"][2:]).tolist() == (logit(frame) <= LEVEL)[2:].tolist()

    known = (None, None, None, None, ("étage", "rent", "owner"))
    captured = load_dataset(
        tmp_path / "capture", reading=Reading(vocabularies=known, takes_missing=True)
    ).x[:]
    expected = np.c_[batch[2:, :4], 2 - batch[2:, 4]]
    np.testing.assert_array_equal(*(x[x[:, 0].argsort()] for x in (captured, expected)))
    audits = [
        json.loads(guard("audit", scorecard_bundle, tmp_path / data, "--json")[1])
        for data in ("rows.csv", "capture")
    ]
    for audit in audits:
        assert (audit["rows"], audit["uncovered_rows"]) == (118, 2)
    assert audits[0]["brittle_rows"] == audits[1]["brittle_rows"] > 10


def test_the_report_names_classes_and_what_flips_them(scorecard_bundle):
    report = json.loads((scorecard_bundle / "report.json").read_text())
    assert [each["name"] for each in report["classes"]] == ["grant", "<b>deny"]
    assert report["features"][0]["name"] in ("income", "debt")
    assert sum(each["main_ratio"] for each in report["features"]) == pytest.approx(1)
    assert "home" not in [each["name"] for each in report["features"]]  # It costs more than eps.
    assert report["exempt_rows"] == report["classes"][0]["rows"]
    assert report["unbroken_rows"] == 0
    page = scorecard_bundle.with_name("scorecard.report.html").read_text()
    assert "&lt;b&gt;deny</bdi> into <bdi>grant" in page
    assert "<b>deny" not in page


def test_an_explanation_flips_its_row_and_needs_each_of_its_changes(guard, tmp_path):
    model, data = shared("tables/credit_pipe_hgb.onnx"), shared("tables/credit_raw.csv")
    flags = ["--scale", "std", "--integer", "auto", "--categorical", "Home=0.2,Job=0.2"]
    flags += ["--may-be-missing", "Income=0.3", "--cutoff", "0.2", "--limit", "24", "--json"]
    _, out, _ = guard("margins", model, data, "--save-examples", "-o", tmp_path / "m.csv", *flags)
    assert json.loads(out)["features"]
    session, frame = open_model(model), pd.read_csv(data).astype(object)

    def decision(number, changes):
        row = frame[number : number + 1]
        cells = {
            name: np.nan if new == "missing" and name == "Income" else new
            for name, _, _, new in changes
        }
        return probability(session, row.assign(**cells))[0] > 0.2

    for number, line in enumerate(csv.DictReader((tmp_path / "m.csv").read_text().splitlines())):
        changes = [change.split() for change in line["explanation"].split("; ")]
        assert decision(number, changes) != decision(number, []) == int(line["prediction"])
        for change in changes:
            assert decision(number, [c for c in changes if c is not change]) == decision(number, [])


@pytest.mark.parametrize(
    "name",
    [
        *("credit_xgb", "credit_lgbm", "credit_catboost", "credit_xgb_label_at_0.2"),
        *("credit_pipe_hgb", "credit_pipe_lr", "credit_pipe_ints"),
    ],
)
def test_a_credit_model_takes_its_file_as_it_is(guard, tmp_path, name):
    model = shared(f"tables/{name}.onnx")
    data = shared(f"tables/credit_{'raw' if 'pipe' in name else 'coded'}.csv")
    flags = ["--label-column", "bad", "--scale", "std", "--eps", "0.4", "--limit", "300"]
    assert guard("calibrate", model, data, *flags, "--effort", "fast", "-o", tmp_path / "b")[0] == 0
    frame, session = pd.read_csv(data).drop(columns="bad")[300:], open_model(model)
    loaded = Guard.load(tmp_path / "b")
    verdicts = loaded.predict(loaded.prepare(frame))
    label, shares = verdicts.outputs.values()
    own = session.run(None, feed(session, frame))[0]
    assert verdicts.prediction.tolist() == label.tolist() == own.tolist()
    np.testing.assert_allclose(shares[:, 1], probability(session, frame), atol=1e-6)


def test_the_promise_holds_against_integer_programming(tmp_path):
    case = CASES[0]
    files = shared(f"tables/{case.model}.onnx"), shared(f"tables/{case.data}.csv")
    flagged, brittle, right = judge(case, *files, 100, tmp_path / "b")
    assert right.all()
    assert brittle.sum() > 10
    assert flagged[brittle].mean() >= 0.9  # Of so few rows, a kept promise may miss one or two.
    assert flagged[~brittle].mean() < 0.8  # To flag every row would keep it too.


@pytest.mark.parametrize("form", ["sigmoid", "ovr", "multioutput"])
def test_each_form_of_several_labels_keeps_the_promise(tmp_path, form):
    model, data = shared(f"tables/multilabel_{form}.onnx"), np.load(shared("tables/multilabel.npz"))
    x, exact = np.float32(data["x"]), data["exact_linf"]
    options = {"multi_label": form == "sigmoid", "scorer": "logit", "out": tmp_path / "b"}
    calibration.calibrate(model, x[:400], eps=0.02, **options)
    np.testing.assert_allclose(
        np.load(tmp_path / "b/margins.npz")["margin"], exact[:400], 0.02, 1e-5
    )
    verdicts = Guard.load(tmp_path / "b").predict(x[400:])
    assert verdicts.prediction.tolist() == (run_onnx(model, x[400:]) > 0.5).tolist()
    assert verdicts.brittle[exact[400:] <= 0.02].mean() >= 0.95


def test_a_tables_whole_numbers_take_whole_steps_and_an_arrays_draw_a_warning():
    model = shared("tables/credit_lgbm.onnx")
    frame = pd.read_csv(shared("tables/credit_coded.csv")).dropna()[:60].drop(columns="bad")
    assert "--integer" in "".join(load_problem(model, frame.to_numpy(), scale="std").warnings)
    for data, integer in ((frame, None), (frame.to_numpy(), "auto")):
        warnings = load_problem(model, data, integer=integer, scale="std").warnings
        assert "--integer" not in "".join(warnings)
    found = attack(model, frame, effort="fast", scale="std")
    assert (found["example"][~np.isnan(found["example"])] % 1 == 0).all()
    assert found["margin"].min() > 1e-5


def test_a_balanced_model_is_not_told_that_its_columns_are_out_of_order(tmp_path):
    frame = pd.read_csv(shared("tables/lending.csv"))
    x = frame.drop(columns="bad").to_numpy(np.float32)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    model = save(to_onnx(pipeline.fit(x, frame["bad"]), x[:1]), tmp_path)
    assert load_problem(model, frame, label_column="bad", scale="std").warnings == ()


def test_no_advice_is_given_that_cannot_help(tmp_path):
    x = np.c_[random_rows(40, 1), np.resize(np.float32([1, 1.0000001]), 40)]
    assert load_problem(save(linear_model(np.eye(2), [1.0, 0.0]), tmp_path), x).warnings == ()
    x = random_rows(40, 300)
    tree = save(to_onnx(DecisionTreeClassifier().fit(x, x[:, 0] > 0), x[:1]), tmp_path)
    assert load_problem(tree, x).warnings == ()  # Its margins in Linf are exact.
    assert "thorough" in "".join(load_problem(tree, x, norm="l2").warnings)
    assert "thorough" not in "".join(load_problem(tree, x, "thorough", norm="l2").warnings)


def test_a_cutoff_overrides_a_label_that_no_probe_saw_change():
    """Of these rows only one is over 0.5, and the head is not read on it."""
    files = shared("tables/lending_xgb.onnx"), shared("tables/lending.csv")
    problem = load_problem(*files, label_column="bad", cutoff=0.05, limit=500)
    assert 0.1 < problem.prediction.mean() < 0.6
