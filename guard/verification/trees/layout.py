"""A forest's leaves from left to right, so that those below any split are a range."""

import numpy as np

from guard.tensors import Array
from guard.verification.trees.forest import Forest


class Layout:
    """Leaves are numbered through all trees. Arrays [nodes] are as in the `Forest`."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.trees = int(forest.tree.max()) + 1
        left = forest.left.astype(np.intp)
        levels, node = [], np.arange(self.trees)
        while len(node := node[left[node] != node]):
            levels.append(node)
            node = np.concatenate([left[node], left[node] + 1])
        self.levels = levels  # The splits at each depth.

        size = np.ones(len(left), np.intp)
        for splits in reversed(levels):
            size[splits] = size[left[splits]] + size[left[splits] + 1]
        first = np.zeros_like(size)
        first[1 : self.trees] = size[: self.trees - 1].cumsum()
        # Exactly one split lies between two neighbouring leaves. A parent has the lower number.
        self._before = np.zeros(len(forest.leaves) + 1, np.int32)
        for splits in levels:
            first[left[splits]] = first[splits]
            first[left[splits] + 1] = first[splits] + size[left[splits]]
            self._before[first[left[splits] + 1]] = splits
        self.below = np.column_stack([first, first + size])  # [nodes, 2]: its range of leaves.
        self.stored = first[forest.leaves].argsort()  # [leaves]: the place in `Forest.leaves`.

        # [nodes, 3]: a split's feature, its cut, and a number that sorts splits by both.
        cut = np.where(
            forest.ordered[forest.feature], forest.cut, forest.first_cell[forest.feature]
        )
        self.tests = np.column_stack([forest.feature, cut, cut + forest.feature + 1])

    def parting(self, left: Array, right: Array) -> Array:
        """The split at which the paths to each pair of a tree's leaves part."""
        if not len(left):
            return left
        # Backward, since `reduceat` would otherwise go through the leaves between the pairs too.
        ends = np.empty((len(left), 2), np.intp)
        ends[::-1, 0], ends[::-1, 1] = left, right
        ends += 1
        return np.minimum.reduceat(self._before[: ends.max() + 1], ends.ravel())[-2::-2]
