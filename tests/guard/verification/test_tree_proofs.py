"""Proofs for trees, against enumeration, an exact solver and known truth."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from skl2onnx import to_onnx
from sklearn import datasets, ensemble
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import calibration
from calibration.inputs.problem import load_problem
from calibration.inputs.verifiers import verifier_parts
from exact_forest import exact_forest_margin
from support.forests import MODES, changes, enumerated_margins, random_forest, rows_on_thresholds
from support.graphs import ORDERS, run_onnx, save
from support.measuring import margins
from support.outside import shared

pytestmark = pytest.mark.slow

GAP_COST = 0.375
FLIPS = [(0, 1), (1, 2), (2, 1)]


def band(y):
    return (softmax(y, axis=-1)[..., 1:] > [0.3, 0.6]).sum(-1)


# For each: the model's outputs, the keywords, and which other outputs count as a flip.
RULES = {
    "one logit": (1, {}, lambda own, y: (y[:, 0] > 0) != (own[0] > 0)),
    "highest": (4, {}, lambda own, y: y.argmax(1) != own.argmax()),
    "cutoffs": (2, {"cutoff": (0.3, 0.6)}, lambda own, y: band(y) != band(own)),
    "flips": (
        3,
        {"flips": FLIPS},
        lambda own, y: np.isin(y.argmax(1), [to for source, to in FLIPS if source == own.argmax()]),
    ),
    "labels": (
        3,
        {"multi_label": True, "cutoff": 0.4},
        lambda own, y: ((expit(y) > 0.4) != (expit(own) > 0.4)).any(1),
    ),
}


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    rule=st.sampled_from(list(RULES)),
    norm=st.sampled_from(["linf", "linf", "l2", "l1"]),
    modes=st.sampled_from([MODES[:1], MODES[:4], MODES]),
    scaled=st.booleans(),
    gaps=st.booleans(),
    trees=st.sampled_from([5, 30]),
)
def test_every_verdict_on_random_trees_is_that_of_enumeration(
    tmp_path_factory, seed, rule, norm, modes, scaled, gaps, trees
):
    rng = np.random.default_rng(seed)
    outputs, options, flips = RULES[rule]
    model = random_forest(rng, 3, outputs, modes, trees, scaled=scaled)
    x = rows_on_thresholds(rng, 12, 3)
    scale = np.array([1, *rng.permutation([0, 0.5, 2])[:2]])
    options = options | {"scale": scale}
    if gaps:
        x[:3, 0] = np.nan
        options["may_be_missing"] = {0: GAP_COST}
    gap_cost = GAP_COST if gaps else np.inf
    truth = enumerated_margins(model, x, flips, ORDERS[norm], scale, gap_cost)
    path = save(model, tmp_path_factory.mktemp("forest"))
    problem = load_problem(path, x, **options)
    verifier = verifier_parts(problem, norm, 10**6).open(problem.classifier.served)

    for eps in (0.125, 0.25, 0.375, 0.5):
        found = verifier.verify(x, problem.prediction, eps, np.ones(len(x), bool), True)
        assert (found.confirmed != found.proven).all()
        # In L2 a length can round to eps from above, and then counts as within it.
        assert found.confirmed.tolist() == (np.float32(truth) <= eps).tolist()
        sizes = np.linalg.norm(changes(x, found.example, scale, gap_cost), ORDERS[norm], axis=1)
        assert (sizes <= eps * (1 + 2**-24) * found.confirmed).all()
        pairs = zip(run_onnx(model, x), run_onnx(model, found.example), strict=True)
        assert [flips(own, y[None])[0] for own, y in pairs] == found.confirmed.tolist()
    if norm == "linf":
        np.testing.assert_array_equal(margins(path, x, **options)["margin"], np.float32(truth))


@pytest.mark.parametrize("name", ["xgb100d4_magic", "xgb300d6_magic", "lgb200d6_letter"])
def test_every_row_of_the_models_with_exact_truth_is_settled_rightly(name):
    truth, model = np.load(shared(f"tables/{name}.npz")), shared(f"tables/{name}.onnx")
    x, eps, brittle = truth["x"], truth["eps"].item(), truth["brittle"]
    found = calibration.verify(model, x, eps=eps)
    assert found.confirmed.tolist() == brittle.tolist()
    assert found.proven.tolist() == (~brittle).tolist()
    assert np.abs(found.example - x)[brittle].max() <= eps + 1e-6
    assert (run_onnx(model, found.example[brittle]) != run_onnx(model, x[brittle])).all()


X, Y = datasets.load_wine(return_X_y=True)
X = np.float32((X - X.mean(0)) / X.std(0))


def exported(model, x, y, folder):
    with warnings.catch_warnings(action="ignore"):
        return save(to_onnx(model.fit(x, y), x[:1]), folder)


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestClassifier(9, max_depth=3, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
    ],
    ids=["forest", "boosting"],
)
def test_margins_of_three_classes_are_those_of_an_exact_solver(tmp_path, model):
    path, x = exported(model, X, Y, tmp_path), X[::30]
    found = margins(path, x)
    exact = [
        exact_forest_margin(path, *row, "linf") for row in zip(x, found["prediction"], strict=True)
    ]
    np.testing.assert_allclose(found["margin"], exact, atol=1e-5)
    assert (model.predict(found["example"]) != model.predict(x)).all()


def test_a_deep_tree_behind_an_imputer_and_a_scaler(tmp_path):
    """Its nearest leaf of another class has a closed form."""
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.normal(5, 3, (600, 4))), rng.integers(3, size=600)
    scaler, tree = StandardScaler(), DecisionTreeClassifier(random_state=0)
    path = exported(make_pipeline(SimpleImputer(), scaler, tree), x, y, tmp_path)
    nodes = tree.tree_
    assert nodes.n_leaves > 200

    def leaves(node, low, high):
        if nodes.children_left[node] < 0:
            return [(low, high, nodes.value[node].argmax())]
        cut = np.arange(4) == nodes.feature[node]
        level = nodes.threshold[node] * scaler.scale_ + scaler.mean_
        left = leaves(nodes.children_left[node], low, np.where(cut, level, high))
        return left + leaves(nodes.children_right[node], np.where(cut, level, low), high)

    low, high, classes = map(
        np.array, zip(*leaves(0, -np.full(4, np.inf), np.full(4, np.inf)), strict=True)
    )
    distances = np.maximum(low - x[:40, None], x[:40, None] - high).max(axis=2)
    exact = np.where(classes == y[:40, None], np.inf, distances).min(axis=1)
    np.testing.assert_allclose(margins(path, x[:40])["margin"], exact, atol=1e-5)


def test_a_verdict_under_a_tight_budget_is_sound_and_depends_on_no_other_row():
    x = np.load(shared("tables/xgb300d6_magic.npz"))["x"][:200]
    problem = load_problem(shared("tables/xgb300d6_magic.onnx"), x)

    def verdicts(nodes):
        verifier = verifier_parts(problem, "l2", nodes).open(problem.classifier.served)

        def of(rows):
            found = verifier.verify(x[rows], problem.prediction[rows], 0.1, np.ones(1, bool), True)
            return np.stack([found.confirmed, found.proven], axis=1)

        return of

    tight, ample = verdicts(4), verdicts(10**6)(np.arange(200))
    together = tight(np.arange(200))
    assert ample.any(axis=1).all()
    assert 0 < (~together.any(axis=1)).sum() < 100
    assert (together <= ample).all()
    np.testing.assert_array_equal(np.vstack([tight([row]) for row in range(200)]), together)
