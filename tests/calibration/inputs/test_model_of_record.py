"""The checks against the model of record: its own library, or a column of its answers."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import calibration
from calibration.checks import CHECKS
from calibration.inputs.problem import load_problem
from guard import GuardError
from support.native import applicants

FRAME, RISK = applicants(300)
ROWS, BAD = FRAME[["net income", "balance"]].fillna(50), (RISK > 0).astype(int)


def overruled(overrules):
    """A forest with a rule of its own on top, which its trees do not show."""
    forest = RandomForestClassifier(5, max_depth=4, random_state=0).fit(ROWS, BAD)
    own = forest.predict_proba

    def predict_proba(rows):
        return np.where(np.asarray(overrules(rows))[:, None], 1 - own(rows), own(rows))

    forest.predict_proba = predict_proba
    return forest


def test_a_difference_on_one_row_stops_the_run_whatever_is_accepted():
    forest = overruled(lambda rows: (rows == ROWS.iloc[123]).all(axis=1))
    with pytest.raises(GuardError, match="scikit-learn's own predictions, on 1 of 300 rows"):
        load_problem(forest, ROWS, accept=list(CHECKS))


def test_a_difference_only_at_a_threshold_stops_the_run():
    nodes = overruled(None).estimators_[0].tree_
    name, threshold = ROWS.columns[nodes.feature[0]], nodes.threshold[0]
    forest = overruled(lambda rows: np.isclose(rows[name], threshold, 2e-7, 0))
    with pytest.raises(GuardError, match="on both sides of its thresholds"):
        calibration.verify(forest, ROWS[~np.isclose(ROWS[name], threshold)], eps=0.01)


@pytest.mark.parametrize("job", ["verify", "calibrate"])
def test_a_difference_only_on_an_example_stops_the_run(job, tmp_path):
    rows = ROWS + 0.003
    cuts = np.concatenate([each.tree_.threshold for each in overruled(None).estimators_])

    def overrules(some):
        """Only in a batch of examples, where every row has a value at a threshold."""
        at_a_cut = np.isclose(some.to_numpy()[..., None], cuts, 2e-7, 1e-30).any(axis=(1, 2))
        return at_a_cut & at_a_cut.all()

    keywords = {"out": tmp_path / "bundle"} if job == "calibrate" else {}
    with pytest.raises(GuardError, match="adversarial examples"):
        getattr(calibration, job)(overruled(overrules), rows, eps=0.5, **keywords)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """An ONNX file, and the probabilities of the model that it was made from."""
    model = LogisticRegression().fit(ROWS.to_numpy(), np.where(BAD, "risky", "good"))
    path = tmp_path_factory.mktemp("reference") / "model.onnx"
    path.write_bytes(to_onnx(model, np.zeros((1, 2), np.float32)).SerializeToString())
    return path, model.predict_proba(ROWS.to_numpy())[:, 1]


def with_reference(model, values, folder, form="%.17g", **keywords):
    cells = [each if isinstance(each, str) else form % each for each in values.tolist()]
    ROWS.assign(score=cells)[["score", *ROWS]].to_csv(folder / "rows.csv", index=False)
    return load_problem(model, folder / "rows.csv", reference_column="score", **keywords)


@pytest.mark.parametrize(("form", "off"), [("%.17g", 1e-3), ("%.2f", 0.02), ("%.2g", 0.02)])
def test_probabilities_may_differ_by_the_digits_that_were_saved(converted, form, off, tmp_path):
    model, scores = converted
    assert with_reference(model, scores, tmp_path, form).preprocessing.columns == tuple(ROWS)
    row = np.abs(scores - 0.5).argmin()
    with pytest.raises(GuardError, match=rf"column 'score' on 1 of 300 rows.*row {row};"):
        with_reference(model, scores + off * (np.arange(300) == row), tmp_path, form)


@pytest.mark.parametrize("classes", [(0, 1), ("good", "risky"), (False, True)])
def test_classes_are_held_to_the_guarded_decision(converted, classes, tmp_path):
    model, scores = converted
    decided = np.array(classes)[(scores > 0.3).astype(int)]
    with_reference(model, decided, tmp_path, "%s", cutoff=0.3)
    with pytest.raises(GuardError, match=r"class differs from the column 'score'.*--cutoff"):
        with_reference(model, decided, tmp_path, "%s")


def test_the_reference_follows_a_sample(converted, tmp_path):
    assert len(with_reference(*converted, tmp_path, sample=40)) == 40


@pytest.mark.parametrize(
    ("cell", "cause"),
    [(1.5, "from 0 to 1"), ("", "is empty"), ("maybe", "names the class 'maybe'")],
)
def test_a_column_of_anything_else_is_refused(converted, cell, cause, tmp_path):
    with pytest.raises(GuardError, match=rf"'score'.*{cause}"):
        with_reference(converted[0], np.array([cell] * 300), tmp_path)


def test_an_array_has_no_reference_column(converted):
    with pytest.raises(GuardError, match="--reference-column is for a table"):
        load_problem(converted[0], ROWS.to_numpy(), reference_column="score")
