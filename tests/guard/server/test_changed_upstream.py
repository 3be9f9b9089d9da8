"""A sidecar in front of scikit-learn's own models, which are changed at random."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tritonclient.grpc import InferResult
from tritonclient.grpc import service_pb2 as pb

import calibration
from guard import Guard
from guard.bundle.folder import read_bundle
from support.bundles import NO_CHECKS, PLAIN, save_bundle
from support.graphs import save
from support.running import eventually, serving
from support.wire import MockUpstream, call, infer, infer_request

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(600, 5))
# Thousandths, a skewed amount, years, a count, and plain numbers.
X = np.float32(
    np.c_[
        Z[:, 0] / 1e3,
        1e4 * np.exp(Z[:, 1] / 2),
        2000 + 8 * Z[:, 2],
        np.rint(9 + 3 * Z[:, 3]),
        Z[:, 4],
    ]
)
SCORE = Z @ [1, -1, 0.8, 0.7, 0.5] + Z[:, 0] * Z[:, 2] + 0.3 * RNG.normal(size=len(Z))
ESTIMATORS = {
    "linear": (LogisticRegression(C=100), SCORE > 0),
    "network": (MLPClassifier((12,), solver="lbfgs", random_state=0), np.digitize(SCORE, [-1, 1])),
    "boosted": (GradientBoostingClassifier(n_estimators=12, learning_rate=0.8), SCORE > 0),
    "forest": (RandomForestClassifier(5, max_depth=4, random_state=0), np.digitize(SCORE, [-1, 1])),
}
# Each is also served as a bundle of the time before probes.npz said where the data lies.
NAMES = [*ESTIMATORS, *(f"{name}-stored" for name in ESTIMATORS)]


def natively(pipeline):
    """Probabilities that are computed in float64, and rounded to six places."""
    return lambda x: pipeline.predict_proba(np.float64(x)).round(6)


@pytest.fixture(scope="module")
def fitted():
    with warnings.catch_warnings(action="ignore"):
        return {
            name: make_pipeline(StandardScaler(), estimator.set_params(random_state=0)).fit(
                np.float64(X), np.int64(labels)
            )
            for name, (estimator, labels) in ESTIMATORS.items()
        }


@pytest.fixture(scope="module")
def folder(fitted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    for name, pipeline in fitted.items():
        model = to_onnx(pipeline, X[:1], options={"zipmap": False})
        for node in model.graph.node:
            for ends in (node.input, node.output):
                ends[:] = [{"X": "x", "probabilities": "y"}.get(end, end) for end in ends]
        model.graph.input[0].name, model.graph.output[1].name = "x", "y"
        options = NO_CHECKS if name in ("boosted", "forest") else PLAIN
        options = {"eps": 0.15, "scale": "std", "recall": 0.8, "effort": "fast", **options}
        calibration.calibrate(save(model, folder), X[:200], out=folder / name, **options)
        bundle = read_bundle(folder / name)
        probes = {key: bundle.arrays("probes.npz")[key] for key in ("input", "logits")}
        save_bundle(bundle, folder / f"{name}-stored", probes)
    return folder


@pytest.fixture(scope="module")
def both(fitted, folder):
    upstream = MockUpstream(None)
    upstream.models = {name: natively(fitted[name.removesuffix("-stored")]) for name in NAMES}
    flags = ["--allow-model-control", "--probe-seconds", 1e5]
    with upstream.listening():
        yield upstream, ["--upstream", upstream.address, *flags]


def one_weight(pipeline, rng):
    estimator = pipeline[-1]
    if hasattr(estimator, "estimators_"):
        tree = rng.choice(np.ravel(estimator.estimators_)).tree_
        leaf = tree.value[rng.choice(np.flatnonzero(tree.feature < 0)), 0]
        leaf[:] = np.roll(leaf, 1) if len(leaf) > 1 else leaf + rng.normal()
    else:
        layers = getattr(estimator, "coefs_", None) or [estimator.coef_]
        layer = layers[rng.integers(len(layers))]
        layer.flat[rng.integers(layer.size)] += layer.std() * rng.normal(0, 0.5)
    return natively(pipeline)


def one_split(pipeline, rng):
    tree = rng.choice(np.ravel(pipeline[-1].estimators_)).tree_
    tree.threshold[rng.choice(np.flatnonzero(tree.feature >= 0))] += rng.normal(0, 0.5)
    return natively(pipeline)


def one_column_dropped(pipeline, rng):
    is_dropped = np.arange(X.shape[1]) == rng.integers(X.shape[1])
    return lambda x: natively(pipeline)(np.where(is_dropped, X.mean(axis=0), x))


def two_classes_swapped(pipeline, rng):
    order = np.arange(len(pipeline.classes_))
    pair = rng.choice(order, 2, replace=False)
    order[pair] = order[pair[::-1]]
    return lambda x: natively(pipeline)(x)[:, order]


@pytest.mark.parametrize("name", NAMES)
def test_a_change_to_one_decision_in_a_hundred_is_noticed_before_any_row_passes(
    fitted, folder, both, name
):
    (upstream, flags), pipeline = both, fitted[name.removesuffix("-stored")]
    rng, original = np.random.default_rng(1), natively(pipeline)
    clear = X[~Guard.load(folder / name).predict(X).brittle]
    decisions = original(X).argmax(1)
    changes = {one_weight: 4, one_column_dropped: 2, two_classes_swapped: 1}
    changes[one_split] = 4 * hasattr(pipeline[-1], "estimators_")
    with serving(folder / name, *flags) as sidecar:

        def flagged(scores, rows):
            upstream.models[name] = scores
            call(sidecar.grpc, pb.RepositoryModelLoadRequest(), "RepositoryModelLoad")
            return infer(sidecar.grpc, rows, model=name).as_numpy("guard_brittle")

        for change, count in changes.items():
            drawn = (change(copy.deepcopy(pipeline), rng) for _ in range(500))
            telling = (f for f in drawn if np.mean(f(X).argmax(1) != decisions) >= 0.01)
            for changed in (next(telling) for _ in range(count)):
                # The row that gives it away least, so that it takes the probes to notice.
                row = clear[[np.abs(changed(clear) - original(clear)).max(axis=1).argmin()]]
                assert flagged(changed, row).all(), change.__name__
                assert sidecar.metric("guard_calibration_stale") == 1
                assert not flagged(original, row).any()
        assert not flagged(original, X).all()
        assert sidecar.metric("guard_calibration_stale") == 0


@pytest.mark.parametrize("name", ["network", "boosted"])
def test_no_row_on_a_split_or_far_out_makes_the_right_model_stale(fitted, folder, both, name):
    (upstream, flags), pipeline = both, fitted[name]
    upstream.models[name] = natively(pipeline)
    rng, scaler = np.random.default_rng(2), pipeline[0]
    if name == "boosted":
        rows = X[:120].copy()
        for row, estimator in zip(rows, np.resize(pipeline[-1].estimators_, 120), strict=True):
            tree = estimator.tree_
            for node in rng.permutation(np.flatnonzero(tree.feature >= 0)):
                place = tree.feature[node]
                row[place] = tree.threshold[node] * scaler.scale_[place] + scaler.mean_[place]
    else:  # Far along the boundary, where large terms cancel.
        far = rng.normal(size=(2, 120, 5)) * 10 ** rng.uniform(2, 8, (120, 1))
        ends = scaler.mean_ + scaler.scale_ * far
        for _ in range(60):
            middle = ends.mean(axis=0)
            is_first = (pipeline.predict(middle) == pipeline.predict(ends[0]))[:, None]
            ends = np.where([is_first, ~is_first], middle, ends)
        rows = np.float32(ends[0])
    with serving(folder / name, *flags) as sidecar:
        for some in np.split(rows, 40):
            infer(sidecar.grpc, some, model=name)
        assert sidecar.metric("guard_uncovered_predictions_total", reason="reply_mismatch") > 3
        assert sidecar.metric("guard_uncovered_predictions_total", reason="stale_model") == 0


def test_a_reply_that_differs_keeps_the_model_stale_until_that_row_agrees_again(linear):
    x = np.float32(Z[:40, :1].repeat(12, axis=1))
    x = x[~Guard.load(linear.bundle).predict(x).brittle]
    rare, others, probes = x[:1], x[1:], []

    def on_one_row(rows):
        return linear.logits(rows) + np.float32([0.1, 0, 0, 0, 0]) * (rows == rare).all(1)[:, None]

    upstream = MockUpstream(on_one_row)
    upstream.before_reply = lambda request, _: probes.append(request.id == "guard-probe")
    flags = ["--probe-seconds", 0.02]
    with (
        upstream.listening(),
        serving(linear.bundle, "--upstream", upstream.address, *flags) as sidecar,
    ):
        assert not infer(sidecar.grpc, others).as_numpy("guard_brittle").any()
        assert infer(sidecar.grpc, rare).as_numpy("guard_brittle").all()
        probes.clear()
        while sum(probes) < 10:  # These all pass.
            assert infer(sidecar.grpc, others).as_numpy("guard_brittle").all()
        upstream.scores = linear.logits
        eventually(lambda: not infer(sidecar.grpc, x).as_numpy("guard_brittle").any())


def test_a_clients_own_parameter_changes_only_its_own_rows(linear):
    x = np.float32(Z[:40, :1].repeat(12, axis=1))
    usual = Guard.load(linear.bundle).predict(x).brittle.tolist()
    upstream = MockUpstream(linear.logits)
    upstream.versions["sharp"] = lambda rows: 100 * linear.logits(rows)
    upstream.before_reply = lambda request, _: setattr(
        request, "model_version", "sharp" * ("temperature" in request.parameters)
    )
    sharp = infer_request(x, parameters={"temperature": {"double_param": 0.01}})
    with (
        upstream.listening(),
        serving(linear.bundle, "--upstream", upstream.address) as sidecar,
        ThreadPoolExecutor(4) as pool,
    ):
        replies = list(pool.map(call, [sidecar.grpc] * 20, [sharp, infer_request(x)] * 10))
    flags = [InferResult(reply).as_numpy("guard_brittle").tolist() for reply in replies]
    assert flags == [[True] * len(x), usual] * 10
