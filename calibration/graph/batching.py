"""Giving a graph a free batch size, and checking on sample rows that the rewrite mixes no rows.

Where no rewrite gives the original's outputs, the graph runs at its own batch size, which is slower
to serve. Clients may send any number of rows either way.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from calibration.graph.analysis import Graph, Tensors, names, reads
from calibration.graph.precision import agree, precision_of
from calibration.graph.writer import NodeWriter
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import OnnxGraph, runtime_errors
from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import PREFIX, as_logits
from guard.errors import GuardError, one_line
from guard.tensors import Array

_INITIAL_STATES = {"RNN": [5], "GRU": [5], "LSTM": [5, 6]}  # Their places among the inputs.


@dataclass(frozen=True)
class BatchedModel:
    """The graph that goes into the bundle, with its description and an open session."""

    proto: onnx.ModelProto
    spec: ModelSpec
    runtime: OnnxGraph

    @classmethod
    def of(cls, graph: Graph, spec: ModelSpec) -> "BatchedModel":
        proto = graph.proto()
        return cls(proto, spec, OnnxGraph(proto.SerializeToString(), fixed_batch=spec.fixed_batch))

    def logits(self, batch: Array) -> Array:
        """The logits [rows, classes] that ONNX Runtime computes for normalised rows."""
        return as_logits(self.outputs(batch)[self.spec.logits_tensor])

    def outputs(self, batch: Array) -> dict[str, Array]:
        return run(self.runtime, batch.astype(self.spec.input.dtype, copy=False))


def run(graph: OnnxGraph, rows: Array) -> dict[str, Array]:
    """The graph's outputs on rows of the user's data."""
    try:
        return graph.run(rows)
    except runtime_errors() as error:
        raise GuardError(
            f"the model cannot run on rows of shape {list(rows.shape[1:])} ({one_line(error)}); "
            "check that the data belongs to it"
        ) from error


def with_free_batch(graph: Graph, own_batch: int, sample: Array, expected: Tensors) -> Graph | None:
    """The first rewrite for any number of rows that gives the `expected` outputs on `sample`.

    Returns None if there is none, and for a graph that branches on its input or quantises
    dynamically, since a row's answer would then depend on the rest of its batch.
    """
    # A few sample rows may not show that a batch shares one branch, or one quantisation scale.
    if graph.branching() or any(n.op_type.startswith("DynamicQuantize") for n in graph.nodes):
        return None
    copies = free_batch_rewrites(graph, own_batch)
    return next((each for each in copies if matches_outputs(each, None, sample, expected)), None)


def matches_outputs(
    graph: Graph, fixed_batch: int | None, sample: Array, expected: Tensors
) -> bool:
    """Check that a graph gives the `expected` outputs on `sample`, however the rows are batched."""
    precision = precision_of(graph)
    try:
        runtime = OnnxGraph(graph.content(), fixed_batch=fixed_batch)
        for rows in (slice(None), slice(None, None, -2), slice(1)):
            actual = run(runtime, np.ascontiguousarray(sample[rows]))
            if not all(agree(actual[name], expected[name][rows], precision) for name in expected):
                return False
    except GuardError as error:  # A size that is baked in somewhere else.
        stop_if_out_of_memory(error)
        return False
    return True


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
            writer.replace_output(name, writer.op("Reshape", name, np.array([-1, *value.shape])))
        elif value.shape[1:] == (rows, 2):  # Each label's two probabilities, as a forest has them.
            writer.replace_output(name, writer.op("Transpose", name, perm=[1, 0, 2]))
        else:
            continue
        changed = True
    return changed


def free_batch_rewrites(original: Graph, own_batch: int) -> Iterator[Graph]:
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
