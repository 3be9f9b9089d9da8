"""The parts of the search for trees: its bounds, its allowance for rounding, and its batches."""

from itertools import product

import lightgbm
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from calibration.inputs.problem import load_problem
from calibration.inputs.verifiers import verifier_parts
from guard.verification.trees.cells import Cells
from guard.verification.trees.forest import Forest, Layout
from guard.verification.trees.objectives import LARGEST_SUM, Objectives
from guard.verification.trees.relaxation import Relaxation
from guard.verification.trees.screen import Screen
from guard.verification.trees.walk import SplitTable, Walker
from support.forests import LEVELS, MODES, random_forest, rows_on_thresholds, stumps
from support.graphs import run_onnx, save

pytestmark = pytest.mark.slow

EPS = 0.375
EDGES = [*LEVELS, *np.nextafter(LEVELS, 0), *np.nextafter(LEVELS, 2)]
FALSE_ALARMS = ("one-class", "column-order", "ties")


class Trial:
    """The boxes of a random forest's rows, and every logit that ONNX Runtime gives in each."""

    def __init__(self, folder, rng, modes, rows=6):
        self.x = rows_on_thresholds(rng, rows, 4)
        model = random_forest(rng, 4, 2, modes, trees=30, depth=4)
        self.problem = problem = load_problem(save(model, folder), self.x, accept=FALSE_ALARMS)
        forest = Forest.from_arrays(verifier_parts(problem, "linf", 1).arrays())
        cells = Cells(forest, problem.preprocessing, self.x.dtype)
        self.layout = Layout(forest)
        self.boxes = cells.bounding_boxes(cells.of(self.x), np.full(rows, EPS))
        near = ([[v for v in [own, *EDGES] if abs(v - own) <= EPS] for own in r] for r in self.x)
        self.logits = [run_onnx(model, np.float32(list(product(*each)))) for each in near]

    def relaxation(self):
        """Of class 1's lead over class 0, and the size of its unit."""
        objectives, rows = Objectives(self.layout, self.problem.model.spec), np.arange(len(self.x))
        targets = objectives.targets(objectives.specification(0 * rows), rows, 0 * rows)
        walk = Walker(self.layout, SplitTable(self.layout)).walk(self.boxes)
        problems = objectives.problems(walk, rows, targets, np.inf)
        return Relaxation(self.layout, problems, self.boxes, None), objectives.unit

    @property
    def greatest_leads(self):
        return np.array([np.diff(each).max() for each in self.logits])


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), modes=st.sampled_from([MODES[:4], MODES]))
def test_any_multipliers_bound_the_best_point_and_sweeps_lower_that_bound(
    tmp_path_factory, seed, modes
):
    rng = np.random.default_rng(seed)
    trial = Trial(tmp_path_factory.mktemp("forest"), rng, modes)
    relaxation, unit = trial.relaxation()
    multipliers = np.zeros(len(relaxation.free), np.int64)
    first = relaxation.estimate(multipliers).bound
    for sweep in range(30):
        estimate = relaxation.estimate(multipliers)
        assert sweep != 20 or (estimate.bound < first).all()
        assert (estimate.bound * unit >= trial.greatest_leads - 1e-4).all()
        for logits, attained in zip(trial.logits, relaxation.attained(estimate), strict=True):
            assert np.abs(np.diff(logits) - attained * unit).min() < 1e-4
        noise = rng.normal(0, LARGEST_SUM / 1000, len(multipliers)) * (sweep > 20)
        multipliers += relaxation.step(multipliers, estimate, not sweep) + noise.astype(np.int64)


def by_linear_programming(forest, low, high):
    """The relaxation's optimum by HiGHS. Each tree has shares of leaves, each feature of cells, and
    no side of a split has more of the first than of the second.
    """
    leaves, cells = len(forest.leaves), np.arange(len(forest.start))
    feature = np.arange(len(low)).repeat(np.diff(forest.first_cell))

    def below(node):
        left = forest.left[node]
        return forest.leaves == node if left == node else below(left) | below(left + 1)

    sides = [
        np.r_[
            below(forest.left[n] + side),
            0 - ((feature == forest.feature[n]) & ((cells > forest.cut[n]) == side)),
        ]
        for n in np.setdiff1d(np.arange(len(forest.left)), forest.leaves)
        for side in (0, 1)
    ]
    group = np.r_[forest.tree[forest.leaves] + len(low), feature]
    wholes = group == np.unique(group)[:, None]
    most = np.r_[np.ones(leaves), (low[feature] <= cells) & (cells <= high[feature])]
    gain = np.r_[np.diff(forest.logits).ravel(), 0 * cells]
    limits = np.zeros(len(sides)), np.ones(len(wholes)), np.c_[0 * most, most]
    return -linprog(-gain, sides, limits[0], wholes, *limits[1:]).fun


def test_sweeps_take_the_bound_most_of_the_way_to_the_linear_relaxation(tmp_path):
    trial = Trial(tmp_path, np.random.default_rng(0), MODES[:4])
    ends = zip(trial.boxes.low.T, trial.boxes.high.T, strict=True)
    optimum = [by_linear_programming(trial.layout.forest, *each) for each in ends]
    relaxation, unit = trial.relaxation()
    multipliers, gaps = np.zeros(len(relaxation.free), np.int64), []
    for sweep in range(40):
        estimate = relaxation.estimate(multipliers)
        gaps.append(estimate.bound * unit - optimum)
        multipliers += relaxation.step(multipliers, estimate, not sweep)
    assert np.min(gaps) > -1e-6
    assert gaps[-1].mean() < gaps[0].mean() / 5


@pytest.mark.parametrize("modes", [MODES[:4], MODES], ids=["ordered", "with equality"])
def test_the_screen_sums_the_least_and_the_greatest_leaves_that_a_walk_reaches(tmp_path, modes):
    trial = Trial(tmp_path, np.random.default_rng(1), modes, rows=70)
    layout = trial.layout
    least, most = Screen(layout, SplitTable(layout)).logits(trial.boxes)
    walk = Walker(layout, SplitTable(layout)).walk(trial.boxes)
    leaves, firsts = layout.forest.logits[layout.stored[walk.leaf]], np.flatnonzero(walk.is_first)
    for found, pick in ((least, np.minimum), (most, np.maximum)):
        expected = pick.reduceat(leaves, firsts).reshape(70, -1, 2).sum(axis=1)
        np.testing.assert_allclose(found, expected, atol=1e-9)
    leads = trial.greatest_leads
    assert (most[:, 1] - least[:, 0] >= leads - 1e-4).all()


def verifier_of(problem, batch, eps, nodes=1000):
    verifier = verifier_parts(problem, "linf", nodes).open(problem.classifier.served)

    def of(rows):
        decision = problem.rule.decide(problem.classifier.served(batch[rows]))
        return verifier.verify(batch[rows], decision, eps, np.ones(1, bool), True)

    return of


@pytest.mark.parametrize("classes", [2, 4])
def test_deep_trees_with_categories_and_gaps_give_a_row_one_answer_in_any_batch(classes):
    rng = np.random.default_rng(classes)
    frame = pd.DataFrame(np.float32(rng.normal(size=(3000, 8))), columns=list("abcdefgh"))
    y = pd.qcut(frame.a * frame.b + frame.c.abs() ** 3 + frame.d, classes, labels=False)
    frame["d"] = pd.qcut(frame.d, 70, labels=[f"level {n}" for n in rng.permutation(70)])
    frame["d"] = frame.d.cat.as_unordered()
    frame["b"] = frame.b.mask(rng.random(3000) < 0.1)
    model = lightgbm.LGBMClassifier(n_estimators=20, num_leaves=50, verbose=-1, n_jobs=1)
    file = {"default": 0.03, "columns": {"b": {"by": 0.03, "may_vanish": True}, "d": "fixed"}}
    problem = load_problem(model.fit(frame, y), frame[:400], tolerances=file)
    layout = Layout(Forest.from_arrays(verifier_parts(problem, "linf", 1).arrays()))
    assert len(layout.levels) > 10
    assert Screen.suits(layout)

    verify = verifier_of(problem, problem.batch(slice(None)), 1)
    together, alone = verify(slice(None)), [verify([row]) for row in range(400)]
    assert (together.proven != together.confirmed).all()
    assert 40 < together.proven.sum() < 360
    for name, values in vars(together).items():
        np.testing.assert_array_equal(np.concatenate([getattr(o, name) for o in alone]), values)


def test_a_flip_that_only_rounding_brings_about_is_found(tmp_path):
    """In exact arithmetic the logit never passes -0.25. Float32 loses each -0.25 beside 2^24."""
    small = [(1 + n % 3, 1.5, -0.25, -0.25) for n in range(4)]
    splits = [(0, 1.5, 0, 2**24), *small, (0, 1.5, 0, -(2**24)), (0, 1.5, 0, 0.75)]
    model, x = stumps(4, "BRANCH_LEQ", splits), np.full((1, 4), 1.45, np.float32)
    assert run_onnx(model, x) < 0 < run_onnx(model, x + np.float32(0.1))
    problem = load_problem(save(model, tmp_path), x, accept=FALSE_ALARMS)
    assert verifier_of(problem, x, 0.1)([0]).confirmed


def test_a_flip_by_rounding_is_found_below_the_root_too(tmp_path):
    """The best point in exact arithmetic does not flip the row, so the search has to branch."""
    splits = [(0, 1.5, 0, 2**24), *[(1, 9, -0.25, 0)] * 4, (0, 1.5, 0, -(2**24))]
    model = stumps(2, "BRANCH_LEQ", [*splits, (0, 1.5, 0.5, 0.25)])
    x = np.full((1, 2), 1.45, np.float32)
    assert run_onnx(model, x) < 0 < run_onnx(model, x + np.float32(0.1))
    problem = load_problem(save(model, tmp_path), x, accept=FALSE_ALARMS)
    assert not verifier_of(problem, x, 0.1, nodes=1)([0]).confirmed
    assert verifier_of(problem, x, 0.1)([0]).confirmed


@pytest.mark.parametrize("most", [2, 3])
def test_max_changed_counts_every_column_of_a_wide_table(tmp_path, most):
    """Each column that rises adds 1 to a logit of -2.5, and only those 64 apart can rise."""
    splits = [(0, 9, -2.5, 0), *((column, 1.5, 0, 1) for column in range(130))]
    x = np.full((1, 130), 1.125, np.float32)
    x[0, ::64] = 1.45
    frame = pd.DataFrame(x).add_prefix("c")
    path, file = save(stumps(130, "BRANCH_LEQ", splits), tmp_path), {"default": 0.1}
    problem = load_problem(
        path, frame, tolerances=file | {"max_changed": most}, accept=FALSE_ALARMS
    )
    found = verifier_of(problem, x, 1)([0])
    assert (found.proven, found.confirmed) == (most == 2, most == 3)
