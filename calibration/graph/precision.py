"""The floating-point types that a graph computes in, and what their rounding may change."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import Graph, names
from guard.tensors import Array

_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.DOUBLE)


def agree(actual: Array, expected: Array, datatype: str) -> bool:
    """Whether two tensors are equal but for rounding, in a model that computes in `datatype`.

    Floats may differ by 1e-4, or by 2e-2 for FP16, times the largest `expected` value if that is
    over 1.
    """
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    tolerance = 2e-2 if datatype == "FP16" else 1e-4
    scale = max(1.0, float(np.abs(expected).max(initial=0)))
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale)


def precision_of(graph: Graph) -> str:
    """The precision of a graph: FP16 if it computes in that anywhere, and otherwise FP32."""
    kinds: set[int | None] = {value.dtype for value in graph.values.values()}
    kinds.update(kind for _, _, kind in _typed_attributes(graph))
    return "FP16" if ir.DataType.FLOAT16 in kinds else "FP32"


def weights_in_other_floats(graph: Graph) -> dict[str, Array]:
    """The weights and constants that `to_float32` would convert, by name."""
    stored = {name: value.const_value for name, value in graph.values.items()}
    for node, attribute, _ in _typed_attributes(graph):
        if node.op_type == "Constant":
            stored[names(node.outputs)[0]] = attribute.value
    return {
        name: each.numpy()
        for name, each in stored.items()
        if each is not None and each.dtype in _OTHER_FLOATS
    }


def to_float32(graph: Graph) -> None:
    """Convert the graph's weights, constants and casts. Its declared inputs and outputs stay."""
    for value in graph.model.graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype in _OTHER_FLOATS:
            value.const_value = _in_float32(value.const_value)
    for node, attribute, kind in list(_typed_attributes(graph)):
        if kind in _OTHER_FLOATS:
            name = attribute.name
            changed = ir.DataType.FLOAT if name == "to" else _in_float32(attribute.value)
            node.attributes[name] = ir.convenience.convert_attribute(name, changed)


def _typed_attributes(graph: Graph) -> Iterator[tuple[ir.Node, ir.Attr, int]]:
    for node in graph.nodes:
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR:
                yield node, attribute, attribute.value.dtype
            elif attribute.name == "to":
                yield node, attribute, attribute.value


def _in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    with np.errstate(over="ignore"):
        return ir.tensor(tensor.numpy().astype(np.float32))
