"""Small ONNX models whose right answers are known, and plain ONNX Runtime to run them."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.helper import make_node

from calibration.graph.analysis import Graph
from calibration.graph.lower import lower
from guard.backends.onnx_runtime import import_onnxruntime

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
DUAL_ORDERS = {"linf": 1, "l2": 2, "l1": np.inf}


def make_model(nodes, input_shape, output_shape, opset=17, dtype=np.float32, **constants):
    """A graph from "x" to "y". Keyword arrays become its weights."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", kind, input_shape)],
        [helper.make_tensor_value_info("y", kind, output_shape)],
        [
            numpy_helper.from_array(a.astype(dtype) if a.dtype.kind == "f" else a, name)
            for name, a in arrays.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def core_of(model, output="y"):
    return lower(Graph.of(model), output)


def linear_model(weight, bias, activation="Identity", batch="N", dtype=np.float32):
    """`activation(x @ weight + bias)`."""
    nodes = [make_node("Gemm", ["x", "w", "b"], ["z"]), make_node(activation, ["z"], ["y"])]
    features, classes = np.shape(weight)
    return make_model(nodes, [batch, features], [batch, classes], dtype=dtype, w=weight, b=bias)


def random_linear(classes, features=12, seed=0):
    """Weights whose classes have unequal slopes, so that the runner-up is often not the nearest."""
    rng = np.random.default_rng(seed)
    weight = rng.normal(size=(features, classes)) * np.geomspace(0.3, 3, classes)
    return weight, rng.normal(size=classes) * 0.3


def random_rows(count, features=12, seed=1):
    return np.random.default_rng(seed).normal(size=(count, features)).astype(np.float32)


def exact_margin(weight, bias, x, norm="linf"):
    """The closed form for a linear model without bounds."""
    logits = x @ weight + bias
    own = logits.argmax(1)
    slopes = np.linalg.norm(weight.T[own][:, None] - weight.T, DUAL_ORDERS[norm], axis=2)
    gaps = logits.max(1, keepdims=True) - logits
    return np.divide(gaps, slopes, out=np.full_like(gaps, np.inf), where=slopes > 0).min(1)


def save(model, folder, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def run_onnx(model, batch, row_by_row=False):
    """The first output of a model or a file, with none of our code in between."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = import_onnxruntime().InferenceSession(source)
    parts = batch[:, None] if row_by_row else [batch]
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: part})[0] for part in parts])


def relu_model(widths=(12, 32, 32, 4), seed=0):
    """A random network."""
    rng = np.random.default_rng(seed)
    nodes, constants = [make_node("Identity", ["x"], ["h0"])], {}
    for layer, (m, n) in enumerate(pairwise(widths)):
        constants |= {
            f"w{layer}": rng.normal(0, m**-0.5, (m, n)),
            f"b{layer}": rng.normal(0, 0.1, n),
        }
        nodes.append(make_node("Gemm", [f"h{layer}", f"w{layer}", f"b{layer}"], [f"z{layer}"]))
        nodes.append(make_node("Relu", [f"z{layer}"], [f"h{layer + 1}"]))
    nodes[-1] = make_node("Identity", nodes[-1].input, ["y"])
    return make_model(nodes, ["N", widths[0]], ["N", widths[-1]], **constants)
