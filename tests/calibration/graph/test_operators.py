"""Our operators against the onnx package's own node test cases, and against ONNX Runtime."""

import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from onnx.helper import make_node

from calibration.graph.analysis import Graph, operator_name
from calibration.graph.ops import OPERATORS, STEPWISE
from calibration.graph.ops.registry import from_array
from calibration.graph.to_torch.interpreter import Interpreter
from support.graphs import core_of, make_model, run_onnx

TYPES = (np.float32, np.float64, np.int64, np.int32, np.int8, np.uint8, np.bool_)
UNSUPPORTED = (
    "training|averagepool.*dilations|attention.*(past|padded_kv|nonpad|_window(?!_default))"
    "|convtranspose_(output_shape|kernel_shape|autopad)|resize.*(crop|not_larger|not_smaller)"
    "|scatternd_m|scan_sum"
)
# The package's cases for the two casts all involve types that we compute as float32. It has none
# for the others, which the tests of trees, steps and fusions hold against ONNX Runtime.
WITHOUT_CASES = r"Cast|Simplified|com\.microsoft|ai\.onnx\.ml\.(Imputer|Normalizer)"


def is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype in TYPES and value.size > 0


def out_of_scope(case):
    """Training, and forms that the docs list as unsupported."""
    return bool(re.search(UNSUPPORTED, case.name))


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    by_operator = {}
    for case in collected:
        nodes = case.model.graph.node
        if len(nodes) == 1 and not out_of_scope(case):
            inputs, outputs = case.data_sets[0]
            if all(map(is_plain, [*inputs, *outputs])):
                by_operator.setdefault(operator_name(Graph.of(case.model).nodes[0]), []).append(
                    case
                )
    return by_operator


WITH_CASES = sorted(name for name in OPERATORS if not re.match(WITHOUT_CASES, name))


def with_constants(case, first=0):
    """The case's model, whose inputs from that place on are stored in it."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for tensor, value in list(zip(model.graph.input, case.data_sets[0][0], strict=True))[first:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), tensor.name))
    return model


@pytest.mark.parametrize("name", WITH_CASES)
def test_node_cases(name, cases):
    for case in cases[name]:
        model, outputs = with_constants(case), case.data_sets[0][1]
        model.graph.input.add(name="unused")
        checked = len(outputs) if name in ("Split", "TopK", "DynamicQuantizeLinear") else 1
        for tensor, expected in zip(model.graph.output[:checked], outputs, strict=False):
            actual = Interpreter(core_of(model, tensor.name))(torch.zeros(1)).numpy()
            if expected.dtype == np.float64 or name in STEPWISE - {"Sign"}:
                expected = expected.astype(np.float32)
            np.testing.assert_allclose(
                actual, expected, rtol=1e-3, atol=1e-5, err_msg=case.name, strict=True
            )


def test_no_operator_reads_a_constant_back_from_a_device(cases):
    """A tensor on torch's meta device has no values, so reading one raises."""
    meta = torch.device("meta")
    # These have no input but plain numbers.
    without = "Constant$|ConstantOfShape|Range|If|Loop"
    for name in (each for each in WITH_CASES if not re.match(without, each)):
        for case in cases[name]:
            (x, *_), (expected, *_) = case.data_sets[0]
            model = with_constants(case, first=1)
            graph = Interpreter(core_of(model, model.graph.output[0].name), meta)
            assert graph(from_array(np.asarray(x)).to(meta)).shape == expected.shape, case.name


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, [make_node("Softmax", ["x"], ["y"])]),
        (11, [make_node("LogSoftmax", ["x"], ["y"], axis=2)]),
        (9, [make_node("Clip", ["x"], ["y"], min=-0.5, max=0.25)]),
        (9, [make_node("Slice", ["x"], ["y"], starts=[1], ends=[-1], axes=[2])]),
        (9, [make_node("Pad", ["x"], ["y"], pads=[0, 0, 1, 2, 0, 0, 0, 1], value=3.0)]),
        (9, [make_node("Unsqueeze", ["x"], ["y"], axes=[0, 4])]),
        (9, [make_node("Split", ["x"], ["a", "y"], axis=1, split=[1, 2])]),
        (11, [make_node("ReduceSum", ["x"], ["y"], axes=[1, -1], keepdims=0)]),
        (13, [make_node("Cast", ["x"], ["a"], to=7), make_node("Cast", ["a"], ["y"], to=1)]),
        (15, [make_node("Shape", ["x"], ["a"]), make_node("CastLike", ["a", "x"], ["y"])]),
    ],
    ids=lambda value: value[-1].op_type if isinstance(value, list) else None,
)
def test_older_opsets_and_casts(opset, nodes):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)
    model = make_model(nodes, x.shape, None, opset=opset)
    actual = Interpreter(core_of(model))(torch.tensor(x)).numpy()
    np.testing.assert_allclose(actual, run_onnx(model, x), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("width", "scale", "mode"), [(5, 1.4, "nearest"), (2, 1.25, "linear"), (6, 0.7, "nearest")]
)
def test_resizing_by_a_scale_that_gives_no_whole_size(width, scale, mode):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, width)).astype(np.float32)
    nodes = [make_node("Resize", ["x", "", "scales"], ["y"], mode=mode)]
    model = make_model(nodes, x.shape, None, scales=[1, 1, 1, scale])
    actual = Interpreter(core_of(model))(torch.tensor(x)).numpy()
    np.testing.assert_allclose(actual, run_onnx(model, x), atol=1e-5, strict=True)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize(("rows", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_a_linear_classifier(rows, classes, transform):
    rng = np.random.default_rng(0)
    x = np.float32([np.zeros(4), *rng.normal(size=(5, 4))])
    attributes = {
        "coefficients": rng.normal(size=4 * rows).tolist(),
        "intercepts": [0.0, 0.5, -0.5][:rows],
        "classlabels_ints": range(classes),
        "post_transform": transform,
    }
    nodes = [
        make_node("LinearClassifier", ["x"], ["label", "y"], domain="ai.onnx.ml", **attributes)
    ]
    model = make_model(nodes, x.shape, None)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    actual = Interpreter(core_of(model))(torch.tensor(x)).numpy()
    np.testing.assert_allclose(actual, run_onnx(model, x), atol=1e-5, strict=True)
