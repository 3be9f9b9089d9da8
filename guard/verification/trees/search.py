"""Branch and bound over a forest's cells, until a row is proven or an example is confirmed.

The bound is the sum of each tree's best reachable leaf (Chen et al., arXiv 1906.03849). A node is
split where those leaves cannot all be reached at once. The budget is in nodes, and rows do not
affect each other, so a verdict depends on neither the load, the batch nor the pauses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from guard.bundle.decision_kinds import Specification
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.outcome import Outcome
from guard.verification.reach import ORDERS
from guard.verification.slices import Work, finish
from guard.verification.trees.boxes import Boxes
from guard.verification.trees.cells import Cells
from guard.verification.trees.forest import Forest, Leaves
from guard.verification.trees.frontier import Frontier, Split, runs
from guard.verification.trees.neighbourhoods import Ball, RuledBox, RuledCells
from guard.verification.trees.sparsity import Sparse

_VALUES_IN_A_SLICE = 1 << 14  # Of a batch. Each takes some 60 bytes while it is worked on.
_PAIRS_AT_THE_ROOT = 1 << 20  # If each row reached every leaf. It sets the rows taken together.
_VALUES_IN_A_FRONTIER = 1 << 19  # Leaves times features. A larger one is worked off in halves.

_Waiting: TypeAlias = list[tuple[Frontier, bool]]  # Each with whether it is ranked.


@dataclass(frozen=True)
class _Rows:
    """Some rows, and what is found out about them so far."""

    batch: Array
    x: Array  # [features, rows]
    decision: Array
    radius: Array
    around: Ball
    budget: Array  # The nodes that are left. Below 0, the row is undecided.
    in_doubt: Array  # A box may flip it, and formulas hide whether it holds an allowed point.
    confirmed: Array
    example: Array

    @property
    def is_open(self) -> Array:
        is_open: Array = ~self.confirmed & (self.budget >= 0)
        return is_open


class TreeVerifier:
    """Verifies rows of a forest. `logits` runs the model, which judges each example and tie."""

    def __init__(
        self,
        forest: Forest,
        logits: Callable[[Array], Array],
        spec: ModelSpec,
        preprocessing: Preprocessing,
        norm: str,
    ) -> None:
        kind = RuledCells if preprocessing.has_rules else Cells
        self.cells = kind(forest, preprocessing, spec.input.dtype)
        self._leaves = Leaves(self.cells.forest, self.cells.searched)
        self._logits = logits
        self._rule = spec.decision
        self._kind = spec.decision.kind
        self._order = ORDERS[norm]
        matrix, offset = spec.decision.affine(spec.classes)
        self._scores = np.ascontiguousarray((forest.logits @ matrix).T)  # [width, leaves]
        self._scores[:, 0] += offset[0]
        self._tail, self._matrix, self._offset = forest.tail, matrix, offset[0]
        self._rounding = forest.rounding @ np.abs(matrix)
        # How many terms a row has for each of the rule's scores.
        self._terms = spec.classes if self._kind.is_curved else spec.decision.top_k
        self._terms *= 1 if forest.tail is None else len(forest.tail.rounding)
        # Boosting gives each class its own trees, and the others cannot change a comparison.
        starts = np.flatnonzero(np.diff(self._leaves.tree, prepend=-1))
        counts = np.logical_or.reduceat(self._scores != 0, starts, axis=1)
        counts[:, 0] = True
        self._counts = counts[:, self._leaves.tree] if len(counts) > 2 and not forest.tail else None

    def settle(
        self, batch: Array, decision: Array, radius: Array, max_nodes: int, rounded: bool = False
    ) -> Outcome:
        """Verify each row within its own `radius`. `decision` is the model's on `batch`.

        If `rounded`, a changed value is also taken as the model's type would round it.
        """
        outcome = Outcome.undecided(batch)
        finish(self.settling(outcome, batch, decision, radius, max_nodes, rounded))
        return outcome

    def settling(
        self,
        outcome: Outcome,
        batch: Array,
        decision: Array,
        radius: Array,
        max_nodes: int,
        rounded: bool,
    ) -> Work[None]:
        """The work of `settle`, which fills in the `outcome`."""
        size = max(1, _VALUES_IN_A_SLICE // max(1, batch[:1].size))
        for start in range(0, len(batch), size):
            some = slice(start, start + size)
            x = self.cells.of(batch[some])
            budget = np.where(self.cells.known(x), max_nodes, -1)
            found = outcome.confirmed[some], outcome.example[some]
            state = self._around(x, radius[some], rounded), budget, np.zeros(len(budget), bool)
            rows = _Rows(batch[some], x, decision[some], radius[some], *state, *found)
            yield from self._settling(rows, outcome.proven[some])

    def _around(self, x: Array, radius: Array, rounded: bool) -> Ball:
        if isinstance(self.cells, RuledCells):
            return RuledBox(self.cells, x, radius, rounded)
        return Ball(self.cells, x, radius, rounded, self._order)

    def _settling(self, rows: _Rows, proven: Array) -> Work[None]:
        x, radius = rows.x, rows.radius
        counted = np.flatnonzero(rows.is_open & ~self._rule.exempt(rows.decision))
        size = max(1, _PAIRS_AT_THE_ROOT // (self._scores.size * self._terms))
        waiting: _Waiting = []
        begun = 0
        try:
            while begun < len(counted):
                if begun:
                    yield
                index = counted[begun : begun + size]
                changes = self._kind.specification(rows.decision[index], len(self._scores))
                boxes = rows.around.boxes(index)
                waiting.append((self._roots(rows, index, boxes, changes), False))
                begun += size
                while waiting:
                    yield
                    waiting[-1:] = self._branch(rows, *waiting[-1], changes)
        finally:  # If the work is stopped, only the rows that have no node left are proven.
            for frontier, _ in waiting:
                rows.budget[frontier.row] = -1
            rows.budget[counted[begun:]] = -1
            rows.budget[counted[~self.cells.stays_known(x[:, counted], radius[counted])]] = -1
            proven[:] = rows.is_open & ~rows.in_doubt

    def lengths(self, batch: Array, changed: Array) -> Array:
        """Float64 [rows]: the size of each change in the norm."""
        costs = self.cells.costs(self.cells.of(batch), self.cells.of(changed))
        return np.asarray(np.linalg.norm(costs, self._order, axis=0))

    def _roots(self, rows: _Rows, index: Array, boxes: Boxes, changes: Specification) -> Frontier:
        """A node for each decision that each of these rows could be changed to."""
        node, leaf = self._leaves.reachable(boxes)
        box, higher, lower = changes
        if len(box) > len(index):
            edges = node.searchsorted(np.arange(len(index) + 1))
            node, pairs = runs(edges[box], edges[box + 1])
            leaf = leaf[pairs]
        falling, rising = (
            (scores * len(self._leaves)).take(node, axis=1) + leaf for scores in (higher, lower)
        )
        value = self._scores.take(rising) - self._scores.take(falling)
        value[:, leaf == 0] += self._rounding[lower] + self._rounding[higher]
        if self._counts is not None:
            kept = (self._counts.take(rising) | self._counts.take(falling)).any(axis=0)
            node, leaf, value = node[kept], leaf[kept], value[:, kept]
        if self._tail is not None:  # The first line guides, and the others bound each sum.
            sums = self._tail.sums[leaf].T
            value = np.vstack([value.mean(axis=0), -sums, sums])
        numbers, boxes = np.arange(len(box)), boxes.only(self.cells.searched)
        roots = Frontier(self._leaves, index[box], numbers, boxes.take(box), node, leaf, value)
        if self._tail is not None or not self._kind.is_curved:
            return roots
        # All terms count together, so the splits follow their mix.
        return roots.guided(self._kind.emphasis(-roots.bounds(False), rows.decision[roots.row]))

    def _least_terms(self, frontier: Frontier, changes: Specification, bounds: Array) -> Array:
        """[terms, nodes]: a lower bound on each term of each node's change, from the lines'."""
        if self._tail is None:
            return -bounds[int(self._kind.is_curved) :]  # A guide is no term.
        below, above = np.split(bounds[1:].T, 2, axis=1)
        least, most = self._tail.bounds(-below, above)
        higher, lower = changes.higher[:, frontier.change], changes.lower[:, frontier.change]
        weights = self._matrix.T[higher] - self._matrix.T[lower]
        with np.errstate(invalid="ignore"):  # What is not finite rules nothing out.
            terms = (weights * np.where(weights > 0, least, most)).sum(axis=2, where=weights != 0)
        offset = self._offset[higher] - self._offset[lower]
        return np.asarray(terms + offset - self._rounding[higher] - self._rounding[lower])

    def _branch(
        self, rows: _Rows, frontier: Frontier, ranked: bool, changes: Specification
    ) -> _Waiting:
        """Bound these nodes, and return what is left of them. The last is searched first."""

        def is_open(nodes: Frontier, bounds: Array) -> Array:
            terms = self._least_terms(nodes, changes, bounds)
            return ~(self._kind.slack(terms, rows.decision[nodes.row]) > 0)

        meets: Array | bool = True
        if ranked:  # A root is as narrow as it can be, and holds its own row.
            frontier, meets = rows.around.narrowed(frontier)
        kept = rows.is_open[frontier.row] & meets & is_open(frontier, frontier.bounds(ranked))
        if not kept.any():
            return []
        frontier = frontier.only(kept)
        if (
            len(frontier) > 1
            and len(frontier.leaf) * len(frontier.boxes.low) > _VALUES_IN_A_FRONTIER
        ):
            first = _first_half(frontier.row)
            return [(frontier.only(~first), ranked), (frontier.only(first), ranked)]
        frontier = frontier if ranked else frontier.ranked()
        if isinstance(rows.around, RuledBox) and (limit := rows.around.limit) is not None:
            sparse = Sparse.of(
                frontier, rows.around.own.only(self.cells.searched).take(frontier.row), *limit
            )
            kept = (sparse.left >= 0) & is_open(frontier, sparse.bounds)
            if not kept.any():
                return []
            sparse = sparse.only(kept)
            frontier, split = sparse.frontier, sparse.split(rows.around.tied)
        else:
            split = frontier.split(rows.around.tied)
        self._try(rows, frontier.row, split)
        # A node that cannot be divided has just been tried, and all its rows get one answer.
        kept = split.divisible & ~rows.confirmed[frontier.row]
        np.subtract.at(rows.budget, frontier.row[kept], 2)
        kept &= rows.is_open[frontier.row]
        return [(frontier.children(split, kept), True)] if kept.any() else []

    def _try(self, rows: _Rows, row: Array, split: Split) -> None:
        """Run the model where a bound is attained, and at each row's most promising node."""
        order = np.lexsort((-split.promise, row))
        is_first = np.ones(len(row), bool)
        is_first[1:] = row[1:] != row[:-1]
        tried = order[is_first | split.agreed[order]]
        row = row[tried]
        y, is_allowed, is_inside = rows.around.points(row, split.guess.take(tried))
        rows.in_doubt[row[~(is_allowed & is_inside) & ~split.divisible[tried]]] = True
        if not len(row := row[is_allowed]):
            return
        changed = self.cells.into(rows.batch[row], y[:, is_allowed])
        flipped = self._rule.flipped(rows.decision[row], self._rule.decide(self._logits(changed)))
        found, first = np.unique(row[flipped], return_index=True)
        rows.confirmed[found] = True
        rows.example[found] = changed[flipped][first]


def _first_half(row: Array) -> Array:
    """Half of the nodes. A row's are parted only once it is alone, or its batch could matter."""
    if row[0] == row[-1]:
        return np.arange(len(row)) < len(row) // 2
    return np.asarray(row < max(row[len(row) // 2], row[0] + 1))
