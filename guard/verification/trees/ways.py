"""Where boxes go at each of a forest's distinct tests: left, right or both ways."""

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import GAP_BIT, WORD_BITS, Boxes, pack, with_bits
from guard.verification.trees.layout import Layout

# Two booleans in 16 bits.
_LEFT, _RIGHT, _BOTH = np.array([[1, 0], [0, 1], [1, 1]], bool).view(np.uint16).ravel()


class Ways:
    """The first tests are the leaves', one for each tree, and send every box left.

    Then comes a run of cuts for each feature and each way that a missing value may go, and last the
    tests for sets of categories.
    """

    def __init__(self, layout: Layout) -> None:
        forest, self._has_gaps = layout.forest, layout.forest.words > 0
        splits = np.flatnonzero(forest.left != np.arange(len(forest.left)))
        is_ordered = forest.ordered[forest.feature[splits]]
        cuts, sets = splits[is_ordered], splits[~is_ordered]
        self.test = forest.tree.astype(np.int64)  # [nodes]

        gap_is_left = (forest.left_bits[cuts, :1] & GAP_BIT).any(axis=1)
        kinds, run = np.unique(2 * forest.feature[cuts] + gap_is_left, return_inverse=True)
        self._feature, self._gap_is_left = kinds.astype(np.intp) // 2, kinds[:, None] % 2 > 0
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
        ways = steps[..., :-1].cumsum(axis=2).transpose(2, 0, 1).copy()
        ways[:, 1] = ~ways[:, 1]
        if len(self._set_feature):
            at_sets = np.stack(self._at_sets(boxes)).transpose(2, 0, 1)
            ways[self._firsts[-1] :] = pack(at_sets, words)
        return ways

    def _open_cuts(self, boxes: Boxes) -> tuple[Array, Array]:
        """[runs, boxes]: the first test at which a box goes left, and only left."""
        low, high = boxes.low.take(self._feature, 0), boxes.high.take(self._feature, 0)
        if self._has_gaps:  # A missing value lies past the end of the side that it goes to.
            has_gap = boxes.bits[self._feature, :, 0] & GAP_BIT != 0
            is_empty = low > high
            low = np.where(is_empty, self._past, low)
            low = np.where(has_gap & self._gap_is_left, self._before, low)
            high = np.where(has_gap & ~self._gap_is_left, self._past, np.where(is_empty, low, high))
        return low + self._shift, high + self._shift

    def _at_sets(self, boxes: Boxes) -> tuple[Array, Array]:
        """[boxes, tests for sets]: whether a box goes left, and whether it goes right."""
        own = boxes.bits.swapaxes(0, 1).take(self._set_feature, 1)
        on_left = own & self._left_bits
        left, right = np.zeros((2, *own.shape[:2]), bool)
        return with_bits(left, on_left), with_bits(right, own ^ on_left)
