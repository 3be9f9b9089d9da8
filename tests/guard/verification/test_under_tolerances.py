"""Verdicts and margins under random tolerances of every kind, against enumeration."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from skl2onnx import to_onnx
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import calibration
from calibration.inputs.problem import load_problem
from calibration.inputs.verifiers import find_backward, verifier_parts
from guard import Guard
from guard.detection.coverage import Reason
from support.graphs import run_onnx, save
from support.measuring import margins
from support.native import lgb
from support.tolerances import (
    check_example,
    neighbours,
    random_file,
    random_network,
    random_table,
    random_trees,
)

pytestmark = pytest.mark.slow

MODELS = {
    "trees": random_trees,
    "linear": random_network,
    "relu": lambda *arguments: random_network(*arguments, hidden=6),
}
# The random columns are unrelated, and the random models fit no labels.
FALSE_ALARMS = ("one-class", "column-order", "ties")
# For each: the model's outputs, the keywords, and the decision from those outputs.
RULES = [
    (2, {}, lambda y: y.argmax(1)),
    (3, {}, lambda y: y.argmax(1)),
    (2, {"cutoff": (0.1, 0.5)}, lambda y: (softmax(y, axis=1)[:, 1:] > [0.1, 0.5]).sum(1)),
    (4, {"top_k": 2}, lambda y: np.sort((-y).argsort(1, kind="stable")[:, :2], axis=1)),
    (3, {"min_confidence": 0.6}, lambda y: np.where(softmax(y, 1).max(1) > 0.6, y.argmax(1), -1)),
]
SEEDS = st.integers(0, 2**32)


class Trial:
    """A random model on a random table, and the rows that are brittle under random tolerances."""

    def __init__(self, folder, seed, kind, formulas, normalised=False):
        rng = np.random.default_rng(seed)
        self.file = random_file(rng, formulas)
        self.frame = frame = random_table(rng, self.file)
        outputs, keywords, self.rule = RULES[rng.integers(len(RULES) if kind == "trees" else 4)]
        self.mean, self.std = np.float32([frame.mean(), frame.std()] if normalised else [0, 1])
        if normalised:
            keywords = keywords | {"mean": self.mean, "std": self.std}
        self.model, cuts = MODELS[kind](rng, (frame - self.mean) / self.std, outputs)
        self.path = save(self.model, folder)
        self.keywords = {"tolerances": self.file, "accept": FALSE_ALARMS, **keywords}
        self.decision = self.decide(frame.to_numpy(np.float32))
        around = (neighbours(self.file, frame, row, cuts) for _, row in frame.iterrows())
        pairs = zip(around, self.decision, strict=True)
        self.brittle = np.array([(self.decide(rows) != own).any() for rows, own in pairs])

    def decide(self, rows):
        return self.rule(run_onnx(self.model, (np.float32(rows) - self.mean) / self.std))

    def check_examples(self, found, examples):
        for number in np.flatnonzero(found):
            assert (self.decide(examples[[number]]) != self.decision[number]).any()
            check_example(self.file, self.frame, self.frame.iloc[number], examples[number])

    def as_served(self):
        """The verifier of a bundle, with its usual budget."""
        problem = load_problem(self.path, self.frame, **self.keywords)
        parts = verifier_parts(problem, "linf", 1000, find_backward(problem))
        batch, everyone = problem.batch(slice(None)), np.ones(len(problem), bool)
        outcome = parts.open(problem.classifier.served).verify(
            batch, self.decision, 1, everyone, True
        )
        self.check_examples(outcome.confirmed, outcome.example)
        assert not (outcome.proven & (self.brittle | outcome.confirmed)).any()
        return outcome


@settings(max_examples=40)
@given(seed=SEEDS, kind=st.sampled_from(["trees", "trees", "linear"]))
def test_without_formulas_every_verdict_is_that_of_enumeration(tmp_path_factory, seed, kind):
    trial = Trial(tmp_path_factory.mktemp("trial"), seed, kind, formulas=False)
    outcome = trial.as_served()
    np.testing.assert_array_equal(outcome.confirmed, trial.brittle)
    np.testing.assert_array_equal(outcome.proven, ~trial.brittle)


@settings(max_examples=30)
@given(seed=SEEDS, kind=st.sampled_from(list(MODELS)))
def test_with_formulas_no_brittle_row_is_proven_and_examples_keep_them(
    tmp_path_factory, seed, kind
):
    trial = Trial(tmp_path_factory.mktemp("trial"), seed, kind, formulas=True)
    assert not (trial.as_served().proven & trial.brittle).any()


@pytest.mark.parametrize("kind", ["trees", "linear"])
def test_with_formulas_few_rows_are_undecided(tmp_path, kind):
    outcomes = [Trial(tmp_path, seed, kind, formulas=True).as_served() for seed in range(10)]
    assert np.mean([each.proven | each.confirmed for each in outcomes]) >= 0.9


@pytest.mark.parametrize("formulas", [False, True])
@pytest.mark.parametrize(("kind", "normalised"), [*((k, False) for k in MODELS), ("linear", True)])
def test_the_commands_agree_with_enumeration(tmp_path, kind, normalised, formulas):
    trial = Trial(tmp_path, 8, kind, formulas, normalised)
    assert 0 < trial.brittle.sum() < len(trial.brittle)
    verified = calibration.verify(trial.path, trial.frame, **trial.keywords)
    np.testing.assert_array_equal(verified.confirmed, trial.brittle)
    assert not (verified.proven & trial.brittle).any()
    trial.check_examples(verified.confirmed, verified.example)

    found = margins(trial.path, trial.frame, **trial.keywords)
    np.testing.assert_array_equal(found["margin"] <= 1, trial.brittle)


def test_a_row_that_breaks_the_tolerances_is_uncovered_and_never_proven(tmp_path):
    rng = np.random.default_rng(0)
    file = {"default": "fixed", "columns": {"age": 1, "rate": "10%", "region": "any"}}
    file |= {"derived": {"mix": "age / rate"}, "constraints": ["rate <= age"]}
    frame = random_table(rng, file, 120)
    frame.loc[0, ["rate", "mix"]] = 0  # A division by zero, as a careful pipeline fills it in.
    path = save(random_trees(rng, frame, 2)[0], tmp_path)
    keywords = {"tolerances": file, "accept": FALSE_ALARMS}
    verified = calibration.verify(path, frame, **keywords)
    assert np.flatnonzero(~verified.proven & ~verified.confirmed).tolist() == [0]

    calibration.calibrate(path, frame, out=tmp_path / "bundle", effort="fast", **keywords)
    sound = frame[verified.proven].iloc[0]
    faults = [
        ({}, 0),
        ({"rate": 0, "mix": 0}, Reason.UNDEFINED_FORMULA),
        ({"mix": sound["mix"] * 1.001}, Reason.BROKEN_RELATION),
        ({"age": 2, "rate": 4, "mix": 0.5}, Reason.BROKEN_RELATION),
        ({"region_east": 1, "region_west": 1}, Reason.BROKEN_RELATION),
        ({"age": 9.5, "rate": 2, "mix": 4.75}, Reason.FRACTION),
        ({"age": 9, "rate": -2, "mix": -4.5}, Reason.OUT_OF_BOUNDS),
    ]
    guard = Guard.load(tmp_path / "bundle")
    verdicts = guard.predict(guard.prepare([dict(sound) | change for change, _ in faults]))
    assert verdicts.why_uncovered.tolist() == [reason for _, reason in faults]
    assert verdicts.brittle.tolist() == [False] + [True] * (len(faults) - 1)


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("marker", [0.0, -1.0])
def test_a_number_that_an_imputer_replaces_is_tried(tmp_path, marker, is_native):
    """Near the marker the score is far below 0, and the mean that replaces it is far above."""
    x = np.c_[np.r_[marker + np.arange(1, 11) / 64, np.linspace(50, 60, 20)], np.zeros(30)]
    model = make_pipeline(SimpleImputer(missing_values=marker), LogisticRegression())
    model.fit(np.float32(x) + np.float32([0, 0.5]), x[:, 0] > 25)
    source = model if is_native else save(to_onnx(model, np.float32(x[:1])), tmp_path)
    found = margins(source, np.float32(x[:10]) + np.float32([0, 0.5]), accept=FALSE_ALARMS)
    np.testing.assert_allclose(found["margin"], np.arange(1, 11) / 64, rtol=1e-6)


@pytest.mark.parametrize("grid", [0.01, 0.3])
@pytest.mark.parametrize("steps", [3, 20])
@pytest.mark.parametrize("is_stepped", [False, True])
def test_a_value_that_may_fall_to_zero_reaches_lightgbms_split_there(grid, steps, is_stepped):
    """That split lies at 1e-35, so a move that ends a rounding short of 0 would be proven safe."""
    counts = np.arange(300) % 12 * (np.arange(300) % 5 > 1)
    frame = pd.DataFrame({"rain": (counts * grid).round(2)})
    model = lgb().fit(frame, counts > 0)
    rain = {"down": round(steps * grid, 2), "up": 9} | ({"step": grid} if is_stepped else {})
    found = calibration.verify(model, frame, tolerances={"columns": {"rain": rain}})
    np.testing.assert_array_equal(found.confirmed, counts <= steps)
    np.testing.assert_array_equal(found.proven, counts > steps)
