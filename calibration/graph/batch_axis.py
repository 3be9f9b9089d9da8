"""Rewrites that give a graph's tensors a free first axis. None is sure to keep its outputs."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import Graph, Tensors, names, reads
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX

_INITIAL_STATES = {"RNN": [5], "GRU": [5], "LSTM": [5, 6]}  # Their places among the inputs.


def put_rows_first(graph: Graph, shown: Tensors, rows: int) -> bool:
    """Put the axis of rows first in the outputs that squeeze it away, or that have it second.

    `shown` has each output for a batch of that many `rows`. Returns whether any has changed.
    """
    writer, changed = NodeWriter(graph, f"{PREFIX}rows/"), False
    varying = graph.varying()
    tensors = {n: v for n, v in shown.items() if n in varying and isinstance(v, np.ndarray)}
    lacking = {n: v for n, v in tensors.items() if v.shape[:1] != (rows,) and v.size}
    has_scores = any(v.dtype.kind == "f" and n not in lacking for n, v in tensors.items())
    for name, value in lacking.items():
        if rows == 1 and value.ndim < 2 and not has_scores:
            writer.reshow(name, writer.op("Reshape", name, np.array([-1, *value.shape])))
        elif value.shape[1:] == (rows, 2):  # Each label's two probabilities, as a forest has them.
            writer.reshow(name, writer.op("Transpose", name, perm=[1, 0, 2]))
        else:
            continue
        changed = True
    return changed


def with_a_free_batch(original: Graph, own_batch: int) -> Iterator[Graph]:
    """Yield rewrites of a graph that declare any number of rows, the least changed first.

    None is sure to keep the graph's outputs, so the caller has to test each.
    """
    graph = original.copy()
    for tensor in (graph.values[name] for name in (*graph.inputs, *graph.outputs)):
        if tensor.shape is not None and len(tensor.shape):
            tensor.shape = ir.Shape(["rows", *tensor.shape[1:]])
    yield graph
    writer, from_input = NodeWriter(graph, f"{PREFIX}batch/"), set(graph.inputs)
    for node in graph.nodes:
        inputs = names(node.inputs)
        for place in _INITIAL_STATES.get(node.op_type, ()):
            state = graph.constant(inputs[place]) if place < len(inputs) else None
            if state is not None and not state.any():  # It starts from zeros without them too.
                writer.rewire(node, place, "")
        if not from_input.isdisjoint(reads(node)):
            from_input.update(names(node.outputs))
            if node.op_type == "Reshape" and (shape := graph.constant(inputs[-1])) is not None:
                _free_reshape(writer, node, shape.copy(), own_batch)
    yield graph


def _free_reshape(writer: NodeWriter, node: ir.Node, shape: np.ndarray, own_batch: int) -> None:
    """Let a Reshape whose constant shape holds the batch size infer that size."""
    # A recurrent layer's output has the steps first, and the rows second.
    for place in np.flatnonzero(shape[:2] == own_batch)[:1]:
        shape[place] = 0 if -1 in shape else -1  # Only one size can be inferred; 0 copies the old.
        node.attributes.clear()  # Its only attribute, allowzero, would turn that off.
        writer.rewire(node, 1, shape)
