"""The open nodes of branch and bound, for many rows at once."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import Boxes
from guard.verification.trees.layout import Layout
from guard.verification.trees.objectives import Goals, Problems
from guard.verification.trees.tightening import WarmStart


@dataclass
class Frontier:
    """Nodes, sorted by their row. The roots of one row share a box."""

    row: Array
    change: Array  # The place in the specification of what each searches for.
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
        """The second and the first. A row's nodes are parted only once it is alone."""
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
    goals: Goals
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
        return type(self)(frontier, self.goals.only(kept), problems, self.bounds[:, kept])

    @property
    def is_clearly_open(self) -> Array:
        """[nodes]: the bound is further past the goal than the box's lowest corner is short of it.

        Some corner then nearly always flips the row, and trying one costs less than a relaxation.
        """
        return np.asarray(self.bounds[0] > -self.problems.constant[0])

    def corners(self, layout: Layout) -> Boxes:
        """Each box, with each range cut down to the end toward which its open splits gain."""
        problems, boxes = self.problems, self.frontier.boxes
        feature = layout.forest.feature[layout.parting(problems.left, problems.right)]
        gains = np.bincount(feature * len(boxes) + problems.owner, problems.gains, boxes.low.size)
        gains = gains.reshape(boxes.low.shape)
        low = np.where(gains > 0, np.maximum(boxes.low, boxes.high), boxes.low)
        return Boxes(
            low, np.where(gains < 0, np.minimum(boxes.low, boxes.high), boxes.high), boxes.bits
        )
