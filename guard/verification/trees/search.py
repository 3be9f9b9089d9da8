"""Branch and bound over a forest's cells, until a row is proven or an example is confirmed.

A node is a box around one row, in search of one change of its decision. It goes through these steps
until one of them decides it:

1. A walk finds the leaves that the box reaches. The sum of each tree's best one is a bound (Chen et
   al., arXiv 1906.03849), which proves most rows.
2. If that bound is far past the boundary, the model is run at one corner of the box, which then
   nearly always confirms the row.
3. Dual decomposition tightens the bound, and gives a point at which the model is run.
4. The cells that the bound rules out are cut from the box. The rest is split where the trees
   disagree most, and both children start from the parent's multipliers.

A tie within rounding is put to the model itself. So with enough nodes the answer is exact in each
norm, unless formulas tie the columns. The budget is in nodes and not in time, and rows do not
affect each other, so a verdict depends on neither the load, the batch nor the pauses.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from guard.bundle.decision_kinds import Specification
from guard.bundle.manifest import ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array
from guard.verification.outcome import Outcome
from guard.verification.perturbations import ORDERS
from guard.verification.slices import Work, finish
from guard.verification.trees.boxes import Boxes
from guard.verification.trees.cells import Cells
from guard.verification.trees.forest import Forest, Layout
from guard.verification.trees.neighbourhoods import Ball, ToleranceBox, ToleranceCells
from guard.verification.trees.objectives import Objectives, Problems, Targets
from guard.verification.trees.screen import Screen
from guard.verification.trees.tightening import Tightening, WarmStart
from guard.verification.trees.walk import SplitTable, Walker

_VALUES_IN_A_SLICE = 1 << 15  # Input values at once. Each takes some 60 bytes meanwhile.
_ROWS_FOR_A_SCREEN = 128
# A frontier with more is worked off in halves. Values are one for each tree and class or objective,
# and a split counts once for each objective, and for every few categories that it may part.
_MOST_VALUES, _MOST_OPEN_SPLITS, _FEW_CATEGORIES = 1 << 21, 1 << 17, 8


@dataclass
class Frontier:
    """Open nodes of the search, sorted by their row. The roots of one row share a box."""

    row: Array
    change: Array  # The index in the specification of what each node searches for.
    box: Array
    boxes: Boxes
    start: WarmStart | None = None  # Roots have none.

    def __len__(self) -> int:
        return len(self.row)

    @property
    def row_of_box(self) -> Array:
        row = np.empty(len(self.boxes), np.intp)
        row[self.box] = self.row
        return row

    def only(self, kept: Array) -> Self:
        """The `kept` nodes, each with a box of its own."""
        boxes = self.boxes.take(self.box[kept])
        return self._some(kept, np.arange(len(boxes)), boxes)

    def halves(self) -> list[Self]:
        """Split the nodes in two, the second half first. Only a lone row's nodes are parted."""
        row, middle = self.row, len(self) // 2
        if row[0] < row[-1]:
            middle = int(row.searchsorted(max(row[middle], row[0] + 1)))
        return [self._run(slice(middle, None)), self._run(slice(middle))]

    def _run(self, nodes: slice) -> Self:
        box = self.box[nodes]
        return self._some(nodes, box - box[0], self.boxes.take(np.arange(box[0], box[-1] + 1)))

    def _some(self, nodes: Array | slice, box: Array, boxes: Boxes) -> Self:
        start = None if self.start is None else self.start.only(nodes)
        return type(self)(self.row[nodes], self.change[nodes], box, boxes, start)


@dataclass
class Bounded:
    """Nodes whose boxes have been walked, with the sum of each tree's best leaf."""

    frontier: Frontier
    targets: Targets
    problems: Problems
    bounds: Array  # [objectives, nodes]

    def only(self, kept: Array) -> Self | None:
        """The `kept` nodes, each with a box of its own. None if there are none."""
        if not (count := np.count_nonzero(kept)):
            return None
        if count == len(kept) == len(self.frontier.boxes):
            return self
        frontier = self.frontier.only(kept)
        problems = replace(self.problems.only(kept)[0], box=frontier.box)
        return type(self)(frontier, self.targets.only(kept), problems, self.bounds[:, kept])

    @property
    def is_clearly_open(self) -> Array:
        """Bool [nodes]: the bound is further above 0 than the box's lowest corner is below it.

        Some corner then nearly always flips the row, and trying one costs less than a relaxation.
        """
        return np.asarray(self.bounds[0] > -self.problems.constant[0])

    def corners(self, layout: Layout) -> Boxes:
        """Each box, with each range cut down to the end toward which its open splits gain."""
        problems, boxes = self.problems, self.frontier.boxes
        feature = layout.forest.feature[layout.common_ancestors(problems.left, problems.right)]
        gains = np.bincount(feature * len(boxes) + problems.owner, problems.gains, boxes.low.size)
        gains = gains.reshape(boxes.low.shape)
        low = np.where(gains > 0, np.maximum(boxes.low, boxes.high), boxes.low)
        return Boxes(
            low, np.where(gains < 0, np.minimum(boxes.low, boxes.high), boxes.high), boxes.bits
        )


@dataclass(slots=True)
class _Rows:
    """The state of the search for some rows."""

    batch: Array
    x: Array  # [features, rows]
    decision: Array
    radius: Array
    around: Ball
    max_nodes: int
    nodes: Array  # How many nodes each row has used, besides its roots.
    is_open: Array  # The row may yet be proven or confirmed.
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
        kind = ToleranceCells if preprocessing.has_rules else Cells
        self.cells = kind(forest, preprocessing, spec.input.dtype)
        self._layout = Layout(self.cells.forest)
        self._table = SplitTable(self._layout)
        self._walker = Walker(self._layout, self._table)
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

    def verify(
        self, batch: Array, decision: Array, radius: Array, max_nodes: int, rounded: bool = False
    ) -> Outcome:
        """Verify each row within its own `radius`. `decision` is the model's on `batch`.

        If `rounded`, a changed value is also taken as the model's type would round it.
        """
        outcome = Outcome.undecided(batch)
        finish(self.verifying(outcome, batch, decision, radius, max_nodes, rounded))
        return outcome

    def verifying(
        self,
        outcome: Outcome,
        batch: Array,
        decision: Array,
        radius: Array,
        max_nodes: int,
        rounded: bool,
    ) -> Work[None]:
        """`verify` as pausable work, which fills in `outcome`."""
        size = max(1, _VALUES_IN_A_SLICE // math.prod(batch.shape[1:]))
        for start in range(0, len(batch), size):
            some = slice(start, start + size)
            x = self.cells.of(own := batch[some])
            is_open = self.cells.known(x)
            state = np.zeros(len(own), int), is_open, np.zeros(len(own), bool)
            found = outcome.confirmed[some], outcome.example[some]
            around = self._around(x, radius[some], rounded)
            rows = _Rows(own, x, decision[some], radius[some], around, max_nodes, *state, *found)
            yield from self._verifying(rows, outcome.proven[some])

    def lengths(self, batch: Array, changed: Array) -> Array:
        """Float64 [rows]: the size of each change in the norm."""
        costs = self.cells.costs(self.cells.of(batch), self.cells.of(changed))
        return np.asarray(np.linalg.norm(costs, self._order, axis=0))

    def _around(self, x: Array, radius: Array, rounded: bool) -> Ball:
        if isinstance(self.cells, ToleranceCells):
            return ToleranceBox(self.cells, x, radius, rounded)
        return Ball(self.cells, x, radius, rounded, self._order)

    def _verifying(self, rows: _Rows, proven: Array) -> Work[None]:
        counted = rows.is_open.nonzero()[0]
        if self._rule.flips:
            counted = counted[~self._rule.exempt(rows.decision[counted])]
        unsearched = counted
        waiting: list[Frontier] = []
        try:
            boxes = rows.around.boxes(counted)
            if len(counted) >= _ROWS_FOR_A_SCREEN and self._screen is not None:
                kept = yield from self._screening(self._screen, rows.decision[counted], boxes)
                unsearched, boxes = counted[kept], boxes.take(kept)
            for start in range(0, len(boxes), size := self._most_boxes):
                if start:
                    yield
                index, unsearched = unsearched[:size], unsearched[size:]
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
            if len(unsearched):
                rows.is_open[unsearched] = False
            if self.cells.has_limits:
                stays = self.cells.stays_known(rows.x[:, counted], rows.radius[counted])
                rows.is_open[counted[~stays]] = False
            proven[:] = rows.is_open & ~rows.in_doubt

    @cached_property
    def _screen(self) -> Screen | None:
        is_useful = not self._objectives.is_mixed and Screen.suits(self._layout)
        return Screen(self._layout, self._table) if is_useful else None

    def _screening(self, screen: Screen, decision: Array, boxes: Boxes) -> Work[Array]:
        """The indices of the rows that the screen cannot prove."""
        is_open = np.zeros(len(boxes), bool)
        for some in np.array_split(np.arange(len(boxes)), -(-len(boxes) // screen.most_boxes)):
            yield
            changes = self._objectives.specification(decision[some])
            row = changes.row
            targets = self._objectives.targets(changes, np.arange(len(row)), decision[some][row])
            least, most = screen.logits(boxes.take(some))
            is_open[some[row[targets.is_open(targets.bounds_from(least[row], most[row]))]]] = True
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
        nodes = walked.only(walked.targets.is_open(walked.bounds))
        if nodes is not None and frontier.start is None and self._tries_corners:
            nodes = self._past_the_corners(rows, nodes)
        if nodes is None:
            return []

        yield
        frontier, targets = nodes.frontier, nodes.targets
        problems, bounds = targets.guided(nodes.problems, nodes.bounds)
        budget = rows.around.budget(frontier.row, frontier.boxes)
        found = Tightening(self._layout, problems, targets, frontier.boxes, budget)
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
        """The two children of each `kept` node, less any that holds no allowed point."""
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
        targets = self._objectives.targets(changes, frontier.change, rows.decision[frontier.row])
        most = math.inf
        if len(frontier) > 1:
            if targets.higher.size * self._layout.trees > _MOST_VALUES:
                return None
            categories = int(np.bitwise_count(frontier.boxes.bits).sum(axis=2).max())
            most = _MOST_OPEN_SPLITS // (len(targets.higher) * (1 + categories // _FEW_CATEGORIES))
        limit = rows.around.limit(frontier.row_of_box, frontier.boxes) if self._is_sparse else None
        if (walk := self._walker.walk(frontier.boxes, most, limit)) is None:
            return None
        if (problems := self._objectives.problems(walk, frontier.box, targets, most)) is None:
            return None
        if frontier.start is not None:  # Nearly all roots are decided without it.
            targets = self._objectives.within(walk, frontier.box, targets)
        return Bounded(frontier, targets, problems, problems.best_leaves())

    def _past_the_corners(self, rows: _Rows, nodes: Bounded) -> Bounded | None:
        """Try a corner of each node that is clearly open, and return the nodes that are left."""
        if (clear := nodes.only(nodes.is_clearly_open)) is None:
            return nodes
        self._try(rows, clear.frontier.row, clear.corners(self._layout))
        return nodes.only(rows.is_open[nodes.frontier.row])

    def _try(self, rows: _Rows, row: Array, guess: Boxes) -> Array:
        """Run the model at a point of each `guess`, and record the examples.

        Returns whether each point was allowed and lay inside its box.
        """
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
