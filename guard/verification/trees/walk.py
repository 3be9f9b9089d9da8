"""Walking all trees at once with boxes, where the model itself walks each with a row."""

import math
from dataclasses import dataclass

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import GAP_BIT, Boxes, with_bits
from guard.verification.trees.layout import Layout
from guard.verification.trees.runs import is_first_of_run

# Where a box goes at a node, as two booleans in 16 bits. At a leaf it goes left, to that leaf.
_LEFT, _RIGHT, _BOTH = np.array([[1, 0], [0, 1], [1, 1]], bool).view(np.uint16).ravel()
# Two numbers share an int64, since a shift costs less than a second lookup.
_HALF, _LOWER_HALF, _ONE = np.array(32), np.array((1 << 32) - 1), np.array(1)
_MOST_PATHS = 1 << 17  # At the roots, and in the tables, of the boxes that are walked together.
_MOST_WAYS = 1 << 23
_SHALLOW = 7  # Up to this depth, paths that have ended are not worth setting aside.


@dataclass(frozen=True)
class Walk:
    """The leaves that some boxes reach, by box, by tree, and from left to right.

    A split is *open* if the box lies on both of its sides. One lies before each leaf but the first
    that a box reaches in a tree.
    """

    leaf: Array
    is_first: Array  # In its tree.


class Walker:
    """Each box first gets a table of where it goes at every distinct test."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._forest = forest = layout.forest
        is_split = forest.left != np.arange(len(forest.left))
        splits = np.flatnonzero(is_split)
        test = forest.tree.astype(np.int64)  # A leaf's is the number of its tree.

        # The table has a run of cuts for each feature and each way that a missing value may go.
        is_ordered = forest.ordered[forest.feature[splits]]
        cuts, sets = splits[is_ordered], splits[~is_ordered]
        gap_is_left = (forest.left_bits[cuts, :1] & GAP_BIT).any(axis=1)
        kinds, run = np.unique(2 * forest.feature[cuts] + gap_is_left, return_inverse=True)
        self._feature, self._gap_is_left = kinds.astype(np.intp) // 2, kinds[:, None] % 2 > 0
        self._before = forest.first_cell[self._feature, None] - 1
        self._past = forest.first_cell[self._feature + 1, None]
        firsts = np.cumsum([layout.trees, *(self._past - self._before).ravel()])
        self._shift = firsts[:-1, None] - self._before  # From a cut to its test.
        test[cuts] = self._shift[run, 0] + forest.cut[cuts]
        self._edges = np.append(0, np.append(firsts[:-1].repeat(3), firsts[-1]))
        self._runs = np.append(_LEFT, np.tile([_RIGHT, _BOTH, _LEFT], len(kinds)))

        keys = np.column_stack([forest.feature[sets].astype(np.uint64), forest.left_bits[sets]])
        distinct, number = np.unique(keys, axis=0, return_inverse=True)
        self._set_feature, self._left_bits = distinct[:, 0].astype(np.intp), distinct[:, 1:]
        test[sets] = firsts[-1] + number.ravel()
        tests = int(firsts[-1]) + len(distinct)
        self.most_boxes = max(1, min(_MOST_PATHS // layout.trees, _MOST_WAYS // tests))

        # A node's code has its place in `_children`, above its test. The leaves come first there.
        place = np.where(is_split, len(forest.leaves) + is_split.cumsum() - 1, layout.below[:, 0])
        code = place << _HALF | test
        self._roots = code[: layout.trees].copy()
        self._children = np.empty((len(code), 2), np.int64)
        self._children[place] = code[forest.left[:, None] + [0, 1] * is_split[:, None]]

    def walk(self, boxes: Boxes, most_open: float = math.inf) -> Walk | None:
        """None as soon as the boxes leave more than `most_open` splits open. None may be empty."""
        table, trees = self._table(boxes), self._layout.trees
        ways, code, offset = table.ravel(), self._roots, None
        if len(table) > 1:
            code = np.tile(code, len(table))
            offset = np.arange(0, table.size, table.shape[1]).repeat(trees)
        most, ended = len(code) + most_open, []
        for level in range(self._layout.depth):
            test = code & _LOWER_HALF
            if level > _SHALLOW and 2 * np.count_nonzero(is_live := test >= trees) < len(code):
                live = is_live.nonzero()[0]
                ended.append(_keys(code, offset)[~is_live])
                code, test, most = code[live], test[live], most - len(ended[-1])
                offset = None if offset is None else offset[live]
                if not len(live):
                    break
            if offset is not None:
                test += offset
            taken = ways.take(test).view(bool).nonzero()[0]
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
        forest = self._forest
        feature, cut, bits = forest.feature[node], forest.cut[node], forest.left_bits[node]
        both = boxes.take(np.arange(len(node)).repeat(2))
        left, right = ((feature, np.arange(side, len(both), 2)) for side in (0, 1))
        both.high[left] = np.minimum(both.high[left], cut)
        both.low[right] = np.maximum(both.low[right], cut + 1)
        both.bits[left] &= bits
        both.bits[right] &= ~bits
        return both

    def _table(self, boxes: Boxes) -> Array:
        """[boxes, tests]: where each box goes."""
        low, high = boxes.low.take(self._feature, 0), boxes.high.take(self._feature, 0)
        if self._forest.words:  # A missing value lies past the end of the side that it goes to.
            has_gap = boxes.bits[self._feature, :, 0] & GAP_BIT != 0
            is_empty = low > high
            low = np.where(is_empty, self._past, low)
            low = np.where(has_gap & self._gap_is_left, self._before, low)
            high = np.where(has_gap & ~self._gap_is_left, self._past, np.where(is_empty, low, high))
        edges = self._edges[None].repeat(len(boxes), 0)
        edges[:, 2::3], edges[:, 3::3] = (low + self._shift).T, (high + self._shift).T
        runs = self._runs[None].repeat(len(boxes), 0)
        table = runs.repeat((edges[:, 1:] - edges[:, :-1]).ravel()).reshape(len(boxes), -1)
        if not len(self._set_feature):
            return table
        own = boxes.bits.swapaxes(0, 1).take(self._set_feature, 1)
        on_left = own & self._left_bits
        left, right = np.zeros((2, *own.shape[:2]), bool)
        return np.hstack(
            [table, with_bits(left, on_left) * _LEFT | with_bits(right, own ^ on_left) * _RIGHT]
        )


def _keys(code: Array, offset: Array | None) -> Array:
    """For paths at their leaves: numbers that sort as a `Walk` does, with the leaf below."""
    tree = code & _LOWER_HALF
    return np.asarray((tree if offset is None else tree + offset) << _HALF | code >> _HALF)
