"""Finds the leaves that boxes reach, by walking all trees at once.

The model walks each tree with a row, and so takes one side of each split. A box may take both.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import MISSING_BIT, WORD_BITS, Boxes, pack, with_bits
from guard.verification.trees.forest import Layout
from guard.verification.trees.ragged import is_first_of_run

# Two booleans in 16 bits.
_LEFT, _RIGHT, _BOTH = np.array([[1, 0], [0, 1], [1, 1]], bool).view(np.uint16).ravel()
# Two numbers share an int64, since a shift costs less than a second lookup.
_HALF, _LOWER_HALF, _ONE = np.array(32), np.array((1 << 32) - 1), np.array(1)
_MOST_PATHS = 1 << 16  # At the roots, and in the tables, of the boxes that are walked together.
_MOST_TABLE_ENTRIES = 1 << 23
_SHALLOW = 7  # Up to this depth, paths that have ended are not worth setting aside.


class SplitTable:
    """Tabulates the sides that boxes take at each of a forest's distinct tests.

    Many nodes share a test, and `test` [nodes] has each node's. The first tests are the leaves',
    one for each tree, and send every box left. Then comes a run of thresholds for each feature and
    each side that a missing value may take, and last the tests for sets of categories.
    """

    def __init__(self, layout: Layout) -> None:
        forest, self._takes_missing = layout.forest, layout.forest.words > 0
        splits = np.flatnonzero(forest.left != np.arange(len(forest.left)))
        is_ordered = forest.ordered[forest.feature[splits]]
        cuts, sets = splits[is_ordered], splits[~is_ordered]
        self.test = forest.tree.astype(np.int64)  # [nodes]

        missing_is_left = (forest.left_bits[cuts, :1] & MISSING_BIT).any(axis=1)
        kinds, run = np.unique(2 * forest.feature[cuts] + missing_is_left, return_inverse=True)
        self._feature, self._missing_is_left = kinds.astype(np.intp) // 2, kinds[:, None] % 2 > 0
        self._before = forest.first_cell[self._feature, None] - 1
        self._past = forest.first_cell[self._feature + 1, None]
        self._firsts = np.cumsum([layout.trees, *(self._past - self._before).ravel()])
        self._shift = self._firsts[:-1, None] - self._before  # From a cut to its test.
        self.test[cuts] = self._shift[run, 0] + forest.cut[cuts]
        self._edges = np.append(0, self._firsts.repeat(3)[:-2])[None]
        self._runs = np.append(_LEFT, np.tile(np.array([_RIGHT, _BOTH, _LEFT]), len(kinds)))[None]

        keys = np.column_stack([forest.feature[sets].astype(np.uint64), forest.left_bits[sets]])
        distinct, number = np.unique(keys, axis=0, return_inverse=True)
        self._set_feature, self._left_bits = distinct[:, 0].astype(np.intp), distinct[:, 1:]
        self.test[sets] = self._firsts[-1] + number.ravel()
        self.tests = int(self._firsts[-1]) + len(distinct)
        self.feature = np.zeros(self.tests, np.intp)  # Of each test that a split has.
        self.feature[self.test[splits]] = forest.feature[splits]

    def by_box(self, boxes: Boxes) -> Array:
        """Uint16 [boxes, tests]. Each is two booleans: the box goes left, and it goes right."""
        edges = self._edges.repeat(len(boxes), 0)
        edges.T[2::3], edges.T[3::3] = self._open_cuts(boxes)
        sizes = (edges[:, 1:] - edges[:, :-1]).ravel()
        table = self._runs.repeat(len(boxes), 0).repeat(sizes).reshape(len(boxes), -1)
        if not len(self._set_feature):
            return table
        left, right = self._at_sets(boxes)
        return np.hstack([table, left * _LEFT | right * _RIGHT])

    def by_test(self, boxes: Boxes) -> Array:
        """Uint64 [tests, 2, words], with a bit for each box that goes left, and right."""
        word, bit = np.divmod(np.arange(len(boxes)), WORD_BITS)
        words, bits = int(word[-1]) + 1, np.uint64(1) << bit.astype(np.uint64)
        # A box's bit is set from one test of each run on, so the sums of these steps are the words.
        steps = np.zeros((2, words, self.tests + 1), np.uint64)
        for own, first in zip(steps, self._open_cuts(boxes), strict=True):
            places = first + word * (self.tests + 1)
            np.add.at(own.ravel(), places.ravel(), np.tile(bits, len(first)))
        steps[..., self._firsts[1:]] -= pack(np.ones(len(boxes), bool), words)[:, None]
        sides = steps[..., :-1].cumsum(axis=2).transpose(2, 0, 1).copy()
        sides[:, 1] = ~sides[:, 1]
        if len(self._set_feature):
            at_sets = np.stack(self._at_sets(boxes)).transpose(2, 0, 1)
            sides[self._firsts[-1] :] = pack(at_sets, words)
        return sides

    def _open_cuts(self, boxes: Boxes) -> tuple[Array, Array]:
        """[runs, boxes] twice: the first test at which a box goes left, and only left."""
        low, high = boxes.low.take(self._feature, 0), boxes.high.take(self._feature, 0)
        if self._takes_missing:  # A missing value lies past the end of the side that it goes to.
            has_missing = boxes.bits[self._feature, :, 0] & MISSING_BIT != 0
            is_empty = low > high
            low = np.where(is_empty, self._past, low)
            low = np.where(has_missing & self._missing_is_left, self._before, low)
            high = np.where(
                has_missing & ~self._missing_is_left, self._past, np.where(is_empty, low, high)
            )
        return low + self._shift, high + self._shift

    def _at_sets(self, boxes: Boxes) -> tuple[Array, Array]:
        """[boxes, tests for sets]: whether a box goes left, and whether it goes right."""
        own = boxes.bits.swapaxes(0, 1).take(self._set_feature, 1)
        on_left = own & self._left_bits
        left, right = np.zeros((2, *own.shape[:2]), bool)
        return with_bits(left, on_left), with_bits(right, own ^ on_left)


@dataclass
class Walk:
    """The leaves that some boxes reach, by box, by tree, and from left to right.

    A split is *open* if the box lies on both of its sides. One lies before each leaf but the first
    that a box reaches in a tree.
    """

    leaf: Array
    is_first: Array  # Whether the leaf is the first that its box reaches in its tree.


@dataclass
class ChangeLimit:
    """A limit on how many features leave a row's own cells. A walk drops leaves beyond it."""

    most: int
    own: Boxes  # For each box.
    is_forced: Array  # [features, boxes]: the changes that count, and that the box needs anyway.
    is_counted: Array  # [features]

    @cached_property
    def bit(self) -> Array:
        """Uint64 [features]: a bit for each. Features that share one count once, which is sound."""
        places = np.arange(len(self.is_counted), dtype=np.uint64) % np.uint64(WORD_BITS)
        return np.asarray(self.is_counted.astype(np.uint64) << places)


class Walker:
    """Walks all paths of all boxes down one level at a time, which keeps them in order."""

    def __init__(self, layout: Layout, table: SplitTable) -> None:
        forest, self._layout, self._table = layout.forest, layout, table
        self.most_boxes = max(
            1, min(_MOST_PATHS // layout.trees, _MOST_TABLE_ENTRIES // table.tests)
        )
        is_split = forest.left != np.arange(len(forest.left))
        # A node's code has its place in `_children`, above its test. The leaves come first there.
        place = np.where(is_split, len(forest.leaves) + is_split.cumsum() - 1, layout.below[:, 0])
        code = place << _HALF | table.test
        self._roots = code[: layout.trees].copy()
        self._children = np.empty((len(code), 2), np.int64)
        self._children[place] = code[forest.left[:, None] + [0, 1] * is_split[:, None]]

    def walk(
        self, boxes: Boxes, most_open: float = math.inf, limit: ChangeLimit | None = None
    ) -> Walk | None:
        """The leaves that `boxes` reach, or None if they leave over `most_open` splits open.

        No box may be empty.
        """
        table, trees = self._table.by_box(boxes), self._layout.trees
        sides, code, offset = table.ravel(), self._roots, None
        if len(table) > 1:
            code = np.tile(code, len(table))
            offset = np.arange(0, table.size, table.shape[1]).repeat(trees)
        most, ended, changed = len(code) + most_open, [], None
        if limit is not None:
            own_sides, bit = self._table.by_box(limit.own).ravel(), limit.bit[self._table.feature]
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
            taken = sides.take(test).view(bool).nonzero()[0]
            if limit is not None and changed is not None:
                is_own = own_sides.take(test).view(bool).take(taken)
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
        """[points, trees]: the index in `Forest.leaves` of the leaf that each point reaches.

        A point is a box with one cell in each feature.
        """
        parts = np.array_split(np.arange(len(points)), -(-len(points) // self.most_boxes))
        walks = (self.walk(points.take(some)) for some in parts)
        leaves = np.concatenate([walk.leaf for walk in walks if walk is not None])
        return np.asarray(self._layout.stored[leaves].reshape(len(points), self._layout.trees))

    def halves(self, boxes: Boxes, node: Array) -> Boxes:
        """Divide each box at its split in `node`: the left half, and then the right one."""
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
    """Sort keys for paths that have reached their leaves, with the leaf in the lower half."""
    tree = code & _LOWER_HALF
    return np.asarray((tree if offset is None else tree + offset) << _HALF | code >> _HALF)
