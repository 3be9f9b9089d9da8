"""Tracing whether each value after the trees rises or falls with each sum of leaves.

This serves where those nodes are not affine. A calibration, a vote and an average of probabilities
are all monotone. Their bounds then lie at the ends of the sums' own bounds, so the graph itself can
be asked for them.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from calibration.graph.analysis import COMPARISONS, Graph, names
from calibration.graph.head.order_preserving import RISING, SATURATING, behind_views, is_positive
from calibration.graph.symbols import elementwise, linear
from guard.tensors import Array

_NEVER_FALLING = {
    *(RISING | SATURATING),
    *("Relu", "HardSigmoid", "Clip", "Max", "Min", "Floor", "Ceil", "Round", "Sign", "Cast"),
}


@dataclass(frozen=True)
class Monotone:
    """A value that never falls with the sums `up`, and never rises with the sums `down`.

    With a sum that is in both, it may do anything.
    """

    up: frozenset[int] = frozenset()
    down: frozenset[int] = frozenset()
    obstacle: str = ""  # The operator that put a sum in both.
    inside: "Monotone | None" = None  # The value of which this is the magnitude, or the softmax.
    # Where it depends on which of these is the highest, and then takes that one's value.
    options: tuple["Monotone", ...] = ()
    values: tuple[float, ...] = ()

    def __add__(self, other: "Monotone | float") -> "Monotone":
        other = other if isinstance(other, Monotone) else Monotone()
        obstacle = self.obstacle or other.obstacle
        return Monotone(self.up | other.up, self.down | other.down, obstacle)

    def __mul__(self, factor: float) -> "Monotone":
        if not factor:
            return Monotone()
        return Monotone(self.down, self.up, self.obstacle) if factor < 0 else self + 0

    __radd__, __rmul__ = __add__, __mul__


def through(graph: Graph, node: ir.Node, inputs: list[Array], real: Array) -> Array:
    """The rule for `trace` that gives each output value of a node its `Monotone`."""
    found = linear(node, inputs, real)
    found = _monotone(graph, node, inputs) if found is None else found
    if found is not None:
        return np.asarray(found, object).reshape(real.shape)
    everything = sum((each.sum() for each in inputs if each.dtype == object), Monotone())
    return np.full(np.shape(real), _either_way(everything, node.op_type))


def _monotone(graph: Graph, node: ir.Node, inputs: list[Array]) -> Array | None:
    """The symbols for a nonlinear node's output, or None if it is not known to be monotone."""
    op, (first, *others), given = node.op_type, inputs, names(node.inputs)
    axis = node.attributes.get_int("axis", 0 if op.startswith("Arg") else -1)
    is_last_axis = axis in (-1, first.ndim - 1)
    if op == "Cast" and node.attributes.get_int("to") == ir.DataType.BOOL:
        return None
    if op == "Cast" and all(getattr(each, "options", ()) for each in first.flat):
        return first  # A class stays the same class.
    if op in _NEVER_FALLING or (op == "Abs" and is_positive(graph, given[0])):
        return sum(others, first) + 0
    if op == "Abs":
        return elementwise(lambda each: replace(_either_way(each, op), inside=each), first)
    if op == "Not" or (op == "Reciprocal" and is_positive(graph, given[0])):
        return first * -1
    if op == "Equal" and (first.dtype != object or others[0].dtype != object):
        return elementwise(_equals, *sorted(inputs, key=lambda each: each.dtype != object))
    if op in COMPARISONS:
        return np.asarray((first + others[0] * -1) * (1 if op.startswith("Greater") else -1))
    if op == "Where" and all(each.dtype.kind in "fi" for each in others):
        return np.asarray(first * (others[0] - others[1]))
    if op == "Div" and first.dtype != object and is_positive(graph, given[1]):
        return np.asarray(others[0] * -first)
    if op == "Pow" and first.dtype != object and (first > 0).all():
        return np.asarray(others[0] * (first - 1))
    if op == "Pow" and others[0].dtype != object and is_positive(graph, given[0]):
        return np.asarray(first * others[0])
    if op == "Softmax" and is_last_axis:
        return np.apply_along_axis(
            lambda row: [replace(_lead(row, n), inside=row[n]) for n in range(len(row))], -1, first
        )
    if op == "ArgMax" and is_last_axis:
        source = graph.producer(behind_views(graph, given[0]))
        if source is not None and source.op_type == "Softmax":
            first = elementwise(lambda each: each.inside or each, first)
        options = first.reshape(-1, first.shape[-1])
        return np.array([_choice(tuple(row), np.arange(len(row))) for row in options])
    if op == "ArgMin" and is_last_axis and _is_nearest_knot(graph, given[0]):
        return elementwise(lambda each: each.inside, first[..., 0])
    if first.dtype.kind in "fi" and op in ("Gather", "ArrayFeatureExtractor"):
        axis = -1 if op != "Gather" else node.attributes.get_int("axis", 0)
        found = np.apply_along_axis(lambda t: [_look_up(t, n) for n in others[0].flat], axis, first)
        return np.asarray(found)
    return None


def _either_way(value: Monotone, operator: str) -> Monotone:
    sums = value.up | value.down
    return Monotone(sums, sums, value.obstacle or operator)


def _lead(options: Array | tuple[Monotone, ...], number: int) -> Monotone:
    """A value that rises with the option `number`, and falls with the others."""
    return sum((each * (1 if n == number else -1) for n, each in enumerate(options)), Monotone())


def _choice(options: tuple[Monotone, ...], values: Array) -> Monotone:
    """The entry of `values` for the highest option. It is monotone if all but one are equal."""
    found = _either_way(sum(options, Monotone()), "ArgMax")
    for number, value in enumerate(values):
        if len(rest := set(np.delete(values, number))) == 1:
            found = _lead(options, number) * (value - rest.pop())
    return replace(found, options=options, values=tuple(values))


def _equals(value: Monotone, constant: float) -> Monotone:
    if not value.options:
        return _either_way(value, "Equal")
    return _choice(value.options, np.equal(value.values, constant).astype(float))


def _look_up(table: Array, index: Monotone) -> Monotone:
    if index.options and all(0 <= each < len(table) for each in index.values):
        return _choice(index.options, table[np.array(index.values, int)])
    steps = np.diff(table)
    if (steps >= 0).all() or (steps <= 0).all():
        return index * float(table[-1] - table[0])
    return _either_way(index, "Gather")


def _is_nearest_knot(graph: Graph, distances: str) -> bool:
    """Whether `distances` is |x - knots| for rising knots, as an isotonic map is exported."""
    size = graph.producer(behind_views(graph, distances))
    difference = size and size.op_type == "Abs" and graph.producer(names(size.inputs)[0])
    if not difference or difference.op_type != "Sub":
        return False
    knots = graph.constant(behind_views(graph, names(difference.inputs)[1]))
    return knots is not None and bool((np.diff(knots.ravel()) >= 0).all())
