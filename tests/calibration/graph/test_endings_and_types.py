"""Graphs with odd endings or number types, from their margins to a served flag."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import calibration
from guard import Client, Guard
from support.graphs import exact_margin, make_model, random_linear, random_rows, run_onnx, save
from support.measuring import attack
from support.rest import REST, send
from support.running import serving

pytestmark = pytest.mark.slow

WEIGHT, BIAS = random_linear(3)
X = random_rows(150)
QUICK = {"effort": "fast", "adaptive_attack": False, "clever": False}


def ending_in(nodes, shape, kind=TensorProto.FLOAT, classes=3, **constants):
    dense = make_node("Gemm", ["x", "w", "b"], ["z"])
    weights = {"w": WEIGHT[:, :classes], "b": BIAS[:classes]}
    model = make_model([dense, *nodes], ["N", 12], shape, **weights, **constants)
    model.graph.output[0].type.tensor_type.elem_type = kind
    return model


def listed_twice(model):
    model.opset_import.append(model.opset_import[0])
    return model


def half(name, result):
    return make_node("Cast", [name], [result], to=TensorProto.FLOAT16)


GRAPHS = {
    "ArgMax": ending_in(
        [make_node("ArgMax", ["z"], ["y"], axis=1, keepdims=0)], ["N"], TensorProto.INT64
    ),
    "Softmax, ArgMax, Cast": ending_in(
        [
            make_node("Softmax", ["z"], ["p"]),
            make_node("ArgMax", ["p"], ["class"], axis=-1),
            make_node("Cast", ["class"], ["y"], to=TensorProto.INT32),
        ],
        ["N", 1],
        TensorProto.INT32,
    ),
    "squeezed": ending_in([make_node("Squeeze", ["z"], ["y"])], None),
    "squeezed to a scalar": ending_in([make_node("Squeeze", ["z"], ["y"])], None, classes=1),
    "an opset twice": listed_twice(ending_in([make_node("Identity", ["z"], ["y"])], ["N", 3])),
    "float16 inside": ending_in([half("z", "h"), make_node("Cast", ["h"], ["y"], to=1)], ["N", 3]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_margins_are_the_closed_form_and_the_output_is_served_as_it_was(guard, tmp_path, name):
    model = GRAPHS[name]
    exact = exact_margin(WEIGHT, BIAS, X)
    if "scalar" in name:
        exact = np.abs(X @ WEIGHT[:, 0] + BIAS[0]) / np.abs(WEIGHT[:, 0]).sum()
    out, eps = tmp_path / "b", float(np.median(exact))
    calibration.calibrate(save(model, tmp_path), X, eps=eps, out=out, **QUICK)
    tolerance = (1e-2, 2e-3) if "float16" in name else (2e-3, 1e-5)  # Its logits move in steps.
    np.testing.assert_allclose(np.load(out / "margins.npz")["margin"], exact, *tolerance)
    for rows in (X[:1], X):
        verdicts = Guard.load(out).predict(rows)
        assert list(verdicts.outputs) == ["y"]
        theirs = run_onnx(model, X)[: len(rows)]
        np.testing.assert_allclose(verdicts.outputs["y"].ravel(), theirs.ravel(), 1e-3, 1e-5)
    assert verdicts.brittle[exact <= eps].mean() >= 0.95
    np.save(tmp_path / "x.npy", X)
    assert guard("score", out, tmp_path / "x.npy", "-o", tmp_path / "s.npz")[0] == 0
    assert ("scores" in np.load(tmp_path / "s.npz")) == ("ArgMax" not in name)


def test_a_margin_below_the_step_of_a_float16_input_is_found(tmp_path):
    """Near 1,000 the step is a half, and each row lies a tenth from the boundary."""
    signs = np.resize([1.0, -1.0], 200)
    x = np.full((4, 200), 1000, np.float32) + 0.5 * np.float32(np.arange(200) < 80) * (signs > 0)
    weight = np.stack([0 * signs, signs / 64], axis=1)
    nodes = [make_node("MatMul", ["x", "w"], ["y"])]
    model = make_model(nodes, ["N", 200], ["N", 2], dtype=np.float16, w=weight)
    found = attack(save(model, tmp_path), x)
    assert (found["margin"] <= 0.26).all()
    assert (run_onnx(model, np.float16(found["example"])).argmax(1) != found["prediction"]).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_integer_images_move_by_whole_levels_and_are_served_as_integers(tmp_path, dtype):
    rng = np.random.default_rng(0)
    x, weight = rng.integers(64, 192, (200, 4, 4, 3), np.uint8), rng.normal(size=(48, 3))
    weight -= weight.mean(0)
    nodes = [
        make_node("Cast", ["x"], ["c"], to=TensorProto.FLOAT),
        make_node("Flatten", ["c"], ["f"]),
        make_node("MatMul", ["f", "w"], ["y"]),
    ]
    model = make_model(nodes, ["N", 4, 4, 3], ["N", 3], w=weight)
    model.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(
        np.dtype(dtype)
    )
    levels = np.ceil(exact_margin(weight, 0, x.reshape(200, -1)))
    calibration.calibrate(save(model, tmp_path), x, eps=4 / 255, out=tmp_path / "b", **QUICK)
    np.testing.assert_allclose(255 * np.load(tmp_path / "b/margins.npz")["margin"], levels, 1e-4)

    with serving(tmp_path / "b", *REST) as server, Client(server.grpc) as client:
        assert client.predict(x.astype(dtype)).brittle[levels <= 4].mean() >= 0.95
        _, reply = send(server.http, "/v1/models/b:predict", {"instances": x.tolist()})
    np.testing.assert_allclose(reply["predictions"], run_onnx(model, x.astype(dtype)), atol=1e-2)
