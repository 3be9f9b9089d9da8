"""Cut-offs, labels and directions, against closed forms and the graph's own label."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.helper import make_node, make_tensor_value_info
from scipy.optimize import linprog, minimize
from scipy.special import expit, logit
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from sklearn.svm import SVC

import calibration
from calibration.inputs.problem import load_problem
from guard import Guard, GuardError
from guard.bundle.decision import EXEMPT, DecisionRule
from support.graphs import (
    DUAL_ORDERS,
    ORDERS,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    run_onnx,
    save,
)
from support.measuring import attack, clever
from support.scores import assert_gives_logits_back

X = random_rows(40, 6)
WEIGHT, BIAS = random_linear(4, features=6)
SLOPE = WEIGHT[:, 2]
Z = X @ SLOPE


def binary(form):
    """Models whose probability of class 1 is the sigmoid of Z."""
    both = np.c_[WEIGHT[:, 0], WEIGHT[:, 0] + SLOPE]
    if form == "column":
        nodes = [
            make_node("MatMul", ["x", "w"], ["z"]),
            make_node("Softmax", ["z"], ["p"]),
            make_node("Gather", ["p", "one"], ["y"], axis=1),
        ]
        return make_model(nodes, ["N", 6], ["N", 1], w=both, one=[1])
    weight = both if form == "Softmax" else SLOPE[:, None]
    return linear_model(weight, np.zeros(weight.shape[1]), form)


def exported(estimator, y, folder, x=X, **options):
    with warnings.catch_warnings(action="ignore"):
        return save(to_onnx(estimator.fit(x, y), x[:1], options=options or None), folder)


def check_sidecar_recovers_the_logits(problem):
    spec = problem.model.spec
    scores = problem.model.outputs(X)[spec.scores_output].reshape(len(X), -1)
    assert_gives_logits_back(scores, problem.model.logits(X), spec.activation)


@pytest.mark.parametrize("cutoffs", [None, [0.2], [0.7, 0.1, 0.4]])
@pytest.mark.parametrize(
    ("form", "norm"),
    [("Sigmoid", "linf"), ("Softmax", "l2"), ("Identity", "l1"), ("column", "linf")],
)
def test_the_margin_is_to_the_nearest_cutoff(tmp_path, form, norm, cutoffs):
    found = attack(save(binary(form), tmp_path), X, norm, cutoff=cutoffs)
    excess = Z[:, None] - logit(cutoffs or [0.5])
    assert found["prediction"].tolist() == (excess > 0).sum(1).tolist()
    exact = np.abs(excess).min(1) / np.linalg.norm(SLOPE, DUAL_ORDERS[norm])
    np.testing.assert_allclose(found["margin"], exact, rtol=0.02, atol=1e-5)


@pytest.mark.parametrize(
    ("norm", "cutoff"), [("linf", None), ("l2", 0.3), ("l1", [0.2, 0.4, 0.6, 0.9])]
)
def test_with_several_labels_it_is_to_the_first_change_of_any(tmp_path, norm, cutoff):
    model = save(linear_model(WEIGHT, BIAS, "Sigmoid"), tmp_path)
    found = attack(model, X, norm, multi_label=True, cutoff=cutoff)
    excess = X @ WEIGHT + BIAS - logit(cutoff or 0.5)
    assert found["prediction"].tolist() == (excess > 0).tolist()
    exact = (np.abs(excess) / np.linalg.norm(WEIGHT, DUAL_ORDERS[norm], axis=0)).min(1)
    np.testing.assert_allclose(found["margin"], exact, rtol=0.02, atol=1e-5)
    lower = clever(model, X[:3], norm, multi_label=True, cutoff=cutoff)["margin"]
    np.testing.assert_allclose(lower, exact[:3], rtol=0.02)


def test_a_flip_counts_in_one_direction_and_may_pass_a_band(tmp_path):
    names = ["grant", "review", "deny"]
    options = {"cutoff": [0.2, 0.6], "flips": "deny:grant", "class_names": names}
    found = attack(save(binary("Sigmoid"), tmp_path), X, **options)
    denied = expit(Z) > 0.6
    exact = np.where(denied, (Z - logit(0.2)) / np.abs(SLOPE).sum(), np.inf)
    np.testing.assert_allclose(found["margin"], exact, rtol=0.02)
    assert np.isnan(found["example"][~denied]).all()
    assert set(found["class"][denied]) == {"deny"}


def distance_to_class(x, target, norm):
    """Of the linear model's region for that class, by a general solver."""
    planes = (WEIGHT - WEIGHT[:, [target]]).T
    limits = -(planes @ x + BIAS - BIAS[target])
    if norm == "l2":
        region = {"type": "ineq", "fun": lambda step: limits - planes @ step}
        return minimize(lambda step: step @ step, np.zeros(6), constraints=region).fun ** 0.5
    if norm == "l1":
        return linprog(np.ones(12), np.c_[planes, -planes], limits).fun
    box = np.c_[np.r_[np.eye(6), -np.eye(6)], -np.ones(12)]
    rows = np.r_[np.c_[planes, np.zeros(4)], box]
    return linprog(np.eye(7)[6], rows, np.r_[limits, np.zeros(12)], bounds=(None, None)).fun


@pytest.mark.slow
@pytest.mark.parametrize("norm", ORDERS)
def test_a_flip_must_make_its_target_the_decision_among_all_classes(tmp_path, norm):
    model = save(linear_model(WEIGHT, BIAS), tmp_path)
    found = attack(model, X, norm, flips=[(3, 0), (2, 0), (2, 1)])
    targets = {3: [0], 2: [0, 1]}
    exact = [
        min((distance_to_class(x, target, norm) for target in targets.get(own, ())), default=np.inf)
        for x, own in zip(X, (X @ WEIGHT + BIAS).argmax(1), strict=True)
    ]
    np.testing.assert_allclose(found["margin"], exact, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "scorer"),
    [
        ({"cutoff": [0.2, 0.6]}, "gradient"),
        ({"cutoff": 0.2, "flips": {1: 0}}, "auto"),
        ({"multi_label": True, "bounds": (-6, 6)}, "gradient"),
    ],
)
def test_a_bundle_applies_its_rule_and_keeps_its_promise(tmp_path, options, scorer):
    multi_label = "multi_label" in options
    weight = WEIGHT[:, :3] if multi_label else SLOPE[:, None]
    model = save(linear_model(weight, np.zeros(weight.shape[1]), "Sigmoid"), tmp_path)
    rows = random_rows(380 if scorer == "gradient" else 700, 6)
    calibration.calibrate(model, rows, eps=0.2, scorer=scorer, out=tmp_path / "b", **options)
    x = random_rows(2000, 6, seed=5)
    verdicts = Guard.load(tmp_path / "b").predict(x)
    excess = x @ weight - logit(options.get("cutoff", 0.5))
    decision = excess > 0 if multi_label else (excess > 0).sum(1)
    assert verdicts.prediction.tolist() == decision.tolist()
    exact = (np.abs(excess) / np.abs(weight).sum(0)).min(1)
    if "flips" in options:
        exact[decision == 0] = EXEMPT
        assert not verdicts.risk[decision == 0].any()
    np.testing.assert_allclose(verdicts.margin, exact, rtol=0.02, atol=1e-4)
    assert verdicts.brittle[exact <= 0.2].mean() >= 0.95
    assert verdicts.brittle[exact > 0.2].mean() < 0.02


def with_label(comparison, cutoff):
    """The sigmoid of Z, and a label that compares it with a constant, or with the first feature."""
    nodes = [
        make_node("MatMul", ["x", "w"], ["z"]),
        make_node("Sigmoid", ["z"], ["y"]),
        make_node("Gather", ["x", "first"], ["term"], axis=1),
        make_node(comparison, ["y", "term" if cutoff is None else "cut"], ["above"]),
        make_node("Cast", ["above"], ["label"], to=TensorProto.INT64),
    ]
    model = make_model(nodes, ["N", 6], ["N", 1], w=SLOPE[:, None], cut=cutoff or 0.0, first=[0])
    model.graph.output.append(make_tensor_value_info("label", TensorProto.INT64, ["N", 1]))
    return model


def test_the_graphs_own_cutoff_is_guarded_and_only_the_usual_one_gives_way(tmp_path):
    model = save(with_label("Greater", 0.2), tmp_path)
    assert load_problem(model, X).rule.cutoffs == (0.2,)
    with pytest.raises(GuardError, match=r"'label' differs.*--drop-output"):
        load_problem(model, X, cutoff=0.7)
    problem = load_problem(model, X, cutoff=0.7, drop_output="label")
    assert (problem.rule.cutoffs, [each.name for each in problem.model.spec.outputs]) == (
        (0.7,),
        ["y"],
    )
    assert not load_problem(save(with_label("Greater", 0.5), tmp_path), X, cutoff=0.7).warnings


def test_a_label_that_no_cutoff_gives_is_refused(tmp_path):
    with pytest.raises(GuardError, match=r"'label' differs.*--cutoff"):
        load_problem(save(with_label("Greater", None), tmp_path), X)


@pytest.mark.slow
def test_an_svms_label_is_guarded_where_its_probabilities_disagree(tmp_path):
    x = random_rows(400, 6)
    svm = SVC(probability=True, class_weight={0: 1, 1: 8}, random_state=0)
    model = exported(svm, x @ SLOPE + 2 * random_rows(400, 1, seed=3)[:, 0] > 2, tmp_path, x)
    assert (svm.predict(x) != svm.predict_proba(x).argmax(1)).any()
    assert load_problem(model, x).prediction.tolist() == svm.predict(x).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("classes", [3, 4])
def test_an_svm_that_scores_each_pair_of_classes_is_read_by_its_votes(tmp_path, classes):
    svm = SVC(kernel="linear", decision_function_shape="ovo")
    model = exported(svm, np.arange(40) % classes, tmp_path)
    x = random_rows(500, 6, seed=2)
    problem = load_problem(model, x)
    assert problem.prediction.tolist() == svm.predict(x).tolist()
    check_sidecar_recovers_the_logits(problem)
    found = attack(model, x[:16], effort="fast")
    assert (svm.predict(found["example"]) != svm.predict(x[:16])).all()
    assert np.mean(svm.predict((found["example"] + x[:16]) / 2) == svm.predict(x[:16])) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("cutoff", [None, 0.25])
def test_a_forests_one_output_is_a_probability_and_a_tie_does_not_exceed_the_cutoff(
    tmp_path, cutoff
):
    model = exported(RandomForestRegressor(4, random_state=0), Z > 0, tmp_path)
    level = cutoff or 0.5
    x = random_rows(60, 6, seed=2)
    shares = run_onnx(model, x)[:, 0]
    assert (shares == level).any()
    found = attack(model, x, effort="fast", cutoff=cutoff)
    assert found["prediction"].tolist() == (shares > level).tolist()
    assert ((run_onnx(model, found["example"])[:, 0] > level) != (shares > level)).all()
    check_sidecar_recovers_the_logits(load_problem(model, x))


def test_a_logit_that_happens_to_lie_in_the_unit_interval_stays_a_logit(tmp_path):
    x = X[(Z > 0) & (Z < 0.5)]
    assert load_problem(save(binary("Identity"), tmp_path), x).prediction.all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "estimator", [LogisticRegression(), RandomForestClassifier(5, random_state=0)]
)
def test_a_graph_that_gives_several_labels_needs_no_flag(tmp_path, estimator):
    tags = (X @ WEIGHT > 0).astype(int)
    tagger = MultiOutputClassifier(estimator)
    problem = load_problem(exported(tagger, tags, tmp_path, zipmap=False), (X, tags))
    assert problem.prediction.tolist() == tagger.predict(X).tolist()
    assert problem.accuracy == tagger.score(X, tags)
    served = problem.model.outputs(X)["probabilities"]
    np.testing.assert_allclose(served, np.stack(tagger.predict_proba(X), 1), atol=1e-5)
    check_sidecar_recovers_the_logits(problem)


def test_class_names_match_labels_in_their_own_order(tmp_path):
    (tmp_path / "names.txt").write_text("zu\u00a0gut\r\nbad\r\n", "utf-8-sig")
    labels = np.where(Z > 0, "bad", "zu\u00a0gut")
    model = save(binary("Softmax"), tmp_path)
    with pytest.raises(GuardError, match=r"accuracy is 0\.0%.*--class-names"):
        load_problem(model, (X, labels))
    for names in (tmp_path / "names.txt", "zu\u00a0gut, bad"):
        problem = load_problem(model, (X, labels), class_names=names)
        assert (problem.accuracy, problem.class_name(0)) == (1, "zu\u00a0gut")


@pytest.mark.parametrize(
    ("classes", "flags", "cause"),
    [
        (2, "--cutoff 20", "--cutoff is 20; give a probability between 0 and 1"),
        (2, "--cutoff 0.2,0", "--cutoff is 0; give"),
        (4, "--cutoff 0.2", "ranks 4 classes; leave it out, or give --multi-label"),
        (4, "--multi-label", "chooses one class"),
        (2, "--flips 1:2", "the class '2'; give a class from 0 to 1"),
        (2, "--flips bad:god --class-names good,bad", "'god'; give a class from 0 to 1, or one of"),
        (2, "--flips 1", "give FROM:TO"),
        (2, "--flips 1:1", "to itself"),
        (2, "--class-names a,b,c", "3 names, but the model has 2 classes"),
        (2, "--class-names a,a", "a name of its own"),
        (2, "--class-names nowhere.txt", "cannot read --class-names"),
        (2, "--integer agee", "--integer names 'agee'; give a feature's number"),
        (2, "--integer 0", "has fractions; leave it out of --integer"),
        (2, "--categorical 0=-1", "give one above 0"),
        (2, "--may-be-missing 0", "takes no missing values there"),
    ],
)
def test_a_wrong_flag_gets_its_cause_and_remedy(guard, tmp_path, classes, flags, cause):
    model = save(linear_model(WEIGHT[:, :classes], BIAS[:classes], "Softmax"), tmp_path)
    np.save(tmp_path / "x.npy", X)
    code, _, err = guard(
        "margins", model, tmp_path / "x.npy", "-o", tmp_path / "o.npz", *flags.split()
    )
    assert (code, len(err.splitlines())) == (2, 1)
    assert cause in err


@given(st.integers(0, 10_000), st.sampled_from(["softmax", "sigmoid", "votes"]), st.integers(1, 3))
def test_a_rules_scores_are_affine_and_rank_its_decision_first(seed, link, count):
    rng = np.random.default_rng(seed)
    cutoffs = tuple(np.sort(rng.uniform(0.01, 0.99, count)).tolist())
    rule = DecisionRule(cutoffs, flips=((count, 0),), link=link)
    logits = np.float32(rng.uniform(-1, 2, (20, 2)))
    shares = {"softmax": expit(logits[:, 1] - logits[:, 0]), "sigmoid": expit(logits[:, 1])}
    decision = (shares.get(link, logits[:, 1])[:, None] > cutoffs).sum(1).tolist()
    assert (
        rule.decide(logits).tolist() == rule.decision_scores(logits).argmax(1).tolist() == decision
    )
    matrix, offset = rule.affine(2)
    np.testing.assert_allclose(logits @ matrix + offset, rule.scores(logits), atol=1e-5)
