"""Finding a model's penultimate features, and making them one of its outputs."""

from dataclasses import dataclass, replace

import numpy as np

from calibration.graph.analysis import Graph, reads_values
from calibration.graph.batching import BatchedModel
from calibration.graph.lower import BEFORE_ROUNDING
from calibration.graph.precision import agree, precision_of
from calibration.graph.writer import NodeWriter
from calibration.memory import stop_if_out_of_memory
from guard.detection.scorers import FEATURES_TENSOR
from guard.errors import GuardError, quote
from guard.tensors import Array

MAX_FEATURES = 8192
_LAST_LAYERS = ("Gemm", "MatMul", "Conv")


@dataclass(frozen=True)
class Features:
    tensor: str  # Its name in the user's model.
    model: BatchedModel  # With one more output, float32 [N, features].


def find_features(model: BatchedModel, choice: str, sample: Array) -> Features | None:
    """`choice` is auto, none or a tensor's name. `sample` is a batch for the model."""
    if choice == "none":
        return None
    graph = Graph.of(model.proto)
    penultimate = _penultimate(graph, model.spec.logits_tensor)
    if choice == "auto":
        try:
            return None if penultimate is None else _expose(model, graph, penultimate, sample)
        except GuardError as error:
            stop_if_out_of_memory(error)
            return None  # The logits alone will do.
    try:
        return _expose(model, graph, choice, sample)
    except GuardError as error:
        example = "" if penultimate is None else f", such as {quote(penultimate)}"
        raise GuardError(
            f"--features is {quote(choice)}, but {error}; give auto, none, or the name of a "
            f"tensor with at most {MAX_FEATURES:,} values a row{example}"
        ) from error


def input_as_features(model: BatchedModel, rows: Array, gaps: bool) -> Features | None:
    """For a model with no layers to read, such as trees. `rows` is a batch, to show its spread."""
    name = model.spec.input.name
    known = np.ma.masked_invalid(rows)
    spread = known.std(axis=0, dtype=np.float64).filled(0)
    writer = NodeWriter(Graph.of(model.proto), f"{FEATURES_TENSOR}/")
    cast = writer.as_float(name)
    if gaps:  # Each stands at its feature's mean. NaN is greater than nothing.
        present = writer.op("Greater", cast, np.array(-np.inf))
        cast = writer.op("Where", present, cast, known.mean(axis=0).filled(0))
    even = writer.op("Div", cast, np.where(spread > 0, spread, 1))
    try:
        return replace(_expose(model, writer.graph, even, rows[:8]), tensor=name)
    except GuardError as error:
        stop_if_out_of_memory(error)
        return None


def features_beside_logits(model: BatchedModel) -> BatchedModel:
    """A model whose logits are its features followed by its own logits, to differentiate both."""
    writer = NodeWriter(Graph.of(model.proto), f"{FEATURES_TENSOR}/")
    logits = writer.as_float(model.spec.logits_tensor)
    both = writer.op("Concat", FEATURES_TENSOR, writer.op("Flatten", logits), axis=1)
    spec = replace(model.spec, logits_tensor=writer.output(both, f"{FEATURES_TENSOR}/both"))
    return replace(model, proto=writer.graph.proto(), spec=spec)


def _penultimate(graph: Graph, name: str) -> str | None:
    """What the last layer with weights receives, unless that is the input itself."""
    varying = graph.varying()
    name = BEFORE_ROUNDING if BEFORE_ROUNDING in varying else name
    while (node := graph.producer(name)) and len(read := varying & {*reads_values(node)}) == 1:
        (name,) = read
        if node.op_type in _LAST_LAYERS:
            return None if name in graph.inputs else name
    return None


def _expose(model: BatchedModel, graph: Graph, name: str, sample: Array) -> Features:
    if name not in graph.values or graph.producer(name) is None:
        raise GuardError("the model computes no such tensor")
    writer = NodeWriter(graph, f"{FEATURES_TENSOR}/")
    writer.output(writer.op("Flatten", writer.as_float(name)), FEATURES_TENSOR)
    exposed = BatchedModel.of(graph, model.spec)
    runtime = exposed.runtime
    together = runtime.run(sample)[FEATURES_TENSOR]
    apart = np.concatenate([runtime.run(row[None])[FEATURES_TENSOR] for row in sample[:2]])
    if len(together) != len(sample) or not agree(apart, together[:2], precision_of(graph)):
        raise GuardError("that tensor does not have the shape [rows, ...]")
    if together.shape[1] > MAX_FEATURES:
        raise GuardError(f"that tensor has {together.shape[1]:,} values a row")
    return Features(name, exposed)
