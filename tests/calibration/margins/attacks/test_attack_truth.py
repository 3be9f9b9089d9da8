"""The attack on real models, against exact solvers, proofs, other attacks and published figures."""

import csv
from functools import cache

import numpy as np
import pytest

from calibration.inputs.problem import load_problem
from calibration.margins.attacks.efforts import EFFORTS
from guard.detection.verdicts import logit_margin
from support.graphs import ORDERS, run_onnx
from support.measuring import attack, images
from support.outside import RESNET, shared

pytestmark = pytest.mark.slow

VERIFIED = {
    "resnet_2b.onnx": ("cifar10", RESNET),
    "resnet_4b.onnx": ("cifar10", RESNET),
    "cifar_base_kw.onnx": ("cifar10", {"mean": (0.485, 0.456, 0.406), "std": 0.225}),
    "mnist_relu_9_200.onnx": ("mnist", {}),
    "mnist_wk17a_eps0.1.onnx": ("mnist", {}),
}


def verified(model, verdict, effort, among=slice(None)):
    """Our margins on the rows with that verdict, and the file's eps and exact margins."""
    with shared("truth/verified_linf.csv").open() as file:
        rows = [r for r in csv.DictReader(file) if (r["model"], r["verdict"]) == (model, verdict)]
    rows = np.array(rows)[among]
    data, options = VERIFIED[model]
    x = images(data, [int(row["row"]) for row in rows])
    margin = attack(shared(f"models/{model}"), x, "linf", effort, **options)["margin"]
    return margin, *(
        np.array([float(r[k] or "nan") for r in rows]) for k in ("eps", "exact_margin")
    )


@pytest.fixture(scope="module")
def peers():
    return np.load(shared("truth/resnet_2b_peers.npz"))


@pytest.fixture(scope="module")
def ours(peers):
    """Our attack on the peers' rows, run once for each norm."""
    return cache(lambda norm: attack(shared("models/resnet_2b.onnx"), peers["x"], norm, **RESNET))


@pytest.mark.parametrize("norm", ["linf", "l1"])
@pytest.mark.parametrize(
    ("effort", "limit"), [("fast", 1.02), ("standard", 1.01), ("thorough", 1.005)]
)
def test_never_below_and_close_to_exact_margins(norm, effort, limit):
    truth = np.load(shared("truth/digits_exact.npz"))
    found = attack(shared("models/digits_mlp.onnx"), truth["x"], norm, effort, bounds=(0, 1))
    ratio = found["margin"] / truth[norm]
    print(f"digits_mlp, {norm}, {effort}: {ratio.mean():.4f} times the exact margin")
    assert ratio.min() >= 1 - 1e-6
    assert ratio.mean() <= limit


@pytest.mark.parametrize("effort", EFFORTS)
def test_known_violations_and_their_exact_margins(effort):
    margin, eps, exact = verified("mnist_wk17a_eps0.1.onnx", "violated", effort)
    ratio = (margin / exact)[~np.isnan(exact)]
    print(f"wk17a, {effort}: {ratio.mean():.4f} times exact; {np.sum(margin <= eps)} violations")
    assert (len(margin), len(ratio)) == (16, 14)
    assert ratio.min() >= 1 - 2e-5  # The file rounds to six decimals.
    if effort == "thorough":
        assert ratio.mean() <= 1.02
        assert np.all(margin <= eps)


@pytest.mark.parametrize("model", VERIFIED)
def test_rows_that_are_proven_robust_stay_so(model):
    """The fast attack takes every row. The others take those that it brought nearest to eps."""
    margin, eps, _ = verified(model, "robust", "fast")
    assert np.nanmin(margin / eps) > 1
    nearest = np.argsort(margin / eps)
    for effort, one_in in [("standard", 3), ("thorough", 15)]:
        margin, eps, _ = verified(model, "robust", effort, nearest[: len(nearest) // one_in + 1])
        assert np.nanmin(margin / eps) > 1, effort


@pytest.mark.parametrize(("norm", "limit"), [("linf", 1.005), ("l2", 1.005), ("l1", 1.02)])
def test_as_tight_as_the_best_public_attacks_with_examples_that_hold(peers, ours, norm, limit):
    model = shared("models/resnet_2b.onnx")
    found = ours(norm)
    assert np.mean(found["margin"] / peers[f"{norm}_best"]) <= limit
    assert found["check"].warning is None

    example = found["example"].astype(float)
    step = (example - peers["x"].transpose(0, 3, 1, 2) / 255).reshape(len(example), -1)
    np.testing.assert_allclose(np.linalg.norm(step, ORDERS[norm], 1), found["margin"], atol=1e-4)
    assert 0 <= example.min() <= example.max() <= 1
    mean, std = (np.reshape(RESNET[name], (3, 1, 1)) for name in ("mean", "std"))
    logits = run_onnx(model, np.float32((example - mean) / std), row_by_row=True)
    assert np.all(logits.argmax(1) != found["prediction"])


def test_the_nearest_class_is_found_where_it_is_not_the_runner_up(peers, ours):
    problem = load_problem(shared("models/resnet_2b.onnx"), peers["x"], **RESNET)
    found = ours("linf")
    reached = problem.classifier.served_logits(found["example"]).argmax(1)
    elsewhere = reached != np.argsort(problem.logits)[:, -2]
    assert 25 <= elsewhere.sum() <= 45
    assert np.mean((found["margin"] / peers["linf_best"])[elsewhere]) <= 1.005


def test_a_margin_does_not_depend_on_its_neighbours(peers, ours):
    alone = attack(shared("models/resnet_2b.onnx"), peers["x"][:1], **RESNET)["margin"][0]
    assert alone == pytest.approx(ours("linf")["margin"][0], rel=2e-3)


def test_robust_accuracy_is_no_higher_than_published():
    model, published = "resnet_2b", {2: 54.82, 1: 62.24}
    data = shared("data/cifar10_test.npz")
    problem = load_problem(shared(f"models/{model}.onnx"), data, **RESNET)
    correct = problem.prediction == problem.dataset.labels
    # For time, the surer half is left alone and counts as robust, which only raises our figure.
    gap = logit_margin(problem.logits)
    chosen = correct & (gap <= np.median(gap[correct]))
    margin = attack(shared(f"models/{model}.onnx"), images("cifar10", chosen), **RESNET)["margin"]
    for levels, theirs in published.items():
        ours = 100 * (correct.sum() - np.sum(margin <= levels / 255)) / len(correct)
        print(f"{model} at {levels}/255: {ours:.2f}% robust; published {theirs}%")
        assert theirs - 1 <= ours <= theirs + 0.3


@pytest.mark.parametrize(("norm", "fab"), [("linf", 0.3509), ("l2", 3.04), ("l1", 112.8)])
def test_no_looser_than_fabs_published_median_where_gradients_mislead(norm, fab):
    """benchmarks/attack_against_peers.py runs FAB itself, on more rows."""
    model = shared("models/mnist_lenet5_pgd_eps0.3.onnx")
    assert np.median(attack(model, images("mnist", slice(40)), norm, "standard")["margin"]) <= fab
