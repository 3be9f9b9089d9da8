"""The backward graph, against torch's autograd and against finite differences."""

import logging

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.helper import make_node as node

from calibration.graph.to_backward.graph import ROWS, WEIGHTS, Differentiator
from calibration.graph.to_backward.rules import RULES
from calibration.graph.to_torch.interpreter import CPU, Interpreter
from calibration.inputs.problem import load_problem
from calibration.models.engines import OnnxEngine, TorchEngine
from guard.backends.onnx_runtime import import_onnxruntime
from guard.bundle.preprocessing import Preprocessing
from guard.bundle.shared_weights import without_weights
from support.graphs import core_of, make_model, random_rows, relu_model, run_onnx, save
from support.measuring import images
from support.outside import shared

SHAPE = (4, 7, 6)
RNG = np.random.default_rng(0)
CONSTANTS = {
    "kernel": RNG.normal(size=(6, 4, 3, 2)),
    "grouped": RNG.normal(size=(6, 2, 3, 3)),
    "point": RNG.normal(size=(5, 4, 1, 1)),
    "to_eight": RNG.normal(size=(8, 4, 1, 1)),
    "of_eight": RNG.normal(size=(6, 8, 3, 2)),
    "channels": RNG.uniform(0.5, 2, 4),
    "columns": RNG.uniform(0.5, 2, 6),
    "right": RNG.normal(size=(6, 3)),
    "left": RNG.normal(size=(2, 7)),
    "dense": RNG.normal(size=(168, 5)),
    "dense_t": RNG.normal(size=(5, 168)),
    "half": 0.5,
    "three": 3.0,
    "index": 1,
    "one": [1],
    "wide": [1, 1, 3, 2],
    "parts": [1, 2, 1],
    "picks": [-1, 0, 2],
    "last_two": [-2, 3],
    "starts": [1, -1],
    "ends": [6, 0],
    "steps": [2, -2],
    "pads": [0, 1, 2, 0, 0, 0, -1, 3],
    "merged": [-1, 6],
    "flat": [-1, 168],
}


def one(op, *inputs, **attributes):
    return [node(op, ["x", *inputs], ["y"], **attributes)]


def two(first, op, inputs, **attributes):
    """`first` makes "a" from "x"."""
    first = first[0]
    first.output[0] = "a"
    return [first, node(op, inputs, ["y"], **attributes)]


def mean(**attributes):
    return one("ReduceMean", "last_two", **attributes)


CASES = [
    *map(one, ["Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Gelu", "Softplus", "Identity", "Dropout"]),
    *(
        two(mean(), op, inputs)
        for op in ("Add", "Sub", "Mul")
        for inputs in (["x", "a"], ["a", "x"])
    ),
    two(one("Exp"), "Div", ["x", "a"]),
    *map(one, ["Abs", "Neg", "Sin", "Cos", "Elu", "Selu", "Mish", "Softsign", "HardSwish"]),
    *(two(one("Exp"), op, ["a"]) for op in ("Sqrt", "Log", "Reciprocal")),
    *(two(mean(), op, ["a", "x"]) for op in ("Max", "Min")),
    *(one(op, "last_two", keepdims=0) for op in ("ReduceMax", "ReduceMin", "ReduceL2")),
    two(mean(), "Expand", ["a", "wide"]),
    [
        node("Sin", ["x"], ["a"]),
        node("Less", ["a", "half"], ["b"]),
        node("Where", list("bxa"), ["y"]),
    ],
    [node("Split", ["x", "parts"], ["a", "b", "c"], axis=1), node("Mul", ["a", "c"], ["y"])],
    one("Gelu", approximate="tanh"),
    one("HardSigmoid", alpha=0.7),
    one("PRelu", "columns"),
    one("GlobalMaxPool"),
    one("LogSoftmax", axis=1),
    one("InstanceNormalization", "channels", "channels"),
    *(
        one("AveragePool", kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=counted)
        for counted in (0, 1)
    ),
    two(one("Tanh"), "Sum", ["a", "x", "a"]),
    one("LeakyRelu", alpha=0.2),
    one("Clip", "", "half"),
    one("Pow", "three"),
    one("Cast", to=1),
    one("Conv", "kernel"),
    one("Conv", "kernel", pads=[1, 0, 2, 1], dilations=[2, 1]),
    one("Conv", "kernel", strides=[2, 3], pads=[1, 1, 0, 1]),
    one("Conv", "kernel", strides=[2, 2], auto_pad="SAME_LOWER"),
    two(one("Conv", "to_eight"), "Conv", ["a", "of_eight"], pads=[1, 0, 2, 1], dilations=[2, 1]),
    one("Conv", "grouped", group=2, pads=[1, 1, 1, 1]),
    one("Conv", "grouped", group=2, strides=[2, 2]),
    one("Conv", "point", strides=[2, 2]),
    one("Conv", "point", pads=[1, 1, 1, 1]),
    one("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    one("MaxPool", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    two(one("Relu"), "MaxPool", ["a"], kernel_shape=[2, 2], strides=[2, 2]),
    [
        node("Relu", ["x"], ["a"]),
        node("MaxPool", ["a"], ["b"], kernel_shape=[1, 3], pads=[0, 1, 0, 1]),
        node("Add", ["a", "b"], ["y"]),
    ],
    one("AveragePool", kernel_shape=[2, 2], strides=[2, 2]),
    one("AveragePool", kernel_shape=[3, 2]),
    one("GlobalAveragePool"),
    mean(keepdims=0),
    one("ReduceSum", "one"),
    one("BatchNormalization", *["channels"] * 4),
    one("LayerNormalization", "columns", "columns"),
    one("Softmax", axis=2),
    one("MatMul", "right"),
    [node("MatMul", ["left", "x"], ["y"])],
    two(one("Transpose", perm=[0, 1, 3, 2]), "MatMul", ["x", "a"]),
    two(one("Flatten"), "Gemm", ["a", "dense"], alpha=0.5),
    two(one("Flatten"), "Gemm", ["a", "dense_t"], transB=1),
    one("Transpose", perm=[0, 2, 3, 1]),
    two(one("Reshape", "merged"), "Reshape", ["a", "flat"]),
    two(one("Unsqueeze", "one"), "Squeeze", ["a", "one"]),
    two(one("Tanh"), "Concat", ["a", "x", "a"], axis=-2),
    one("Gather", "index", axis=2),
    one("Gather", "picks", axis=1),
    one("Slice", "starts", "ends", "last_two", "steps"),
    one("Pad", "pads", "half"),
]


def test_every_rule_has_a_case():
    assert {n.op_type for nodes in CASES for n in nodes} - {"Less"} == RULES.keys()


@pytest.mark.parametrize("nodes", CASES, ids=lambda nodes: "-".join(n.op_type for n in nodes))
def test_each_rule_gives_autograds_gradient(nodes):
    model = make_model(nodes, ["N", *SHAPE], None, opset=20, **CONSTANTS)
    preprocessing = Preprocessing(SHAPE, (0.1,), (1.0, 2.0, 0.5, 4.0), 0, None)
    reference = TorchEngine(Interpreter(core_of(model)), preprocessing, None, CPU)
    engine = OnnxEngine(Differentiator(core_of(model), preprocessing), "y", {})
    x = torch.tensor(random_rows(5, 168))
    weights = torch.tensor(random_rows(*reference.logits(x).shape, seed=2))
    ours, theirs = (e.gradient(x, weights, None) for e in (engine, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def stored_as(kind, opset):
    """Two convolutions, one of them strided, whose weights the model stores in that way."""
    nodes = [
        node("Conv", ["x", "first"], ["a"], group=2, pads=[1, 1, 1, 1]),
        node("Conv", ["a", "second"], ["y"], strides=[2, 2]),
    ]
    rng, constants = np.random.default_rng(0), {}
    for name, shape in {"first": (128, 2, 3, 3), "second": (64, 128, 3, 3)}.items():
        weight = rng.normal(size=shape).astype(np.float16 if "half" in kind else np.float32)
        if "constant" in kind:
            nodes.insert(0, node("Constant", [], [name], value=numpy_helper.from_array(weight)))
        elif kind == "8 bits":
            parts = {f"{name} levels": np.int8(20 * weight), f"{name} scale": 0.05}
            if name == "first":
                parts[f"{name} scale"] = rng.uniform(0.01, 0.1, len(weight))
                parts[f"{name} zero"] = rng.integers(-9, 9, len(weight), np.int8)
            nodes.insert(0, node("DequantizeLinear", list(parts), [name], axis=0))
            constants |= parts
        else:
            constants[name] = weight
    dtype = np.float16 if "half" in kind else np.float32
    return make_model(nodes, ["N", *SHAPE], None, opset=opset, dtype=dtype, **constants)


@pytest.mark.parametrize("opset", [13, 20])
@pytest.mark.parametrize("kind", ["plain", "half", "constant", "half constant", "8 bits"])
def test_a_backward_graph_has_no_weight_of_its_own_and_folds_its_kernels(tmp_path, kind, opset):
    model, preprocessing = stored_as(kind, opset), Preprocessing(SHAPE, (0.0,), (1.0,), 0, None)
    content = model.SerializeToString()
    graph = Differentiator(core_of(model), preprocessing).gradient()
    assert model.ByteSize() == len(content)  # No tensor of the model was renamed.
    assert len(without_weights(graph, content)) < len(content) / 10

    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    session = runtime.InferenceSession(graph, options)
    loaded = onnx.load(tmp_path / "loaded.onnx").graph
    kernels = {each.input[1] for each in loaded.node if each.op_type.startswith("Conv")}
    computed = kernels - {each.name for each in loaded.initializer}
    assert computed == ({"first", "second"} if kind == "8 bits" else set())  # The forward pass's.

    reference = TorchEngine(Interpreter(core_of(model)), preprocessing, None, CPU)
    x = torch.tensor(random_rows(2, 168))
    weights = torch.tensor(random_rows(*reference.logits(x).shape, seed=2))
    _, ours = session.run(None, {ROWS: x.numpy(), WEIGHTS: weights.numpy()})
    np.testing.assert_allclose(ours, reference.gradient(x, weights, None)[1], rtol=1e-3, atol=1e-2)


def test_the_gradient_equals_finite_differences(tmp_path):
    model, x = relu_model(), random_rows(1, seed=3)
    classifier = load_problem(save(model, tmp_path), x).classifier
    weights, offsets = np.float32([[1, 0, -1, 0]]), 1e-3 * np.eye(12, dtype=np.float32)
    slopes = (run_onnx(model, x + offsets) - run_onnx(model, x - offsets)) @ weights.T / 2e-3
    _, gradient = classifier.gradient(torch.tensor(x), torch.tensor(weights))
    assert isinstance(classifier.engine, OnnxEngine)
    np.testing.assert_allclose(gradient, slopes.T, atol=1e-3)


@pytest.mark.parametrize("engine", [OnnxEngine, TorchEngine])
def test_a_softened_relu_keeps_its_value_and_ramps_its_slope(tmp_path, engine):
    no_rule = two(one("Relu"), "Einsum", ["a"], equation="ij->ij")
    nodes = one("Relu") if engine is OnnxEngine else no_rule
    x = np.float32([[-3, -0.5, 0, 0.5, 3]])
    classifier = load_problem(save(make_model(nodes, ["N", 5], ["N", 5]), tmp_path), x).classifier
    logits, gradient = classifier.gradient(torch.tensor(x), torch.ones(1, 5), torch.tensor([[0.5]]))
    assert isinstance(classifier.engine, engine)
    assert logits.tolist() == [[0, 0, 0, 0.5, 3]]
    assert gradient.tolist() == [[0, 0.25, 0.5, 0.75, 1]]


def test_a_wrong_rule_is_caught_and_torch_takes_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(RULES, "Relu", RULES["Identity"])
    with caplog.at_level(logging.INFO):
        problem = load_problem(save(relu_model(), tmp_path), random_rows(9))
    assert isinstance(problem.classifier.engine, TorchEngine)
    assert "differ from autograd's" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "resnet_2b",
        "cifar10_resnet20_standard",
        "cifar10_small",
        "cifar10_vit_pgd_2_3_16",
        "mnist_lenet5_pgd_eps0.3",
        "mnist_relu_9_200",
    ],
)
def test_real_models_get_the_backward_graph(name):
    x = images("mnist" if name.startswith("mnist") else "cifar10", slice(9))
    assert isinstance(load_problem(shared(f"models/{name}.onnx"), x).classifier.engine, OnnxEngine)
