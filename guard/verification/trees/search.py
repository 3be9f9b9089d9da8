"""Branch and bound over a forest's cells, until a row is proven or an example is confirmed.

A node is a box around one row, in search of one change of its decision. A walk finds the leaves
that it reaches, and the sum of each tree's best bounds it (Chen et al., arXiv 1906.03849). If that
cannot tell, the relaxation tightens the bound and offers a point to run the model at. What is still
open is split. The budget is in nodes, and rows do not affect each other, so a verdict depends on
neither the load, the batch nor the pauses.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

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
from guard.verification.trees.forest import Forest
from guard.verification.trees.frontier import Bounded, Frontier
from guard.verification.trees.layout import Layout
from guard.verification.trees.neighbourhoods import Ball, RuledBox, RuledCells
from guard.verification.trees.objectives import Objectives
from guard.verification.trees.screen import Screen
from guard.verification.trees.tightening import Tightening
from guard.verification.trees.walk import Walker
from guard.verification.trees.ways import Ways

_VALUES_IN_A_SLICE = 1 << 15  # Of a batch. Each takes some 60 bytes while it is worked on.
_ROWS_FOR_A_SCREEN = 128
# A frontier with more is worked off in halves. Values are one for each tree and class or objective,
# and a split counts once for each objective, and for every few categories that it may part.
_MOST_VALUES, _MOST_OPEN_SPLITS, _FEW_CATEGORIES = 1 << 21, 1 << 17, 8


@dataclass(slots=True)
class _Rows:
    """Some rows, and what is found out about them so far."""

    batch: Array
    x: Array  # [features, rows]
    decision: Array
    radius: Array
    around: Ball
    max_nodes: int
    nodes: Array  # Those that it has had, besides its roots.
    is_open: Array  # It may yet be proven or confirmed.
    in_doubt: Array  # A box may flip it, and formulas hide whether it holds an allowed point.
    confirmed: Array
    example: Array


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
        self._layout = Layout(self.cells.forest)
        self._ways = Ways(self._layout)
        self._walker = Walker(self._layout, self._ways)
        self._objectives = Objectives(self._layout, spec)
        values = self._layout.trees * spec.classes
        self._most_boxes = max(1, min(self._walker.most_boxes, _MOST_VALUES // values))
        self._logits = logits
        self._rule = spec.decision
        self._order = ORDERS[norm]
        relations = preprocessing.relations
        self._is_sparse = relations is not None and relations.max_changed is not None
        # A corner keeps each category, so its example would often need more changes than another.
        is_a_range = norm == "linf" and not (self._is_sparse or self.cells.changes_categories)
        self._tries_corners = is_a_range and not self._objectives.is_mixed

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
        size = max(1, _VALUES_IN_A_SLICE // math.prod(batch.shape[1:]))
        for start in range(0, len(batch), size):
            some = slice(start, start + size)
            x = self.cells.of(own := batch[some])
            is_open = self.cells.known(x)
            state = np.zeros(len(own), int), is_open, np.zeros(len(own), bool)
            found = outcome.confirmed[some], outcome.example[some]
            around = self._around(x, radius[some], rounded)
            rows = _Rows(own, x, decision[some], radius[some], around, max_nodes, *state, *found)
            yield from self._settling(rows, outcome.proven[some])

    def lengths(self, batch: Array, changed: Array) -> Array:
        """Float64 [rows]: the size of each change in the norm."""
        costs = self.cells.costs(self.cells.of(batch), self.cells.of(changed))
        return np.asarray(np.linalg.norm(costs, self._order, axis=0))

    def _around(self, x: Array, radius: Array, rounded: bool) -> Ball:
        if isinstance(self.cells, RuledCells):
            return RuledBox(self.cells, x, radius, rounded)
        return Ball(self.cells, x, radius, rounded, self._order)

    def _settling(self, rows: _Rows, proven: Array) -> Work[None]:
        counted = rows.is_open.nonzero()[0]
        if self._rule.flips:
            counted = counted[~self._rule.exempt(rows.decision[counted])]
        unsettled = counted
        waiting: list[Frontier] = []
        try:
            boxes = rows.around.boxes(counted)
            if len(counted) >= _ROWS_FOR_A_SCREEN and self._screen is not None:
                kept = yield from self._screening(self._screen, rows.decision[counted], boxes)
                unsettled, boxes = counted[kept], boxes.take(kept)
            for start in range(0, len(boxes), size := self._most_boxes):
                if start:
                    yield
                index, unsettled = unsettled[:size], unsettled[size:]
                changes = self._objectives.specification(rows.decision[index])
                box, numbers = changes.row, np.arange(len(changes.row))
                is_all = len(index) == len(boxes)
                own = boxes if is_all else boxes.take(np.arange(start, start + len(index)))
                waiting.append(Frontier(index[box], numbers, box, own))
                while waiting:
                    yield
                    waiting[-1:] = yield from self._searching(rows, waiting[-1], changes)
        finally:  # If the work is stopped, only the rows that have no node left are proven.
            for frontier in waiting:
                rows.is_open[frontier.row] = False
            if len(unsettled):
                rows.is_open[unsettled] = False
            if self.cells.has_limits:
                stays = self.cells.stays_known(rows.x[:, counted], rows.radius[counted])
                rows.is_open[counted[~stays]] = False
            proven[:] = rows.is_open & ~rows.in_doubt

    @cached_property
    def _screen(self) -> Screen | None:
        is_useful = not self._objectives.is_mixed and Screen.suits(self._layout)
        return Screen(self._layout, self._ways) if is_useful else None

    def _screening(self, screen: Screen, decision: Array, boxes: Boxes) -> Work[Array]:
        """The places of the rows that the screen leaves open. The search would prove the others."""
        is_open = np.zeros(len(boxes), bool)
        for some in np.array_split(np.arange(len(boxes)), -(-len(boxes) // screen.most_boxes)):
            yield
            changes = self._objectives.specification(decision[some])
            row = changes.row
            goals = self._objectives.goals(changes, np.arange(len(row)), decision[some][row])
            least, most = screen.logits(boxes.take(some))
            is_open[some[row[goals.is_open(goals.bounds_from(least[row], most[row]))]]] = True
        return is_open.nonzero()[0]

    def _searching(
        self, rows: _Rows, frontier: Frontier, changes: Specification
    ) -> Work[list[Frontier]]:
        """Bound these nodes, and return what is left of them. The last is searched first."""
        if np.count_nonzero(is_open := rows.is_open[frontier.row]) < len(is_open):
            frontier = frontier.only(is_open)
        if not len(frontier):
            return []
        if (walked := self._walked(rows, frontier, changes)) is None:
            return frontier.halves()
        nodes = walked.only(walked.goals.is_open(walked.bounds))
        if nodes is not None and frontier.start is None and self._tries_corners:
            nodes = self._past_the_corners(rows, nodes)
        if nodes is None:
            return []

        yield
        frontier, goals = nodes.frontier, nodes.goals
        problems, bounds = goals.guided(nodes.problems, nodes.bounds)
        budget = rows.around.budget(frontier.row, frontier.boxes)
        found = Tightening(self._layout, problems, goals, frontier.boxes, budget)
        yield from found.sweeping(bounds, frontier.start)
        if not np.count_nonzero(found.is_open):
            return []
        # A node that cannot be divided is tried, and all its points get that one answer.
        is_divisible, tried = problems.sizes > 0, found.may_flip.nonzero()[0]
        if len(tried):
            is_sure = self._try(rows, frontier.row[tried], found.guess.take(tried))
            rows.in_doubt[frontier.row[tried[~(is_sure | is_divisible[tried])]]] = True
        kept = found.is_open & is_divisible & rows.is_open[frontier.row]
        if not np.count_nonzero(kept):
            return []
        np.add.at(rows.nodes, frontier.row[kept], 2)
        rows.is_open[rows.nodes > rows.max_nodes] = False
        if not (kept := kept & rows.is_open[frontier.row]).any():
            return []

        yield
        return [self._children(rows, frontier, found, kept)]

    def _children(
        self, rows: _Rows, frontier: Frontier, found: Tightening, kept: Array
    ) -> Frontier:
        """Two for each node that is `kept`, less any that holds no allowed point."""
        boxes, split, start = found.branching(kept, rows.around.tied)
        boxes = self._walker.halves(boxes, split)
        row, change = frontier.row[kept].repeat(2), frontier.change[kept].repeat(2)
        halves = Frontier(row, change, np.arange(len(row)), boxes, start)
        halves = halves.only(np.asarray(boxes.nonempty().all(axis=0)))
        if not len(halves):
            return halves
        boxes, meets = rows.around.narrowed(halves.row, halves.boxes)
        return replace(halves, boxes=boxes).only(np.broadcast_to(meets, len(halves)))

    def _walked(self, rows: _Rows, frontier: Frontier, changes: Specification) -> Bounded | None:
        """Walk the nodes' boxes. None if they are too many to take together."""
        if len(frontier.boxes) > self._most_boxes:
            return None
        goals = self._objectives.goals(changes, frontier.change, rows.decision[frontier.row])
        most = math.inf
        if len(frontier) > 1:
            if goals.higher.size * self._layout.trees > _MOST_VALUES:
                return None
            categories = int(np.bitwise_count(frontier.boxes.bits).sum(axis=2).max())
            most = _MOST_OPEN_SPLITS // (len(goals.higher) * (1 + categories // _FEW_CATEGORIES))
        limit = rows.around.limit(frontier.row_of_box, frontier.boxes) if self._is_sparse else None
        if (walk := self._walker.walk(frontier.boxes, most, limit)) is None:
            return None
        if (problems := self._objectives.problems(walk, frontier.box, goals, most)) is None:
            return None
        if frontier.start is not None:  # Nearly all roots are settled without it.
            goals = self._objectives.within(walk, frontier.box, goals)
        return Bounded(frontier, goals, problems, problems.best_leaves())

    def _past_the_corners(self, rows: _Rows, nodes: Bounded) -> Bounded | None:
        """Try a corner of each node that is clearly open, and return the nodes that are left."""
        if (clear := nodes.only(nodes.is_clearly_open)) is None:
            return nodes
        self._try(rows, clear.frontier.row, clear.corners(self._layout))
        return nodes.only(rows.is_open[nodes.frontier.row])

    def _try(self, rows: _Rows, row: Array, guess: Boxes) -> Array:
        """Run the model at a point of each `guess`. Returns where it is allowed, and inside."""
        y, is_allowed, is_inside = rows.around.points(row, guess)
        if np.count_nonzero(is_allowed) < len(row):
            row, y = row[is_allowed], y[:, is_allowed]
        if len(row):
            changed = self.cells.into(rows.batch.take(row, 0), y)
            decision = self._rule.decide(self._logits(changed))
            # Backward, so that the first of a row's examples stays.
            found = self._rule.flipped(rows.decision[row], decision).nonzero()[0][::-1]
            row = row[found]
            rows.confirmed[row], rows.is_open[row] = True, False
            rows.example[row] = changed.take(found, 0)
        return np.asarray(is_allowed & is_inside)
