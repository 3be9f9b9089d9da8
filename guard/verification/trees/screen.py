"""A quick first bound for large batches: each tree's best and worst reachable leaf.

A `Walker` takes a step for each box in each tree. Here each node has a bit for each box that
reaches it, so one instruction serves 64 boxes. For shallow trees that is several times as quick,
though it visits every node, and it proves most rows of a large batch.
"""

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import WORD_BITS, Boxes, unpack
from guard.verification.trees.forest import Layout
from guard.verification.trees.walk import SplitTable

_MOST_LEAVES = 256  # Of a tree, over the classes that it adds to. With more, a walk is quicker.
_MOST_CLASSES = 32
_MOST_BITS, _MOST_BOXES = 1 << 25, 1024  # Of all nodes, and of the boxes, in one step.


class Screen:
    """Bounds a forest's logits over many boxes at once, with bit sets.

    A *list* has one tree's leaves for one class, by rising value. It is padded with copies of a
    leaf to a power of two.
    """

    def __init__(self, layout: Layout, table: SplitTable) -> None:
        forest, self._table, self._trees = layout.forest, table, layout.trees
        # Nodes are laid out in the order in which they are reached.
        place, count = np.arange(len(forest.left)), layout.trees
        self._levels = []
        for splits in layout.levels:
            self._levels.append((place[splits], table.test[splits], count))
            children = (forest.left[splits, None] + [0, 1]).ravel()
            place[children] = count + np.arange(len(children))
            count += len(children)
        self._nodes = count
        self.most_boxes = min(_MOST_BOXES, max(1, _MOST_BITS // count // WORD_BITS) * WORD_BITS)

        first, past = layout.below[: layout.trees].T
        logits = forest.logits[layout.stored]
        owner, tree = np.logical_or.reduceat(logits != 0, first).T.nonzero()
        self._classes, self._first_lists = np.unique(owner, return_index=True)
        self._width = logits.shape[1]
        self._planes = max(1, int((past - first).max() - 1).bit_length())
        ranks = np.arange(1 << self._planes)
        leaves = np.minimum(first[tree, None] + ranks, past[tree, None] - 1)
        leaves = np.take_along_axis(leaves, logits[leaves, owner[:, None]].argsort(axis=1), axis=1)
        self._leaves = place[forest.leaves[layout.stored]][leaves.T]  # [ranks, lists]
        # By the Gray code of the rank, counted from below and from above.
        by_code = (ranks ^ ranks >> 1).argsort()
        values = logits[leaves, owner[:, None]]
        self._values = values[:, by_code].ravel(), values[:, ::-1][:, by_code].ravel()
        self._offsets = np.arange(0, values.size, len(ranks))[:, None]

    @staticmethod
    def suits(layout: Layout) -> bool:
        """Whether the trees are small enough for a screen to be quicker than a walk."""
        forest, (first, past) = layout.forest, layout.below[: layout.trees].T
        if forest.tail is not None or forest.logits.shape[1] > _MOST_CLASSES:
            return False
        lists = np.logical_or.reduceat(forest.logits[layout.stored] != 0, first)[1:].sum()
        lists_a_tree = max(lists / (len(first) - 1), 1)
        return bool(lists and lists_a_tree * (past - first).max() <= _MOST_LEAVES)

    def logits(self, boxes: Boxes) -> tuple[Array, Array]:
        """[boxes, classes]: the sum of each tree's least reachable leaf, and of its greatest."""
        sides = self._table.by_test(boxes)
        reached = np.empty((self._nodes, sides.shape[2]), np.uint64)
        reached[: self._trees] = ~np.uint64(0)
        for splits, tests, first in self._levels:
            children = reached[first : first + 2 * len(splits)].reshape(len(splits), 2, -1)
            sides.take(tests, 0, out=children, mode="clip")
            children &= reached.take(splits, 0)[:, None]
        least = self._sums(self._values[0], self._first_reached(reached, self._leaves))
        most = self._sums(self._values[1], self._first_reached(reached, self._leaves[::-1]))
        return least[: len(boxes)], most[: len(boxes)]

    def _sums(self, values: Array, codes: Array) -> Array:
        """[boxes, classes], from each list's `values` and the code of one for each box."""
        sums = np.zeros((codes.shape[1], self._width))
        by_class = np.split(values.take(codes + self._offsets), self._first_lists[1:])
        for number, lists in zip(self._classes, by_class, strict=True):
            sums[:, number] = lists.sum(axis=0)
        return sums

    def _first_reached(self, reached: Array, leaves: Array) -> Array:
        """Uint8 [lists, boxes]: the Gray code of the first rank whose leaf each box reaches.

        From one rank to the next, one bit of that code turns, for the boxes that have reached none.
        """
        so_far = np.zeros((leaves.shape[1], reached.shape[1]), np.uint64)
        planes = np.zeros((self._planes, *so_far.shape), np.uint64)
        for rank, own in enumerate(leaves[:-1], start=1):
            so_far |= reached.take(own, 0)
            planes[(rank & -rank).bit_length() - 1] ^= so_far
        planes[-1] ^= ~np.uint64(0)  # It alone turns an odd number of times.
        code = np.zeros((len(so_far), so_far.shape[1] * WORD_BITS), np.uint8)
        for plane in planes[::-1]:
            code += code
            code += unpack(plane).view(np.uint8)
        return code
