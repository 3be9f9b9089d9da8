"""Walking all trees at once with boxes, where the model itself walks each with a row."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import WORD_BITS, Boxes
from guard.verification.trees.layout import Layout
from guard.verification.trees.runs import is_first_of_run
from guard.verification.trees.ways import Ways

# Two numbers share an int64, since a shift costs less than a second lookup.
_HALF, _LOWER_HALF, _ONE = np.array(32), np.array((1 << 32) - 1), np.array(1)
_MOST_PATHS = 1 << 16  # At the roots, and in the tables, of the boxes that are walked together.
_MOST_WAYS = 1 << 23
_SHALLOW = 7  # Up to this depth, paths that have ended are not worth setting aside.


@dataclass
class Walk:
    """The leaves that some boxes reach, by box, by tree, and from left to right.

    A split is *open* if the box lies on both of its sides. One lies before each leaf but the first
    that a box reaches in a tree.
    """

    leaf: Array
    is_first: Array  # In its tree.


@dataclass
class ChangeLimit:
    """At most so many features may leave a row's own cells. No leaf that needs more is reached."""

    most: int
    own: Boxes  # For each box.
    is_forced: Array  # [features, boxes]: the changes that count, and that the box needs anyway.
    is_counted: Array  # [features]

    @cached_property
    def bit(self) -> Array:
        """Uint64 [features]. Features that share one are counted once, which only keeps more."""
        places = np.arange(len(self.is_counted), dtype=np.uint64) % np.uint64(WORD_BITS)
        return np.asarray(self.is_counted.astype(np.uint64) << places)


class Walker:
    """Takes all paths of all boxes a level down at a time, and so keeps them in order."""

    def __init__(self, layout: Layout, ways: Ways) -> None:
        forest, self._layout, self._ways = layout.forest, layout, ways
        self.most_boxes = max(1, min(_MOST_PATHS // layout.trees, _MOST_WAYS // ways.tests))
        is_split = forest.left != np.arange(len(forest.left))
        # A node's code has its place in `_children`, above its test. The leaves come first there.
        place = np.where(is_split, len(forest.leaves) + is_split.cumsum() - 1, layout.below[:, 0])
        code = place << _HALF | ways.test
        self._roots = code[: layout.trees].copy()
        self._children = np.empty((len(code), 2), np.int64)
        self._children[place] = code[forest.left[:, None] + [0, 1] * is_split[:, None]]

    def walk(
        self, boxes: Boxes, most_open: float = math.inf, limit: ChangeLimit | None = None
    ) -> Walk | None:
        """None as soon as the boxes leave more than `most_open` splits open. None may be empty."""
        table, trees = self._ways.by_box(boxes), self._layout.trees
        ways, code, offset = table.ravel(), self._roots, None
        if len(table) > 1:
            code = np.tile(code, len(table))
            offset = np.arange(0, table.size, table.shape[1]).repeat(trees)
        most, ended, changed = len(code) + most_open, [], None
        if limit is not None:
            own_ways, bit = self._ways.by_box(limit.own).ravel(), limit.bit[self._ways.feature]
            changed = np.bitwise_or.reduce(limit.bit[:, None] * limit.is_forced).repeat(trees)
        for level in range(len(self._layout.levels)):
            test = code & _LOWER_HALF
            if level > _SHALLOW and 2 * np.count_nonzero(is_live := test >= trees) < len(code):
                live = is_live.nonzero()[0]
                ended.append(_keys(code, offset)[~is_live])
                code, test, most = code[live], test[live], most - len(ended[-1])
                offset, changed = (None if a is None else a[live] for a in (offset, changed))
                if not len(live):
                    break
            if offset is not None:
                test += offset
            taken = ways.take(test).view(bool).nonzero()[0]
            if limit is not None and changed is not None:
                is_own = own_ways.take(test).view(bool).take(taken)
                changed = changed.take(path := taken >> _ONE)
                changed |= bit.take(code.take(path) & _LOWER_HALF) * ~is_own
                fits = (np.bitwise_count(changed) <= limit.most).nonzero()[0]
                taken, changed = taken.take(fits), changed.take(fits)
            if len(taken) > most:
                return None
            code = self._children.take(code >> _HALF, 0).take(taken)
            if offset is not None:
                offset = offset.take(taken >> _ONE)
        if ended:
            keys = np.concatenate([*ended, _keys(code, offset)])
            keys.sort()
            leaf, tree = keys & _LOWER_HALF, keys >> _HALF
        else:
            leaf, tree = code >> _HALF, code & _LOWER_HALF
        return Walk(leaf, is_first_of_run(tree))

    def leaves(self, points: Boxes) -> Array:
        """[points, trees], by `Forest.leaves`, for boxes that have one cell in each feature."""
        parts = np.array_split(np.arange(len(points)), -(-len(points) // self.most_boxes))
        walks = (self.walk(points.take(some)) for some in parts)
        leaves = np.concatenate([walk.leaf for walk in walks if walk is not None])
        return np.asarray(self._layout.stored[leaves].reshape(len(points), self._layout.trees))

    def halves(self, boxes: Boxes, node: Array) -> Boxes:
        """Each box on the left of its own split, and then on the right."""
        forest = self._layout.forest
        feature, cut, bits = forest.feature[node], forest.cut[node], forest.left_bits[node]
        both = boxes.take(np.arange(len(node)).repeat(2))
        left, right = ((feature, np.arange(side, len(both), 2)) for side in (0, 1))
        both.high[left] = np.minimum(both.high[left], cut)
        both.low[right] = np.maximum(both.low[right], cut + 1)
        both.bits[left] &= bits
        both.bits[right] &= ~bits
        return both


def _keys(code: Array, offset: Array | None) -> Array:
    """For paths at their leaves: numbers that sort as a `Walk` does, with the leaf below."""
    tree = code & _LOWER_HALF
    return np.asarray((tree if offset is None else tree + offset) << _HALF | code >> _HALF)
