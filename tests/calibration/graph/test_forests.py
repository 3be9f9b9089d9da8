"""Proofs for trees in every export and behind every monotone map, against enumeration."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.tree import DecisionTreeClassifier

import calibration
from calibration.inputs.problem import load_problem
from guard import Guard
from support.composed import F32, I64, ML, Builder, session, trees
from support.graphs import save
from support.measuring import margins

GRID = np.float32(np.indices((9, 9)).reshape(2, -1).T)
NOISE = np.random.default_rng(0).gumbel(size=(81, 3))
THREE = ((GRID - 4) @ [[1, -0.5, -0.5], [0, 1, -1]] + NOISE).argmax(1)
# The rows are whole and the thresholds halves or wholes, so these meet every cell within 1.2.
STEPS = np.float32(np.indices((9, 9)).reshape(2, -1).T - 4) * np.float32(0.29)


def forest():
    return ensemble.RandomForestClassifier(5, max_depth=3, random_state=0)


def boosted(**options):
    return ensemble.GradientBoostingClassifier(n_estimators=8, random_state=0, **options)


def voting(how):
    tree = DecisionTreeClassifier(max_depth=4, random_state=0)
    members = [("a", boosted()), ("b", tree), ("c", forest())]
    return ensemble.VotingClassifier(members, voting=how, flatten_transform=False)


MODELS = {
    "confident": (boosted(learning_rate=8), 2),
    "bagging": (ensemble.BaggingClassifier(n_estimators=5, random_state=0), 3),
    "adaboost": (ensemble.AdaBoostClassifier(n_estimators=6, random_state=0), 3),
    "soft voting": (voting("soft"), 3),
    "hard voting": (voting("hard"), 3),
    "sigmoid": (CalibratedClassifierCV(boosted(), cv=2, ensemble=False), 3),
    "isotonic, averaged": (CalibratedClassifierCV(forest(), method="isotonic", cv=2), 2),
}


def assert_exact(model, x, found, steps=STEPS):
    opened = session(model)

    def label(rows):
        return opened.run(None, {opened.get_inputs()[0].name: rows})[0].ravel()

    brittle = [(label(row + steps) != own).any() for row, own in zip(x, label(x), strict=True)]
    assert found.confirmed.tolist() == brittle == (~found.proven).tolist()
    assert 0 < sum(brittle) < len(x)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_every_verdict_is_that_of_enumeration(tmp_path, name):
    estimator, classes = MODELS[name]
    fitted = estimator.fit(GRID, THREE if classes == 3 else (THREE == 0).astype(int))
    model = to_onnx(fitted, GRID, target_opset={"": 18, ML: 3})
    assert_exact(model, GRID, calibration.verify(save(model, tmp_path), GRID, eps=1.2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_isolation_forest_is_served_with_proofs(tmp_path):
    fitted = ensemble.IsolationForest(n_estimators=4, random_state=0).fit(GRID)
    model, out = to_onnx(fitted, GRID, target_opset={"": 18, ML: 3}), tmp_path / "b"
    calibration.calibrate(save(model, tmp_path), GRID, eps=0.4, out=out)
    found = Guard.load(out).predict(GRID, outputs=["guard_proven", "guard_confirmed"])
    line = np.linspace(-0.4, 0.4, 81, dtype=np.float32)
    assert_exact(model, GRID, found, np.stack(np.meshgrid(line, line), -1).reshape(-1, 2))
    assert found.brittle.tolist() == found.confirmed.tolist()


def test_tree_ensemble_of_opset_5_with_a_set_of_categories(tmp_path):
    b, tensor = Builder(21, 5), numpy_helper.from_array
    sums = b.TreeEnsemble(
        b.input("x"),
        domain=ML,
        n_targets=1,
        tree_roots=[0, 2],
        nodes_featureids=[0, 1, 1],
        nodes_modes=tensor(np.uint8([1, 3, 6])),
        nodes_splits=tensor(np.float32([4.5, 1.5, 0])),
        membership_values=tensor(np.float32([5, 6, 8, np.nan])),
        nodes_trueleafs=[0, 1, 1],
        nodes_truenodeids=[1, 1, 3],
        nodes_falseleafs=[1, 1, 1],
        nodes_falsenodeids=[0, 2, 4],
        leaf_targetids=[0] * 5,
        leaf_weights=tensor(np.float32([-1, 3, -4, 2, -2])),
    )
    model = b.model(label=b.Greater(sums, 0.0), y=sums)
    found = calibration.verify(save(model, tmp_path), GRID, eps=1, integer=[0, 1])
    assert_exact(model, GRID, found, np.float32(np.indices((3, 3)).reshape(2, -1).T - 1))


def one_split(cut, mode="BRANCH_LT", kind=F32, inside=None):
    b = Builder()
    x = b.input("x", kind)
    splits = {"nodes_values": [float(cut), 0, 0], "nodes_modes": [mode, "LEAF", "LEAF"]}
    splits |= {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0] * 3}
    splits |= {"nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]}
    leaves = {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0]}
    x = b.Cast(x if inside is None else b.Cast(x, to=inside), to=F32)
    sums = b.TreeEnsembleRegressor(
        x, domain=ML, n_targets=1, target_weights=[-2.0, 2.0], **splits, **leaves
    )
    return b.model(y=sums)


@pytest.mark.parametrize("mode", ["BRANCH_LT", "BRANCH_LEQ"])
@pytest.mark.parametrize(("cut", "eps"), [("5.3", "0.1"), ("-0.7", "0.3"), ("1234.56", "0.01")])
def test_a_change_of_exactly_eps_in_the_users_decimals_is_within_eps(tmp_path, mode, cut, eps):
    """The threshold itself lies on one side, so from the other it is just out of reach."""
    values = [float(Decimal(cut) + n * Decimal(eps)) for n in (-2, -1, 1, 2)]
    data, model = pd.DataFrame({"a": values, "b": 0.5}), save(one_split(cut, mode), tmp_path)
    reaches = 1 if mode == "BRANCH_LT" else 2
    found = calibration.verify(model, data, eps=float(eps))
    assert (found.confirmed[reaches], found.proven[[0, 3]].all()) == (True, True)
    assert margins(model, data)["margin"][reaches] <= float(eps)


def test_a_split_on_a_large_whole_number_is_seen_and_an_overflow_is_never_proven(tmp_path):
    x = np.array([[10**9, 0], [2 * 10**8, 1], [2 * 10**9, 2]])
    options = {"eps": 0.2, "scale": {0: 1e9}}
    found = calibration.verify(save(one_split(1.1e9, kind=I64), tmp_path), x, **options)
    assert (found.confirmed.tolist(), found.proven.tolist()) == ([1, 0, 0], [0, 1, 1])
    narrow = save(one_split(1.1e9, kind=I64, inside=TensorProto.INT32), tmp_path)
    assert calibration.verify(narrow, x, **options).proven.tolist() == [0, 1, 0]


def test_trees_on_pixels_move_by_whole_levels(tmp_path):
    x = np.uint8([[level, 3] for level in range(96, 106)])
    model = save(one_split(100.5, "BRANCH_LEQ", TensorProto.UINT8), tmp_path)
    for levels, expected in ((1.6, (100, 101)), (3, range(98, 104))):
        found = calibration.verify(model, x, eps=levels / 255)
        assert found.confirmed.tolist() == np.isin(x[:, 0], expected).tolist()
        assert (found.proven != found.confirmed).all()


def test_a_map_that_is_not_monotone_gets_no_proofs(tmp_path):
    b = Builder()
    sums = trees(b, b.input("x"), 1, np.random.default_rng(0))
    problem = load_problem(save(b.model(y=b.Mul(b.Sin(sums), 5.0)), tmp_path), GRID / 8 + 1)
    assert "Sin follows the trees" in problem.proof_model.why_not
