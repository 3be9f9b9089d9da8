"""Lowering: the core as a few plain operators, for attacks, backward graphs and proofs.

Only this copy is lowered, never the graph that is served. Each tensor keeps its name. Gemm and
BatchNormalization count as plain, since ONNX Runtime fuses them and a scorer's cost follows that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from calibration.graph.analysis import ML, Graph, attributes_of, moved_inputs, names, operator_name
from calibration.graph.writer import NodeWriter
from guard.detection.verdicts import PREFIX

LOGITS = f"{PREFIX}logits"  # The output that is added where the scores are not the logits.
# Where the scores are rounded, so that `LOGITS` follow their ties: the logits before that.
BEFORE_ROUNDING = f"{LOGITS}/before_rounding"
BACKWARD_PREFIX = f"{PREFIX}backward/"  # Of each tensor that the forward pass lacks.
_ZERO = 1e-7  # SOFTMAX_ZERO gives no probability to a score this small.

# From a node's attributes and its inputs to its outputs, or to none where it stays as it is.
Pattern = Callable[..., list[str]]


def lower(graph: Graph, logits: str) -> Graph:
    """A copy of a graph in plain operators, whose one output is `logits`."""
    core = graph.copy()
    core.model.graph.outputs[:] = [core.values[logits]]
    writer = NodeWriter(core, f"{PREFIX}lowered/")
    for node in core.ancestors([logits]):
        if node.domain == ML and node.op_type in _PATTERNS:
            results = _PATTERNS[node.op_type](writer, attributes_of(node), *names(node.inputs))
            for name, result in zip(names(node.outputs), results, strict=False):
                if name:
                    writer.replace(name, result)
    if BEFORE_ROUNDING in core.values:
        writer.replace(LOGITS, BEFORE_ROUNDING)
    if (exact := _log_odds_undone(writer, logits)) is not None:
        writer.replace(logits, exact)
    writer.sort()
    return core


def unknown_operators(core: Graph) -> set[str]:
    """The operators of a lowered graph that have no copy in torch."""
    from calibration.graph.ops import OPERATORS

    return set(map(operator_name, core.ancestors(core.outputs))) - OPERATORS.keys()


def is_classical(graph: Graph, scores: str) -> bool:
    """Whether the scores come from a table model without gradients, such as trees or an SVM."""
    for_tables = [node.op_type for node in graph.ancestors([scores]) if node.domain == ML]
    if any(name.startswith("TreeEnsemble") for name in for_tables):  # Known without loading torch.
        return True
    return bool(for_tables and unknown_operators(lower(graph, scores)))


def write_label(writer: NodeWriter, labels: Sequence[int | str], scores: str) -> str:
    """Write the nodes that give the label of each row's highest score."""
    listed = np.array(labels, object if isinstance(labels[0], str) else int)
    return writer.op("Gather", listed, writer.op("ArgMax", scores, axis=1, keepdims=0))


def _scaler(writer: NodeWriter, given: dict[str, Any], x: str) -> list[str]:
    centred = writer.op("Sub", writer.as_float(x), np.array(given.get("offset", 0.0)))
    return [writer.op("Mul", centred, np.array(given.get("scale", 1.0)))]


def _binarizer(writer: NodeWriter, given: dict[str, Any], x: str) -> list[str]:
    threshold = np.array(given.get("threshold", 0.0))
    return [writer.as_float(writer.op("Greater", writer.as_float(x), threshold))]


def _vectorizer(writer: NodeWriter, _: dict[str, Any], *parts: str) -> list[str]:
    columns = (writer.op("Flatten", writer.as_float(part)) for part in parts)
    return [writer.op("Concat", *columns, axis=1)]


def _linear(writer: NodeWriter, given: dict[str, Any], x: str) -> list[str]:
    """Lower a LinearClassifier or a LinearRegressor to a Gemm and its transform."""
    op, transform = writer.op, given.get("post_transform", "NONE")
    labels = given.get("classlabels_ints") or given.get("classlabels_strings", ())
    bias = np.array(given.get("intercepts") or [0.0] * given.get("targets", 1))
    if transform == "PROBIT" or (labels and not given.get("intercepts")):
        return []
    weight = np.reshape(given["coefficients"], (len(bias), -1))
    scores = op("Gemm", writer.as_float(x), weight, bias, transB=1)
    is_one_row = (len(bias), len(labels)) == (1, 2)
    ranked = op("Concat", op("Neg", scores), scores, axis=1) if is_one_row else scores
    if transform == "LOGISTIC":
        scores = op("Sigmoid", scores)
    if is_one_row:  # ONNX Runtime takes no softmax of these.
        scores = op("Concat", op("Sub", np.array(1.0), scores), scores, axis=1)
    elif transform.startswith("SOFTMAX"):
        if transform == "SOFTMAX_ZERO":
            counts = op("Greater", op("Abs", scores), np.array(_ZERO))
            scores = op("Add", scores, op("Log", writer.as_float(counts)))
        scores = op("Softmax", scores, axis=1)
    return [write_label(writer, labels, ranked), scores] if labels else [scores]


_PATTERNS: dict[str, Pattern] = {
    "Binarizer": _binarizer,
    "FeatureVectorizer": _vectorizer,
    "LinearClassifier": _linear,
    "LinearRegressor": _linear,
    "Scaler": _scaler,
}


def _log_odds_undone(writer: NodeWriter, logits: str) -> str | None:
    """Where the logits are log(p) - log(1 - p) of sigmoids, write those sigmoids' inputs."""
    name = logits
    for op_type in ("Cast", "Sub", "Log", "Max"):  # As the head writes them.
        node = writer.graph.producer(name)
        if node is None or node.op_type != op_type or not name.startswith(PREFIX):
            return None
        name = names(node.inputs)[0]
    return _without_sigmoids(writer, name)


def _without_sigmoids(writer: NodeWriter, name: str) -> str | None:
    """Rewrite a tensor that only arranges sigmoids' outputs, to arrange their inputs instead."""
    node = writer.graph.producer(name)
    if node is None:
        return None
    inputs = names(node.inputs)
    if node.op_type == "Sigmoid":
        return inputs[0]
    moved = inputs if node.op_type == "Cast" else moved_inputs(node)
    sources = [source for each in moved if (source := _without_sigmoids(writer, each))]
    if not moved or len(sources) < len(moved):
        return None
    return writer.like(node, [*sources, *inputs[len(moved) :]])[names(node.outputs).index(name)]
