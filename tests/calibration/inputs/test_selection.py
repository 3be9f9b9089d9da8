"""--top-k and --min-confidence reach the decision rule, or are refused with their names."""

import shutil

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.svm import LinearSVC

import calibration
from calibration.inputs.problem import load_problem
from guard import GuardError
from support.graphs import linear_model, random_linear, random_rows, save

WEIGHT, BIAS = random_linear(classes=5)
X = random_rows(60)
LOGITS = X @ WEIGHT + BIAS
QUICK = {"eps": 0.1, "scorer": "logit", "effort": "fast", "only_eps": True, "report_examples": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(linear_model(WEIGHT, BIAS), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def top_two(model):
    calibration.calibrate(model, random_rows(300), top_k=2, out=model.parent / "two", **QUICK)
    return model.parent / "two"


def test_top_k_decides_on_a_set_and_counts_a_label_within_it_as_right(model):
    ranked = (-LOGITS).argsort(axis=1)
    problem = load_problem(model, (X, ranked[:, 1]), top_k=2)
    np.testing.assert_array_equal(problem.prediction, np.sort(ranked[:, :2]))
    assert problem.accuracy == 1


def test_min_confidence_abstains(model):
    sure = np.exp(LOGITS).max(axis=1) / np.exp(LOGITS).sum(axis=1) > 0.9
    assert 0 < sure.mean() < 1
    problem = load_problem(model, X, min_confidence=0.9)
    np.testing.assert_array_equal(problem.prediction, np.where(sure, LOGITS.argmax(axis=1), -1))


@pytest.mark.parametrize(
    ("classes", "keywords", "message"),
    [
        (5, {"top_k": 5}, "has 5 classes.*give 4 or less"),
        (5, {"top_k": 2, "min_confidence": 0.5}, "--top-k cannot go with --min-confidence"),
        (5, {"top_k": 2, "multi_label": True}, "--top-k cannot go with --multi-label"),
        (5, {"top_k": 2, "flips": "1:0"}, "--flips .* cannot go with .*--top-k"),
        (5, {"min_confidence": 0.5, "flips": "1:0"}, "--flips .* cannot go with .*confidence"),
        (2, {"min_confidence": 0.6, "cutoff": 0.2}, "confidence cannot go with --cutoff"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, classes, keywords, message):
    path = save(linear_model(*random_linear(classes=classes)), tmp_path)
    with pytest.raises(GuardError, match=message):
        load_problem(path, X, **keywords)


def test_min_confidence_needs_a_probability(tmp_path):
    labels = LOGITS.argmax(axis=1) % 3
    model = tmp_path / "svm.onnx"
    model.write_bytes(to_onnx(LinearSVC().fit(X, labels), X[:1]).SerializeToString())
    with pytest.raises(GuardError, match="--min-confidence is for a probability"):
        load_problem(model, X, min_confidence=0.5)
    assert load_problem(model, X, top_k=2).prediction.shape == (len(X), 2)


@pytest.mark.slow
def test_top_k_is_inherited_unless_a_flag_replaces_it(model, top_two, tmp_path):
    bare = shutil.copytree(top_two, tmp_path / "b", ignore=shutil.ignore_patterns("report.*"))
    assert load_problem(top_two, X).rule.top_k == 2
    assert load_problem(model, X, like=top_two).rule.top_k == 2
    assert load_problem(model, X, like=bare).rule.top_k == 2
    assert load_problem(top_two, X, top_k=1).rule.top_k == 1


@pytest.mark.slow
def test_bundles_that_differ_in_k_are_not_compared(linear, top_two):
    with pytest.raises(GuardError, match=r"--top-k is 1 in .*, and 2 in"):
        calibration.compare(linear.bundle, top_two, X)
