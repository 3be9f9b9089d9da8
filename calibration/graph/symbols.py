"""Symbolic tracing, which follows each value of a row through a graph as an object in an array."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

import numpy as np
import onnx
import onnx_ir as ir

from calibration.graph.analysis import (
    ML,
    VIEWS,
    Tensors,
    attributes_of,
    moved_inputs,
    names,
    reads_values,
)
from guard.backends.onnx_runtime import open_session
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError

_WHOLE_IN_FLOAT32 = 1 << 24
_IR_VERSION = 8

# From a node, its inputs and the real value of its first output, to that output's symbols.
Rule = Callable[[ir.Node, list[Array], Array], Array]


def trace(
    nodes: Iterable[ir.Node], opset: int, real: Tensors, symbols: Tensors, rule: Rule
) -> dict[str, Array]:
    """Propagate `symbols` through `nodes`, and return those of every tensor that they reach.

    Other tensors keep their `real` values. An operator that only moves values moves the symbols,
    and `rule` gives the result of any other.
    """
    found = dict(symbols)
    for node in nodes:
        if found.keys().isdisjoint(reads_values(node)):
            continue
        given, outputs, count = names(node.inputs), names(node.outputs), len(moved_inputs(node))
        if count and found.keys().isdisjoint(given[count:]):
            moved = [found.get(name, real[name]) for name in given[:count]]
            pool = np.concatenate([each.astype(object).ravel() for each in moved])
            places = np.split(np.arange(len(pool)), np.cumsum([each.size for each in moved])[:-1])
            numbered = [p.reshape(each.shape) for p, each in zip(places, moved, strict=True)]
            results = move(node, opset, numbered, real)
            found.update(zip(outputs, (np.asarray(pool[each]) for each in results), strict=False))
        else:
            inputs = [found.get(name, real[name]) for name in given if name]
            symbol = rule(node, inputs, real[outputs[0]])
            found.update(dict.fromkeys(outputs[1:], np.array(None)) | {outputs[0]: symbol})
    return found


def move(node: ir.Node, opset: int, numbers: Sequence[Array], real: Tensors) -> list[Array]:
    """Run an operator that only moves values on `numbers`, which stand for its first inputs.

    A view is a reshape. ONNX Runtime runs any other, in float32, which all its kernels take.
    """
    outputs = names(node.outputs)
    if node.op_type in VIEWS:
        return [numbers[0].reshape(real[outputs[0]].shape)]
    if max(each.max(initial=0) for each in numbers) > _WHOLE_IN_FLOAT32:
        raise UnsupportedError(f"a {node.op_type} moves too many values")
    feed = {f"moved_{n}": each.astype(np.float32) for n, each in enumerate(numbers)}
    settings = names(node.inputs)[len(numbers) :]
    if node.op_type == "Pad" and settings[1:]:
        settings[1] = ""  # Callers pad only with 0, the default, in whatever type.
    alone = ir.serde.serialize_node(node)
    alone.input[:], alone.output[:] = [*feed, *settings], outputs
    feed |= {name: real[name] for name in settings if name}
    declared = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None
        )
        for name, x in feed.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in outputs if name]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([alone], "move", declared, results),
        opset_imports=[onnx.helper.make_opsetid(*each) for each in (("", opset), (ML, 1))],
        ir_version=_IR_VERSION,
    )
    moved = open_session(model.SerializeToString(), threads=1).run(None, feed)
    return [each.astype(np.int64) for each in moved]


def linear(node: ir.Node, inputs: list[Array], real: Array) -> Array | None:
    """Apply a linear operator to symbols that can be added and scaled. Any other gives None."""
    op, (first, *others) = node.op_type, inputs
    is_constant = [each.dtype != object for each in inputs]
    if op in ("Add", "Sum", "Mean"):
        result = reduce(np.add, inputs) * (1 / len(inputs) if op == "Mean" else 1)
    elif op in ("Sub", "Neg"):
        result = first + others[0] * -1 if others else first * -1
    elif op in ("Mul", "MatMul") and any(is_constant):
        result = first * others[0] if op == "Mul" else first @ others[0]
    elif op == "Div" and is_constant[1] and real.dtype.kind == "f":
        result = first * (1 / others[0].astype(np.float64))
    elif op == "Gemm" and all(is_constant[1:]) and not node.attributes.get_int("transA"):
        given = attributes_of(node)
        result = first @ (others[0].T if given.get("transB") else others[0]) * given.get("alpha", 1)
        result = result + others[1] * given.get("beta", 1) if others[1:] else result
    elif op in ("ReduceSum", "ReduceMean"):
        axes = np.ravel(others[0] if others else attributes_of(node).get("axes", []))
        if not len(axes):
            return None
        result = reduce(partial(np.sum, keepdims=True), axes.tolist(), first)
        result = result * (result.size / first.size if op == "ReduceMean" else 1)
    else:
        return None
    return np.asarray(result, object).reshape(real.shape)


def elementwise(function: Callable[..., object], *inputs: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(inputs), 1)(*inputs), object)
