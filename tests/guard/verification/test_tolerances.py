"""Verdicts and margins under random tolerances of every kind, against enumeration."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import calibration
from calibration.inputs.problem import load_problem
from calibration.inputs.verifiers import find_backward, verifier_parts
from support.graphs import run_onnx, save
from support.measuring import margins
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
    (4, {"top_k": 2}, lambda y: np.sort(y.argsort(1)[:, -2:], axis=1)),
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
        outcome = parts.open(problem.classifier.served).settle(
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
    outcome = trial.as_served()
    assert (trial.brittle & ~outcome.confirmed).mean() <= 0.1
    assert (outcome.proven | outcome.confirmed).mean() >= 0.5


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
