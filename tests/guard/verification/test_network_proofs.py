"""Proofs for networks, against exact solvers and closed forms."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node
from scipy.optimize import brentq

from support.graphs import (
    ORDERS,
    exact_margin,
    linear_model,
    make_model,
    random_linear,
    random_rows,
    relu_model,
    run_onnx,
    save,
)
from support.measuring import images
from support.networks import Residual, Verifier
from support.outside import RESNET, shared
from support.tables import THREAT, applicants, enumerated_margins, logit, scorecard

SOLVER_TOLERANCE = 2e-5
RULES = {
    "highest": (3, {}),
    "flips": (3, {"flips": [(0, 1), (1, 2), (2, 1)]}),
    "cutoffs": (2, {"cutoff": (0.3, 0.5)}),
    "labels": (3, {"multi_label": True, "cutoff": (0.5, 0.7, 0.4)}),
}


def changes(name, decision):
    """For each change that counts, the weights and levels that the logits must reach."""
    eye = np.eye(3)
    cutoffs = np.array(RULES[name][1].get("cutoff", 0.5))
    levels = np.log(cutoffs / (1 - cutoffs))
    if name == "labels":
        signs = 1 - 2 * decision
        return [(sign * eye[n], sign * levels[n]) for n, sign in enumerate(signs)]
    if name == "cutoffs":
        signs = np.where(np.arange(2) < decision, -1, 1)
        return [(sign * np.array([-1, 1]), sign * levels[n]) for n, sign in enumerate(signs)]
    flips = RULES[name][1].get("flips") or [(decision, n) for n in range(3) if n != decision]
    return [(eye[target] - eye, 0) for source, target in flips if source == decision]


@pytest.mark.slow
@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(list(RULES)), st.sampled_from(["linf", "l1"]))
def test_no_brittle_row_is_proven_and_every_example_is_real(tmp_path_factory, seed, name, norm):
    rng = np.random.default_rng(seed)
    classes, rule = RULES[name]
    network = Residual.random(rng, 4, 4, classes)
    x = np.float32(rng.integers(0, 5, (4, 4)) / 4)
    scale = rng.permutation([0, 0.5, 1, 2])
    path = save(network.model(), tmp_path_factory.mktemp("residual"))
    verifier = Verifier(path, x, norm, bounds=(0, 1), scale=scale, **rule)
    decisions, decide = verifier.problem.prediction, verifier.problem.rule.decide
    margins = np.array(
        [
            min(network.distance(row, scale, norm, *change) for change in changes(name, decision))
            for row, decision in zip(x, decisions, strict=True)
        ]
    )
    reached = np.isfinite(margins)
    assert not verifier.proves(np.where(reached, margins + SOLVER_TOLERANCE, 9))[reached].any()
    clear = margins > 0.01
    assert verifier.proves(1e-4)[clear].all()

    steps = verifier.steps()
    for eps in (0.25, 0.5, 1):
        assert not verifier.proves(eps)[margins <= eps].any()
        found, example = steps.examples(x, verifier.problem.logits, eps)
        change = np.float64(example - x)
        assert not change[:, scale == 0].any()
        length = np.linalg.norm(change[:, scale > 0] / scale[scale > 0], ORDERS[norm], axis=1)
        assert (length <= eps * found).all()
        assert 0 <= example.min() <= example.max() <= 1
        after = decide(run_onnx(network.model(), example))
        assert (verifier.problem.rule.flipped(decisions, after) == found).all()
        assert (margins[found] <= eps + SOLVER_TOLERANCE).all()


@pytest.mark.parametrize("norm", ORDERS)
def test_a_linear_model_is_exact(tmp_path, norm):
    weight, bias = random_linear(classes=5)
    x = random_rows(30)
    verifier = Verifier(save(linear_model(weight, bias), tmp_path), x, norm, mean=0.5, std=2)
    margins = 2 * exact_margin(weight, bias, (x - 0.5) / 2, norm)
    assert verifier.proves(margins - 2e-4).all()
    assert not verifier.proves(margins).any()


@pytest.mark.parametrize("norm", ORDERS)
def test_a_linear_model_is_exact_within_bounds(tmp_path, norm):
    rng = np.random.default_rng(0)
    slope = rng.normal(size=12)
    x = np.float32(rng.random((20, 12)) ** 3)
    model = linear_model(slope[:, None], [-slope.sum() / 2])
    verifier = Verifier(save(model, tmp_path), x, norm, bounds=(0, 1))
    margins = []
    for row in x:
        gap = (row - 0.5) @ slope
        room = np.where(gap * slope > 0, row, 1 - row)
        # Under each norm, the features move at these speeds until they meet a bound.
        speed = np.abs(slope) ** {"linf": 0, "l2": 1, "l1": 0}[norm]
        order = np.argsort(-np.abs(slope))
        delay = (np.cumsum(room[order]) - room[order])[order.argsort()] * (norm == "l1")

        def move(time, speed=speed, delay=delay, room=room):
            return np.clip(time * speed - delay, 0, room)

        time = brentq(lambda t, gap=gap, move=move: move(t) @ np.abs(slope) - abs(gap), 0, 1e3)
        margins.append(np.linalg.norm(move(time), ORDERS[norm]))
    assert verifier.proves(np.array(margins) - 2e-4).all()
    assert not verifier.proves(margins).any()


@pytest.mark.parametrize("norm", ORDERS)
def test_a_table_with_gaps_categories_and_whole_numbers(tmp_path, norm):
    frame = applicants(40)
    verifier = Verifier(save(scorecard(), tmp_path), frame, norm, cutoff=0.2, **THREAT)
    margins = enumerated_margins(frame, np.log(0.2 / 0.8), norm)
    assert not verifier.proves(margins).any()
    assert verifier.proves(margins * (1 if norm == "linf" else 0.75) - 2e-4).all()
    assert np.ptp(np.sign(logit(frame) - np.log(0.2 / 0.8))) == 2


def test_a_row_that_the_network_does_not_know_is_not_proven(tmp_path):
    verifier = Verifier(save(scorecard(), tmp_path), applicants(40), **THREAT)
    rows = np.tile(verifier.batch[:1], (4, 1))
    rows[1, 0] = np.nan  # No imputer fills the income.
    rows[2, 2] += 0.5  # The model would drop this half of a child.
    rows[3, 4] = 0.5  # No home has this code.
    decisions = verifier.problem.prediction[[0] * 4]
    assert verifier.prover.proves(rows, decisions, 1e-3).tolist() == [True, False, False, False]


@pytest.mark.parametrize("activation", ["Identity", "Relu"])
def test_a_flip_that_only_rounding_makes_is_not_proven_away(tmp_path, activation):
    """Exactly, the logit is x - 0.3. In float32, x + 2^23 loses all of x below a half."""
    nodes = [
        make_node("Add", ["x", "large"], ["lifted"]),
        make_node("Sub", ["lifted", "large"], ["back"]),
        make_node(activation, ["back"], ["h"]),
        make_node("Sub", ["h", "level"], ["y"]),
    ]
    model = make_model(nodes, ["N", 1], ["N", 1], large=[2.0**23], level=[0.3])
    assert run_onnx(model, np.float32([[0.6], [0.45]])).ravel().tolist() == pytest.approx(
        [0.7, -0.3]
    )
    # On this sample the rounding goes unnoticed, so the network is read.
    prover = Verifier(save(model, tmp_path), np.float32([[0], [1e5]]), bounds=None).prover
    assert prover.proves(np.float32([[0.6], [90]]), np.ones(2, int), 0.2).tolist() == [False, True]


def test_a_verdict_depends_on_neither_the_batch_nor_other_threads(tmp_path):
    verifier = Verifier(save(relu_model(), tmp_path), random_rows(24))
    alone = verifier.proves(0.08)
    assert 0 < alone.sum() < len(alone)

    def shuffled(seed):
        order = np.random.default_rng(seed).permutation(len(alone))
        decisions = verifier.problem.prediction[order]
        return verifier.prover.proves(verifier.batch[order], decisions, 0.08)[order.argsort()]

    with ThreadPoolExecutor(3) as pool:
        assert all((each == alone).all() for each in pool.map(shuffled, range(3)))


@pytest.mark.slow
def test_no_row_of_the_digits_is_proven_at_its_exact_margin():
    exact = np.load(shared("truth/digits_exact.npz"))
    for norm in ("linf", "l1"):
        verifier = Verifier(shared("models/digits_mlp.onnx"), exact["x"], norm, bounds=(0, 1))
        assert not verifier.proves(exact[norm] + SOLVER_TOLERANCE).any()
        assert verifier.proves(exact[norm] / 2).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "eps", "data", "options"),
    [("resnet_2b", "2of255", "cifar10", RESNET), ("mnist_wk17a_eps0.1", "0.1", "mnist", {})],
)
def test_rows_that_the_reference_proves_are_proven(name, eps, data, options):
    known = np.load(shared(f"truth/crown/{name}_crown_{eps}.npz"))
    some = slice(8)
    verifier = Verifier(shared(f"models/{name}.onnx"), images(data, known["rows"][some]), **options)
    proven = verifier.proves(known["eps"].item())
    assert proven[known["crown"][some] > 0].all()
    assert not proven[known["attack_margin"][some] <= known["eps"]].any()
