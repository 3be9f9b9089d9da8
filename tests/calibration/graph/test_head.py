"""Heads that need a flag, and the rules that are read off a graph."""

import numpy as np
import pytest
from scipy.special import softmax
from skl2onnx import to_onnx
from sklearn.cluster import KMeans
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import calibration
from calibration.inputs.problem import load_problem
from guard import Client, Guard, GuardError
from support.composed import HEADS, ML, Builder, trees
from support.graphs import exact_margin, random_linear, random_rows, run_onnx, save
from support.measuring import attack
from support.running import eventually, serving
from support.wire import MockUpstream

X = random_rows(40, 2)
WEIGHT, BIAS = random_linear(3, 2)
Z = X @ WEIGHT + BIAS
CLASSES = Z.argmax(1)


def ending_in(head, folder, classes=3, scale=1):
    b = Builder()
    logits = b.Gemm(b.input("x"), scale * WEIGHT[:, :classes], scale * BIAS[:classes])
    return save(b.model(**head(b, logits)), folder)


def exported(estimator, folder, y=CLASSES, **options):
    opsets = {"": 18, ML: 3}
    return save(
        to_onnx(estimator.fit(X, y), X, options=options or None, target_opset=opsets), folder
    )


@pytest.mark.parametrize(
    ("head", "classes", "names"),
    [
        ("weighted classes", 3, "'label' differs.*--output.*--drop-output"),
        ("merged classes", 3, "'label' differs.*--drop-output"),
        ("a narrow band", 1, "'label' differs.*--drop-output"),
        ("a wave", 1, "'label' goes through Sin.*--drop-output"),
        ("the top two", 3, "'which' has its 2 highest.*--top-k 1"),
        ("several sigmoids", 3, "'p' gives each class.*--multi-label.*--top-k 1"),
        ("softmax", 1, "'y' is the same for every row"),
    ],
)
def test_a_stop_names_the_output_and_the_flag(tmp_path, head, classes, names):
    with pytest.raises(GuardError, match=names):
        load_problem(ending_in(HEADS[head].write, tmp_path, classes), X)


def test_each_remedy_guards_what_it_says(tmp_path):
    def weighted(b, z):
        p = b.Softmax(z)
        return {"label": b.ArgMax(b.Mul(p, [1.0, 9, 1]), axis=1, keepdims=0), "p": p}

    model, costly = ending_in(weighted, tmp_path), (Z + np.log([1, 9, 1])).argmax(1)
    assert (costly != CLASSES).any()
    assert load_problem(model, X, output="label").prediction.tolist() == costly.tolist()
    dropped = load_problem(model, X, drop_output="label")
    assert dropped.prediction.tolist() == CLASSES.tolist()
    assert [each.name for each in dropped.model.spec.outputs] == ["p"]
    with pytest.raises(GuardError, match=r"--drop-output names 'lable'; give one of"):
        load_problem(model, X, drop_output="lable")


def test_of_two_labels_without_scores_the_user_chooses(tmp_path):
    def head(b, logits):
        return {"a": b.ArgMax(logits, axis=1), "b": b.ArgMax(b.Gemm("x", -WEIGHT, -BIAS), axis=1)}

    model = ending_in(head, tmp_path)
    with pytest.raises(GuardError, match=r"'b'.*--output"):
        load_problem(model, X)
    found = calibration.verify(model, X, eps=0.1, output="b")
    assert found.prediction.tolist() == Z.argmin(1).tolist()


def test_sorted_scores_are_not_taken_for_the_classes(tmp_path):
    def sorting(b, z):
        return dict(zip(("top", "which"), b.TopK(b.Softmax(z), [2], outputs=2), strict=True))

    found = attack(ending_in(sorting, tmp_path), X, top_k=1)
    assert found["prediction"].tolist() == CLASSES.tolist()
    np.testing.assert_allclose(found["margin"], exact_margin(WEIGHT, BIAS, X), 1e-3, 1e-5)


@pytest.mark.parametrize("head", ["softmax twice", "softmax by hand", "percent"])
def test_a_saturated_rising_map_hides_no_margin(tmp_path, head):
    found = attack(ending_in(HEADS[head].write, tmp_path, scale=30), X)
    np.testing.assert_allclose(found["margin"], exact_margin(WEIGHT, BIAS, X), 1e-3, 1e-5)


def test_scores_that_tie_are_decided_as_a_client_would_and_get_no_proofs(tmp_path):
    model = ending_in(HEADS["several sigmoids"].write, tmp_path, scale=100)
    problem, shown = load_problem(model, X, top_k=1), run_onnx(model, X).argmax(1)
    assert (shown != CLASSES).any()
    assert problem.prediction.tolist() == shown.tolist()
    assert "tie" in problem.proof_model.why_not


@pytest.mark.parametrize(
    ("head", "classes", "rule"),
    [
        ("a cut in words", 1, {"cutoffs": (0.2,)}),
        ("abstention", 3, {"min_confidence": 0.7}),
        ("several labels", 3, {"cutoffs": (0.3, 0.5, 0.8)}),
    ],
)
def test_a_rule_is_read_off_the_graph_though_no_row_comes_near_it(tmp_path, head, classes, rule):
    far = np.float32([[40, 40]] * 3)
    found = load_problem(ending_in(HEADS[head].write, tmp_path, classes), far).rule
    assert {name: getattr(found, name) for name in rule} == rule


def test_labels_are_matched_through_the_graphs_own_names(tmp_path):
    problem = load_problem(
        ending_in(HEADS["words"].write, tmp_path), (X, np.array(["d", "b", "a"])[CLASSES])
    )
    assert (problem.accuracy, problem.class_name(2)) == (1, "a")


def test_an_embedding_beside_a_label_is_not_taken_for_the_scores(tmp_path):
    b = Builder()
    embedding = b.MatMul(b.input("x"), np.c_[np.eye(2), np.ones((2, 3))])
    logits = b.Gemm(embedding, np.r_[WEIGHT, np.zeros((3, 3))], BIAS)
    model = save(b.model(embedding=embedding, label=b.ArgMax(logits, axis=1)), tmp_path)
    assert load_problem(model, X).prediction.tolist() == CLASSES.tolist()


def test_a_label_that_a_feature_overrides_is_refused(tmp_path):
    b = Builder()
    p = b.Softmax(b.Gemm(x := b.input("x"), WEIGHT, BIAS))
    is_special = b.Equal(b.Gather(x, 0, axis=1), 7.0)
    label = b.Where(is_special, 0, b.ArgMax(p, axis=1, keepdims=0))
    with pytest.raises(GuardError, match="'label' goes through Equal"):
        load_problem(save(b.model(label=label, p=p), tmp_path), X)


def test_an_input_that_is_only_echoed_is_no_decision(tmp_path):
    b = Builder()
    z = b.Gemm(x := b.input("x"), WEIGHT[:, :1], BIAS[:1])
    model = b.model(label_echo=b.Cast(b.Gather(x, [1], axis=1), to=9), x_echo=x, p=b.Sigmoid(z))
    assert load_problem(save(model, tmp_path), X).prediction.tolist() == (Z[:, 0] > 0).tolist()


def test_a_regressor_on_0_and_1_needs_its_type(tmp_path):
    b, x = Builder(), np.float32(np.random.default_rng(0).uniform(1, 2, (40, 2)))
    sums = trees(b, b.input("x"), 1, np.random.default_rng(1))
    spread = run_onnx(b.model(y=sums), x)
    scaled = b.Sub(b.Mul(b.Sub(sums, spread.min()), 1.2 / np.ptp(spread)), 0.1)
    model = save(b.model(y=scaled), tmp_path)
    with pytest.raises(GuardError, match="--score-type probability"):
        load_problem(model, x)
    for kind, cut in (("probability", 0.5), ("logit", 0)):
        found = load_problem(model, x, score_type=kind).prediction
        assert found.tolist() == (run_onnx(model, x)[:, 0] > cut).tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_exports_of_scikit_learn_are_guarded_by_their_own_predictions(tmp_path):
    def assert_same(estimator, model, **options):
        pairs = set(
            zip(load_problem(model, x, **options).prediction, estimator.predict(x), strict=True)
        )
        assert len(pairs) == len(dict(pairs)) == len({own for _, own in pairs}) > 1

    x, noisy = 1.5 * random_rows(600, 2, seed=7), np.arange(40) % 3
    assert_same(svm := SVC(), exported(svm, tmp_path, noisy))  # Its scores break ties otherwise.
    assert_same(clusters := KMeans(3, random_state=0), exported(clusters, tmp_path))
    assert_same(fit := LogisticRegression(), exported(fit, tmp_path, zipmap="columns"))
    forest = IsolationForest(n_estimators=4, random_state=0)
    assert_same(forest, exported(forest, tmp_path, score_samples=True), output="score_samples")
    model = exported(svm := SVC(probability=True, random_state=0), tmp_path, noisy)
    with pytest.raises(GuardError, match="'output_label' differs"):
        load_problem(model, x)
    assert_same(svm, model, output="output_label")

    tags = (X > 0).astype(int)
    model = exported(
        forest := RandomForestClassifier(3, random_state=0), tmp_path, tags, zipmap=False
    )
    assert load_problem(model, x).prediction.tolist() == forest.predict(x).tolist()


@pytest.mark.slow
def test_a_sidecar_takes_the_logits_that_a_reply_hides_from_the_bundles_copy(tmp_path):
    model, x = ending_in(HEADS["softmax twice"].write, tmp_path), random_rows(300, 2, seed=3)
    quick = {"effort": "fast", "adaptive_attack": False, "clever": False, "scorer": "logit"}
    calibration.calibrate(model, x, eps=0.5, out=tmp_path / "b", **quick)
    embedded = Guard.load(tmp_path / "b").predict(X)

    def scores(rows):
        is_retrained = (rows == X[0]).all(axis=1, keepdims=True)
        return np.where(is_retrained, np.float32(softmax([0, 0, 0.1])), run_onnx(model, rows))

    with (
        MockUpstream(scores).listening() as upstream,
        serving(tmp_path / "b", "--upstream", upstream.address) as server,
        Client(server.grpc) as client,
    ):
        eventually(lambda: not client.predict(X[1:]).uncovered.any())
        np.testing.assert_allclose(client.predict(X[1:]).margin, embedded.margin[1:], 1e-4)
        assert client.predict(X).uncovered.all()
