"""Running a graph's head by itself, on synthetic scores on both sides of each decision boundary.

Real rows may never come near a cut-off. So the head is run along lines through the space of scores,
and the places where an output changes are found by bisection.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from calibration.graph.analysis import Graph, Tensors, names, reads, reads_values
from calibration.graph.head.outputs import Dependents
from calibration.graph.precision import precision_of
from calibration.memory import stop_if_out_of_memory
from guard.backends.onnx_runtime import runtime_errors
from guard.detection.verdicts import as_logits
from guard.tensors import Array

_NEAR = (-3, -1, 0, 0.25, 0.5, 0.75, 1, 2, 4)  # Along the line from one real row to another.
_FAR = (*-np.geomspace(1e4, 0.1, 11), 0, *np.geomspace(0.1, 1e4, 11))
_TO_EVEN = (-100, -10, -3, -1, 0, 0.5, 0.9, 0.999)  # From a row toward equal scores.
_ACROSS = (0, 0.499, 0.501)
_LINES = 6  # Of each kind.
_MAX_CLASS_LINES = 2048
_BISECTED = 12  # Changes of a class. Each column of a comparison gets a few of its own.
_BISECTIONS = 48
_ADJACENT = 1e-6


@dataclass(frozen=True)
class Runs:
    """Runs a graph on real rows.

    Each row fills a batch of its own, so the axis of rows need not be known in any tensor.
    """

    graph: Graph
    rows: Array
    batch: int

    def __call__(self, tensors: Iterable[str]) -> list[Tensors]:
        run = self.graph.function(self.feed(self.rows[0]), tensors)
        return [run(self.feed(row)) for row in self.rows]

    @cached_property
    def precision(self) -> str:
        return precision_of(self.graph)

    def feed(self, row: Array) -> dict[str, Array]:
        return {self.graph.inputs[0]: row[None].repeat(self.batch, 0).astype(self.rows.dtype)}

    def rows_of(self, runs: Iterable[Tensors], name: str) -> Array:
        """Float64 [rows, values] of a tensor whose first axis is the rows."""
        return np.array([run[name].reshape(self.batch, -1)[0] for run in runs], np.float64)


@dataclass(frozen=True)
class Probes:
    """A model's logits and other tensors at some real and synthetic points."""

    logits: Array  # [points, classes]
    values: dict[str, list[Array]]  # Of each tensor, at each point.
    real: int = 0  # The first that many points are real rows.
    edges: Sequence[tuple[int, int]] = ()  # Pairs of points that only a decision lies between.


def tolerance_of(logits: Array, precision: str, real: int | None = None) -> Array:
    """For each row, the gap between two logits below which rounding may decide.

    The first `real` rows show how large logits usually are.
    """
    size = np.abs(logits).max(axis=1)
    size = np.maximum(size, np.median(size[:real]))
    tolerance: Array = 1e-4 * np.minimum(size, 1) + 1e-5 * size
    return tolerance * (200 if precision == "FP16" else 1)


class _Line(NamedTuple):
    """A line through two inputs of the head. A stop of 0 is `start`, and one of 1 is `end`."""

    start: Tensors
    end: Tensors
    stops: Sequence[float]


class _Sample(NamedTuple):
    """The head's logits and watched tensors at one stop on a line."""

    stop: float
    logits: Array
    values: Tensors


def probe(runs: Runs, logits: str, dependents: Dependents) -> Probes:
    """Record the logits and the `dependents` on real rows, along lines, and around each change."""
    wanted = [*dependents.watched, *dependents.numbers]
    head = _Head(runs, logits, wanted)
    real = list(filter(None, map(head.evaluate, head.real)))
    changes: dict[tuple[str, int], list[tuple[_Line, _Sample, _Sample]]] = {}
    samples = list(real)
    for line in head.lines(real, dependents):
        along = list(
            filter(None, (head.evaluate(head.at(line, stop), stop) for stop in line.stops))
        )
        samples += along
        for first, second in pairwise(along):
            for name in dependents.watched:
                for column in _differing(first.values[name], second.values[name]):
                    changes.setdefault((name, column), []).append((line, first, second))

    edges, rng = [], np.random.default_rng(0)
    for (name, column), found in changes.items():
        for number in rng.permutation(len(found))[: max(1, 2 * _BISECTED // len(changes))]:
            line, first, second = found[int(number)]
            edges.append((len(samples), len(samples) + 1))
            samples += _bisected(head, line, first, second, name, column)
    values = {name: [each.values[name] for each in samples] for name in wanted}
    return Probes(np.array([each.logits for each in samples]), values, len(real), edges)


def _bisected(
    head: "_Head", line: _Line, first: _Sample, second: _Sample, name: str, column: int
) -> list[_Sample]:
    """Bisect for the place where one value of a tensor changes.

    Returns the two points on either side of it, and then those that were passed on the way.
    """
    passed = []
    for _ in range(_BISECTIONS):
        stop = (first.stop + second.stop) / 2
        if (middle := head.evaluate(head.at(line, stop), stop)) is None:
            break
        is_past = column in _differing(first.values[name], middle.values[name])
        is_new = not np.array_equal(middle.logits, (second if is_past else first).logits)
        first, second = (first, middle) if is_past else (middle, second)
        passed += [middle] * is_new
        if not is_new and np.allclose(first.logits, second.logits, _ADJACENT, 0):
            break
    return [first, second, *passed]


def _differing(first: Array, second: Array) -> list[int]:
    if first.shape != second.shape:
        return [0]
    columns: list[int] = np.flatnonzero(first != second).tolist()
    return columns


class _Head:
    """The least part of a graph from which both the logits and the `wanted` tensors follow."""

    def __init__(self, runs: Runs, logits: str, wanted: Sequence[str]) -> None:
        self._runs, self._logits, self._wanted = runs, logits, wanted
        cut = _cut(runs.graph, logits, wanted)
        self.real = [{name: run[name] for name in cut} for run in runs(cut)]
        self._run = runs.graph.function(self.real[0], [logits, *wanted])
        varying = runs.graph.varying()
        self._stacked = {
            name: np.array([point[name] for point in self.real], np.float64)
            for name in cut
            if name in varying and self.real[0][name].dtype.kind == "f"
        }
        self._are_probabilities = {
            name
            for name, values in self._stacked.items()
            if values.ndim > 2 and values.min() >= 0 and np.allclose(values.sum(axis=-1), 1, 1e-4)
        }

    def evaluate(self, point: Tensors, stop: float = 0) -> _Sample | None:
        """The logits and outputs at a point, or None where the model has no answer."""
        try:
            found = self._run(point)
        except runtime_errors() as error:
            stop_if_out_of_memory(error)
            return None
        logits = as_logits(found[self._logits].reshape(self._runs.batch, -1))[0]
        values = {name: self._first_row(found[name]) for name in self._wanted}
        return _Sample(stop, logits, values) if np.isfinite(logits).all() else None

    def at(self, line: _Line, stop: float) -> Tensors:
        """The head's inputs at a stop on a line. Probabilities stay on the simplex."""
        point = dict(line.start if stop < 0.5 else line.end)
        for name in self._stacked:
            with np.errstate(all="ignore"):
                start = line.start[name].astype(np.float64)
                value = start + stop * (line.end[name] - start)
                if name in self._are_probabilities and value.min() < 0:
                    value = value.clip(0) / value.clip(0).sum(axis=-1, keepdims=True)
                point[name] = np.asarray(value, self.real[0][name].dtype)
        return point

    def lines(self, real: Sequence[_Sample], dependents: Dependents) -> Iterator[_Line]:
        """Yield lines between real rows, from class to class, and for thresholds, far out."""
        rng = np.random.default_rng(0)
        kinds = [str([each.values[n].tolist() for n in dependents.labels]) for each in real]
        firsts = [self.real[n] for n in np.unique(kinds, return_index=True)[1][: _LINES + 1]]
        some = [self.real[n] for n in rng.integers(len(self.real), size=_LINES)]
        for start, end in pairwise([*firsts, *some]):
            yield _Line(start, end, _NEAR)
        for start in some:
            aside = {name: start[name] + self._direction(name, rng) for name in self._stacked}
            yield _Line(start, start | aside, _FAR if dependents.has_thresholds else _NEAR[1:-2])
        if len(self._stacked) != 1 or not real:
            return
        ((name, values),) = self._stacked.items()
        classes, shape = len(real[0].logits), values.shape[1:]
        if values[0].size != classes * self._runs.batch:
            return
        rows = values.reshape(len(values), -1)[:, :classes]
        row = rows[np.nan_to_num(np.diff(np.sort(rows))[:, -1]).argmax()]

        def point(scores: Array) -> Tensors:
            return self.real[0] | {name: np.resize(scores, shape)}

        yield _Line(point(row), point(np.full(classes, row.mean())), _TO_EVEN)
        order = rng.permutation(classes)[:_MAX_CLASS_LINES]
        for first, second in zip(order, np.roll(order, 1), strict=True):
            start = _swapped(row, row.argmax(), first)
            yield _Line(point(start), point(_swapped(start, first, second)), _ACROSS)

    def _direction(self, name: str, rng: np.random.Generator) -> Array:
        """A random direction for a tensor, which keeps each sum that all real rows share."""
        values = np.nan_to_num(self._stacked[name])
        size = float(values.std()) or float(np.abs(values).max()) or 1
        direction = rng.normal(0, size, values.shape[1:])
        for axis, length in enumerate(direction.shape):
            if length > 1 and np.ptp(values.sum(axis=axis + 1), axis=0).max() <= 1e-4 * size:
                direction -= direction.mean(axis=axis, keepdims=True)
        return direction

    def _first_row(self, value: Array) -> Array:
        value = np.asarray(value)
        return (
            value[0] if value.shape[:1] == (self._runs.batch,) and self._runs.batch > 1 else value
        )


def _swapped(row: Array, first: np.integer, second: np.integer) -> Array:
    changed = row.copy()
    changed[[first, second]] = row[[second, first]]
    return changed


def _cut(graph: Graph, logits: str, wanted: Sequence[str]) -> list[str]:
    """The last tensors before the logits from which those and all that is `wanted` follow."""
    core, nodes = set(graph.ancestors([logits])), graph.ancestors([logits, *wanted])
    needed = {logits, *wanted, *(name for n in nodes if n not in core for name in reads_values(n))}
    for node in core:  # A classifier's label follows from what the classifier takes.
        if node.op_type.endswith("Classifier") and names(node.outputs)[0] in needed:
            needed.update(reads_values(node))
    needed &= graph.varying()
    following = graph.varying(needed)
    head = [n for n in nodes if n not in core or not following.isdisjoint(reads_values(n))]
    made = {name for node in head for name in names(node.outputs)}
    taken = needed.union(*map(reads, head)) - made
    return sorted(name for name in taken if graph.constant(name) is None)
