"""Classifiers with operators that we cannot differentiate, or whose gradients are of no use."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.helper import make_node

import calibration
from calibration.graph.ops import OPERATORS
from guard import Guard
from support.graphs import make_model, random_rows, relu_model, run_onnx, save
from support.measuring import attack

pytestmark = pytest.mark.slow

WIDTH = 6


def branch(operator):
    result = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
    return helper.make_graph([make_node(operator, ["a"], [operator])], operator, [], [result])


# From "a" to "b", both [rows, WIDTH].
MIDDLES = {
    "Relu": [make_node("Relu", ["a"], ["b"])],
    "Asinh": [make_node("Asinh", ["a"], ["b"])],
    "Shrink": [make_node("Shrink", ["a"], ["b"], lambd=0.2, bias=0.1)],
    "Det": [
        make_node("Reshape", ["a", "triples"], ["t"]),
        make_node("Einsum", ["t", "t"], ["squares"], equation="nki,nkj->nij"),
        make_node("Det", ["squares"], ["d"]),
        make_node("Unsqueeze", ["d", "last"], ["column"]),
        make_node("Add", ["a", "column"], ["b"]),
    ],
    "table": [
        make_node("Sigmoid", ["a"], ["s"]),
        make_node("Mul", ["s", "entries"], ["place"]),
        make_node("Cast", ["place"], ["index"], to=TensorProto.INT64),
        make_node("Gather", ["table", "index"], ["b"]),
    ],
    "Hardmax": [make_node("Hardmax", ["a"], ["b"])],
    "If": [
        make_node("Size", ["a"], ["size"]),
        make_node("Cast", ["size"], ["any"], to=TensorProto.BOOL),
        make_node("If", ["any"], ["b"], then_branch=branch("Tanh"), else_branch=branch("Neg")),
    ],
}


def random_classifier(middle, classes, rng):
    nodes = [
        make_node("MatMul", ["x", "v"], ["a"]),
        *MIDDLES[middle],
        make_node("Gemm", ["b", "w", "bias"], ["y"]),
    ]
    constants = {
        "v": rng.normal(size=(4, WIDTH)) / 2,
        "w": rng.normal(size=(WIDTH, classes)),
        "bias": np.zeros(classes),
        "triples": [-1, 3, 2],
        "last": [1],
        "entries": 255.0,
        "table": np.linspace(-1, 1, 256) ** 3,
    }
    used = {name for node in nodes for name in node.input}
    constants = {name: value for name, value in constants.items() if name in used}
    logits = run_onnx(make_model(nodes, ["N", 4], ["N", classes], **constants), random_rows(200, 4))
    constants["bias"] = -logits.mean(axis=0)  # So that every class has rows.
    return make_model(nodes, ["N", 4], ["N", classes], **constants)


@pytest.mark.parametrize("middle", MIDDLES)
@settings(max_examples=2, phases=[Phase.generate])  # A seed does not shrink.
@given(seed=st.integers(0, 2**32), classes=st.integers(2, 4))
def test_a_random_classifier_calibrates_and_every_example_is_real(
    tmp_path_factory, middle, seed, classes
):
    folder = tmp_path_factory.mktemp("random")
    model = random_classifier(middle, classes, np.random.default_rng(seed))
    path, x = save(model, folder), random_rows(48, 4)
    found = attack(path, x, effort="fast")
    assert (found["prediction"] == run_onnx(model, x).argmax(1)).all()
    assert (run_onnx(model, found["example"]).argmax(1) != found["prediction"]).all()
    np.testing.assert_allclose(np.abs(found["example"] - x).max(1), found["margin"], atol=1e-6)

    eps = float(np.median(found["margin"]))
    promise = {"recall": 0.8, "confidence": 0.8, "adaptive_attack": False, "clever": False}
    calibration.calibrate(path, x, eps=eps, effort="fast", out=folder / "b", **promise)
    assert Guard.load(folder / "b").predict(x).brittle[found["margin"] <= eps].mean() >= 0.8


def test_a_withheld_derivative_costs_little_and_the_report_names_it(tmp_path):
    path, x = save(relu_model(), tmp_path), random_rows(150)
    true = attack(path, x)["margin"]
    with mock.patch.dict(OPERATORS):
        del OPERATORS["Relu"]
        result = calibration.calibrate(path, x, eps=float(np.median(true)))
    assert result.report.operators_without_derivative == ["Relu"]
    assert result.report.median_margin <= 1.15 * np.median(true)
    assert "no useful derivative of Relu. The model was attacked through" in " ".join(
        str(result).split()
    )
