"""Looking behind the operators that keep the order of a row's scores, such as a Softmax."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import FLOATS, MOVES, VIEWS, Graph, names, reads_values

# Functions of each value alone that rise wherever they are defined, and those that level off too.
RISING = frozenset({"Log", "Sqrt", "Sinh", "Asinh", "Elu", "Selu"})
SATURATING = frozenset({"Sigmoid", "Tanh", "Exp", "Softplus", "Softsign", "Erf", "Atan"})
SOFTMAXES = frozenset({"Softmax", "LogSoftmax", "QLinearSoftmax"})
QUANTISERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
_POSITIVE = ("Exp", "Sigmoid", "Softmax", "Softplus", "Abs", "ReduceL1", "ReduceL2", "Not", "Equal")
_KEEPS_POSITIVE = MOVES | {"Cast", "ReduceSum", "ReduceMean", "ReduceMax", "Sqrt"}


@dataclass(frozen=True)
class Step:
    """One order-preserving or order-reversing node on the way back from the scores."""

    node: ir.Node
    source: str  # The tensor whose order it keeps.
    falls: bool = False  # It reverses that order.
    saturates: bool = False


def steps_behind(graph: Graph, name: str) -> list[Step]:
    """The nodes before a tensor, last first, as far as each keeps or reverses a row's order."""
    varying = graph.varying()
    steps = []
    while (node := graph.producer(name)) and (step := _step(graph, node, varying)):
        steps.append(step)
        name = step.source
    return steps


def behind_views(graph: Graph, name: str) -> str:
    """The earliest tensor that holds the values of `name`, perhaps in another shape or type."""
    while (node := graph.producer(name)) and node.op_type in VIEWS | {"Cast"}:
        name = names(node.inputs)[0]
    return name


def _step(graph: Graph, node: ir.Node, varying: set[str]) -> Step | None:
    op, inputs = node.op_type, names(node.inputs)
    if op in ("Add", "Sub", "Mul", "Div", "Pow"):
        return _arithmetic(graph, node, varying)
    if op == "Concat":
        return Step(node, inputs[1]) if _is_pair(graph, inputs) else None
    if not inputs or [name for name in reads_values(node) if name in varying] != inputs[:1]:
        return None
    if op in SATURATING | SOFTMAXES or op == "Neg":
        return Step(node, inputs[0], falls=op == "Neg", saturates=op != "Neg")
    if op == "Reciprocal":
        return Step(node, inputs[0], falls=True) if is_positive(graph, inputs[0]) else None
    keeps = (
        op in VIEWS | RISING | {"LpNormalization"}
        or (op in ("Sum", "Mean") and len(inputs) == 1)
        or (op == "Cast" and node.attributes.get_int("to") in FLOATS)
        or (op == "LeakyRelu" and node.attributes.get_float("alpha", 0.01) > 0)
        or (op == "Normalizer" and node.attributes.get_string("norm") in ("L1", "L2"))
        or (op in QUANTISERS and all(_scalar(graph, each) is not None for each in inputs[1:]))
    )
    return Step(node, inputs[0]) if keeps else None


def _arithmetic(graph: Graph, node: ir.Node, varying: set[str]) -> Step | None:
    """The step for arithmetic with one number for all classes, or None for any other.

    That number is a constant, or a reduction of the row's own scores.
    """
    op, (first, second) = node.op_type, names(node.inputs)
    if first in varying and second in varying:
        is_shared = op in ("Add", "Sub") or (op == "Div" and is_positive(graph, second))
        return Step(node, first) if is_shared and _is_total(graph, second, first, varying) else None
    source, other = (first, second) if first in varying else (second, first)
    if (number := _scalar(graph, other)) is None:
        return None
    if op in ("Add", "Sub"):
        return Step(node, source, falls=op == "Sub" and source == second)
    if op == "Pow" and source == second:
        return Step(node, source, number < 1, saturates=True) if 0 < number != 1 else None
    is_reciprocal = op == "Div" and source == second
    if not number or ((is_reciprocal or op == "Pow") and not is_positive(graph, source)):
        return None
    return Step(node, source, falls=(number < 0) != is_reciprocal)


def _scalar(graph: Graph, name: str) -> float | None:
    """The number that fills a constant, or None if the tensor is no such constant."""
    value = graph.constant(behind_views(graph, name))
    is_one = value is not None and value.size and value.dtype.kind in "fiu" and not np.ptp(value)
    return float(value.flat[0]) if is_one and value is not None else None


def _is_total(graph: Graph, name: str, source: str, varying: set[str]) -> bool:
    """Whether a tensor is a reduction of `source`, and of nothing else."""
    node = graph.producer(behind_views(graph, name))
    between = graph.ancestors([name], [source])
    made = {source, *(each for part in between for each in names(part.outputs))}
    read = {each for part in between for each in reads_values(part)}
    return node is not None and node.op_type.startswith("Reduce") and read & varying <= made


def is_positive(graph: Graph, name: str) -> bool:
    """Whether the graph shows that a tensor is never negative."""
    if (value := graph.constant(name)) is not None:
        return bool(value.dtype.kind in "fiub" and (value >= 0).all())
    if (node := graph.producer(name)) is None:
        return False
    if node.op_type in ("Add", "Sum", "Mul", "Div", "Concat"):
        return all(is_positive(graph, each) for each in names(node.inputs))
    if node.op_type in _KEEPS_POSITIVE:
        return is_positive(graph, names(node.inputs)[0])
    return node.op_type in _POSITIVE


def _is_pair(graph: Graph, columns: list[str]) -> bool:
    """Whether the inputs of a Concat are the two columns 1 - p and p."""
    rest = graph.producer(behind_views(graph, columns[0]))
    if len(columns) != 2 or rest is None or rest.op_type != "Sub":
        return False
    one, other = names(rest.inputs)
    same = behind_views(graph, other) == behind_views(graph, columns[1])
    return same and _scalar(graph, one) == 1
