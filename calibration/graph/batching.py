"""Giving a graph a free batch size, and checking on sample rows that the rewrite mixes no rows.

Where no rewrite gives the original's outputs, the graph runs at its own batch size, which is slower
to serve. Clients may send any number of rows either way.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from calibration.graph.analysis import Graph, Tensors
from calibration.graph.batch_axis import with_a_free_batch
from calibration.graph.precision import agree, precision_of
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import OnnxGraph, runtime_errors
from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import as_logits
from guard.errors import GuardError, one_line
from guard.tensors import Array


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


def freed(graph: Graph, own_batch: int, sample: Array, expected: Tensors) -> Graph | None:
    """The first rewrite for any number of rows that gives the `expected` outputs on `sample`.

    Returns None if there is none, and for a graph that branches on its input or quantises
    dynamically, since a row's answer would then depend on the rest of its batch.
    """
    # A whole batch sets that scale, or takes one branch, though a few rows may not show it.
    if graph.branching() or any(n.op_type.startswith("DynamicQuantize") for n in graph.nodes):
        return None
    copies = with_a_free_batch(graph, own_batch)
    return next((each for each in copies if gives(each, None, sample, expected)), None)


def gives(graph: Graph, fixed_batch: int | None, sample: Array, expected: Tensors) -> bool:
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
