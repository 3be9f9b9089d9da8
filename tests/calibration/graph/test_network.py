"""Reading networks: each operator against ONNX Runtime, what is refused, and the stored form."""

import io

import numpy as np
import pytest
from onnx.helper import make_node as node

from calibration.graph.to_layers.reading import MAX_WEIGHTS, read_network
from calibration.inputs.problem import load_problem
from guard.errors import GuardError
from guard.verification.networks.crown import Bounds
from guard.verification.networks.network import Network
from guard.verification.networks.prover import MAX_WORK
from guard.verification.networks.region import Regions
from guard.verification.outcome import UnsupportedError
from support.graphs import linear_model, make_model, random_rows, relu_model, run_onnx, save
from support.measuring import attack
from support.networks import Verifier
from support.outside import shared

IMAGE = (4, 5, 6)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


def step(operator, *constants, **attributes):
    """Nodes from the image "h" to "z", and their constants."""
    names = {f"c{number}": each for number, each in enumerate(constants)}
    return [node(operator, ["h", *names], ["z"], **attributes)], names


CASES = {
    "conv": step("Conv", normal(3, 4, 3, 2), normal(3), strides=[2, 1], pads=[2, 0, 1, 1]),
    "grouped conv": step("Conv", normal(6, 2, 2, 2), group=2, dilations=[2, 3]),
    "conv that skips the edge": step("Conv", normal(2, 4, 2, 2), strides=[2, 3]),
    "same conv": step("Conv", normal(2, 4, 4, 4), auto_pad="SAME_UPPER", strides=[2, 2]),
    "batch norm": step("BatchNormalization", *normal(3, 4), normal(4) ** 2),
    "average pool": step("AveragePool", kernel_shape=[3, 2], pads=[1, 1, 1, 0]),
    "padded average": step("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "ceiled average": step("AveragePool", kernel_shape=[2, 4], strides=[2, 3], ceil_mode=1),
    "max pool": step("MaxPool", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]),
    "global pool": step("GlobalAveragePool"),
    "mean": step("ReduceMean", axes=[1, 3], keepdims=0),
    "sum": step("ReduceSum", [-1]),
    "matmul": step("MatMul", normal(6, 2)),
    "matmul from the left": ([node("MatMul", ["c", "h"], ["z"])], {"c": normal(2, 5)}),
    "leaky": step("LeakyRelu", alpha=0.2),
    "prelu": step("PRelu", normal(4, 1, 1)),
    "clip": step("Clip", -0.5, 0.7),
    "min": step("Min", normal(6)),
    "div": step("Div", normal(5, 1)),
    "subtracted": ([node("Sub", ["c", "h"], ["z"])], {"c": normal(6)}),
    "pad": step("Pad", [0, 1, 0, 2, 0, 0, -1, 1]),
    "reflection": step("Pad", [0, 0, 1, 2, 0, 0, 1, 1], mode="reflect"),
    "slice": step("Slice", [4, 0], [0, 6], [2, 3], [-2, 3]),
    "channels last": step("Transpose", perm=[0, 2, 3, 1]),
    "branches": (
        [
            node("Split", ["h"], ["a", "b"], axis=1),
            node("Max", ["a", "b"], ["most"]),
            node("Concat", ["b", "most"], ["joined"], axis=1),
            node("GlobalAveragePool", ["x"], ["pooled"]),
            node("Sum", ["joined", "pooled", "x"], ["z"]),
        ],
        {},
    ),
    "signal": (
        [node("Reshape", ["h", "shape"], ["s"]), node("Conv", ["s", "c"], ["z"], pads=[2, 1])],
        {"shape": [0, 4, 30], "c": normal(2, 4, 5)},
    ),
}


def around(nodes, constants, batch="N"):
    """A convolution and a ReLU, then the nodes, a ReLU, and a dense layer on what they give."""
    front = [
        node("Conv", ["x", "w"], ["z0"], pads=[1] * 4),
        node("LeakyRelu", ["z0"], ["h"], alpha=0.5),
    ]
    constants = {**constants, "w": np.random.default_rng(1).normal(0, 0.2, (4, 4, 3, 3))}
    shape = [batch, *IMAGE]
    flat = make_model([*front, *nodes, node("Flatten", ["z"], ["y"])], shape, None, **constants)
    width = run_onnx(flat, np.zeros((2, *IMAGE), np.float32)).shape[1]
    back = [
        node("Relu", ["z"], ["r"]),
        node("Reshape", ["r", "rows"], ["f"]),
        node("Gemm", ["f", "last", "bias"], ["y"], transB=1, alpha=0.5, beta=2.0),
    ]
    rng = np.random.default_rng(2)
    constants |= {
        "last": rng.normal(size=(3, width)),
        "bias": rng.normal(size=3),
        "rows": [-1, width],
    }
    return make_model([*front, *nodes, *back], shape, [batch, 3], **constants)


def check_bounds(model, problem):
    """CROWN's bounds hold near a row, and close in on its logits as eps shrinks."""
    network = read_network(problem.imported)
    regions = Regions(network.encoding, problem.preprocessing, "linf", np.dtype(np.float32))
    row = problem.batch(slice(1))
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (2, *IMAGE))
    both = np.hstack([np.eye(3), -np.eye(3)])
    for eps, slack in ((0.05, np.inf), (1e-7, 0.05)):
        bounds = Bounds(network, regions.around(row.ravel(), eps))
        bounds.propagate(MAX_WORK)
        actual = run_onnx(model, row + eps * signs) @ both
        for lowest in (bounds.by_intervals(both), bounds.by_crown(both)):
            assert (actual - slack < lowest).all()
            assert (lowest < actual).all()


@pytest.mark.parametrize("name", CASES)
def test_each_operator_is_bounded(tmp_path, name):
    model = around(*CASES[name])
    x = np.float32(np.random.default_rng(0).normal(size=(3, *IMAGE)))
    check_bounds(model, load_problem(save(model, tmp_path), x))


def test_a_batch_that_stays_fixed_is_refused(tmp_path):
    nodes = [node("Add", ["h", "same"], ["z"])]
    model = around(nodes, {"same": np.stack([normal(*IMAGE)] * 2)}, batch=2)
    problem = load_problem(save(model, tmp_path), np.float32(normal(4, *IMAGE)))
    with pytest.raises(UnsupportedError, match="only batches of 2 rows"):
        read_network(problem.imported)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (step("Tanh"), "operators that have no bounds: Tanh"),
        (([node("Mul", ["h", "h"], ["z"])], {}), "a Mul whose weights depend on the input"),
        (([node("Div", ["c", "h"], ["z"])], {"c": 1.0}), "a Div whose weights"),
        (step("Pad", [0, 0, 1, 0, 0, 0, 0, 0], 1.0), "a Pad with a value other than 0"),
    ],
)
def test_what_cannot_be_bounded_is_named(tmp_path, case, reason):
    problem = load_problem(save(around(*case), tmp_path), np.float32(normal(3, *IMAGE)))
    with pytest.raises(UnsupportedError, match=reason):
        read_network(problem.imported)


def test_a_detour_through_float16_is_refused(tmp_path):
    nodes = [node("Cast", ["x"], ["half"], to=10), node("Cast", ["half"], ["y"], to=1)]
    model = make_model(nodes, ["N", 12], ["N", 12])
    problem = load_problem(save(model, tmp_path), random_rows(3) / 100)
    with pytest.raises(UnsupportedError, match="a Cast that gives float16"):
        read_network(problem.imported)


@pytest.mark.slow
def test_a_large_model_is_refused(tmp_path):
    model = linear_model(np.eye(4096, MAX_WEIGHTS // 4096), np.zeros(MAX_WEIGHTS // 4096))
    problem = load_problem(save(model, tmp_path), random_rows(2, 4096))
    with pytest.raises(UnsupportedError, match="weights, over the limit of 8,388,608"):
        read_network(problem.imported)


def test_the_stored_form_needs_no_pickle_and_is_checked(tmp_path):
    network = read_network(load_problem(save(relu_model(), tmp_path), random_rows(5)).imported)
    file = io.BytesIO()
    np.savez(file, **network.arrays())
    file.seek(0)
    arrays = dict(np.load(file, allow_pickle=False))
    x = random_rows(9)
    logits = Network.from_arrays(arrays).evaluate(x.T).T
    np.testing.assert_allclose(logits, run_onnx(relu_model(), x), atol=1e-5)
    with pytest.raises(GuardError, match=r"format 2, .* upgrade"):
        Network.from_arrays(arrays | {"version": np.array(2)})
    with pytest.raises(GuardError, match="damaged"):
        Network.from_arrays(arrays | {"0.weight": np.ones((2, 2))})


@pytest.mark.slow
def test_a_pipeline_from_scikit_learn_is_settled_by_proofs_and_the_attack():
    files = shared("tables/credit_pipe_lr.onnx"), shared("tables/credit_raw.csv")
    threat = {"categorical": {"Job": 0.3}, "may_be_missing": {"Income": 0.2}, "integer": "auto"}
    options = {"limit": 60, "label_column": "bad", "scale": "std", **threat}
    margins = attack(*files, **options)["margin"]
    verifier = Verifier(*files, **options)
    assert not verifier.proves(margins).any()
    assert verifier.proves(0.99 * margins).mean() > 0.9
