"""A tree ensemble as plain arrays, as a bundle's proof.npz stores it.

The file has one array for each field of `Forest`, under the field's name. A `Tail` adds its fields
as `tail.sums` and so on. Whatever the model does before its trees, such as scaling or encoding, is
folded into the splits.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph
from guard.tensors import Array

ROUNDOFF = 2.0**-24
ROUNDINGS_AFTER_THE_TREES = 16


@dataclass(frozen=True)
class Tail:
    """A monotone map from several sums of leaves to the logits.

    Calibrated, averaged and voting models have one after their trees. The map is the model's own
    ONNX nodes, which are run on the ends of each sum's bounds.
    """

    sums: Array  # Float64 [leaves, sums]: what each leaf adds.
    rounding: Array  # [sums]: how far the model's own arithmetic may stray from each.
    directions: (
        Array  # [classes, sums]: 1 where a logit never falls with a sum, -1 if it never rises.
    )
    graph: Array  # The bytes of an ONNX graph from [rows, sums] to the logits, or what ranks alike.

    def logits(self, sums: Array) -> Array:
        """Run the map on `sums` [rows, sums], for logits [rows, classes]."""
        (found,) = self._runtime.run(sums.astype(np.float32)).values()
        found = found.reshape(len(sums), -1)
        return np.hstack([np.zeros_like(found), found]) if found.shape[1] == 1 else found

    def bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The least and the greatest logits [boxes, classes], for bounds [boxes, sums]."""
        low, high = (low - self.rounding)[:, None], (high + self.rounding)[:, None]
        rises = self.directions > 0
        corners = np.stack([np.where(rises, low, high), np.where(rises, high, low)])
        logits = self.logits(corners.reshape(-1, len(self.rounding)))
        least, most = logits.reshape(*corners.shape[:3], -1).diagonal(axis1=2, axis2=3)
        return least.astype(np.float64), most.astype(np.float64)

    @cached_property
    def _runtime(self) -> OnnxGraph:
        return OnnxGraph(self.graph.tobytes(), threads=1)


@dataclass(frozen=True)
class Forest:
    """Trees whose logits are the sum of one leaf from each, up to a shift that classes share.

    A *cell* is a range of one feature's values that no split tells apart, or one category. Cells
    are numbered through all features, and `first_cell` says where each feature's begin.
    """

    columns: Array  # [features]: the place in a row of each feature that the trees read.
    ordered: Array  # [features]: whether a box holds a range of its cells, and not a bit set.
    first_cell: Array  # [features + 1]
    start: Array  # Float64 [cells]: the least value in each, as the model takes it.
    end: Array
    # The nodes. Those of tree 0 to T - 1 come first, and a right child follows its left one.
    tree: Array
    feature: Array
    cut: Array  # An ordered feature's last cell on the left.
    left_bits: Array  # [nodes, words]
    left: Array  # A leaf is its own left child. Tree 0 is one, and holds the intercept.
    logits: Array  # Float64 [leaves, classes], where leaves are in the order of `leaves`.
    rounding: Array  # [classes]: how far the model's own arithmetic may stray from that sum.
    tail: Tail | None = None  # If set, it gives the logits, and `logits` only guide the search.

    def arrays(self) -> dict[str, Array]:
        own = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "tail"}
        parts = Tail.__dataclass_fields__ if self.tail else ()
        return own | {f"tail.{name}": getattr(self.tail, name) for name in parts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        own = {name: arrays[name] for name in cls.__dataclass_fields__ if name != "tail"}
        tail = {name[5:]: part for name, part in arrays.items() if name.startswith("tail.")}
        return cls(**own, tail=Tail(**tail) if tail else None)

    @cached_property
    def words(self) -> int:
        """How many uint64 words a feature's bit set takes. It is 0 if no split needs one."""
        return int(self.left_bits.shape[1])

    @cached_property
    def leaves(self) -> Array:
        """The node number of each leaf, tree by tree."""
        return leaves_by_tree(self.left, self.tree)


def leaves_by_tree(left: Array, tree: Array) -> Array:
    nodes = np.flatnonzero(left == np.arange(len(left)))
    return nodes[tree[nodes].argsort(kind="stable")]


def rounding_of_sums(logits: Array, tree: Array) -> tuple[Array, Array]:
    """The two factors of the worst-case error of a float32 sum of leaves [leaves, sums].

    The first is the relative error of a sum in any order (Higham, Accuracy and Stability of
    Numerical Algorithms, section 4.2). The second is the most that the terms' absolute values add
    up to. Both are [sums].
    """
    largest = np.maximum.reduceat(np.abs(logits), np.flatnonzero(np.diff(tree, prepend=-1)))
    error = ((largest > 0).sum(axis=0) + ROUNDINGS_AFTER_THE_TREES) * ROUNDOFF
    return error / (1 - error), largest.sum(axis=0)


class Layout:
    """Numbers a forest's leaves from left to right, so that those below any node are a range.

    Leaves are numbered through all trees. Nodes keep the numbers that they have in the `Forest`.
    """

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

    def common_ancestors(self, left: Array, right: Array) -> Array:
        """The lowest common ancestor of each pair of leaves, with `left` before `right`."""
        if not len(left):
            return left
        # Backward, since `reduceat` would otherwise go through the leaves between the pairs too.
        ends = np.empty((len(left), 2), np.intp)
        ends[::-1, 0], ends[::-1, 1] = left, right
        ends += 1
        return np.minimum.reduceat(self._before[: ends.max() + 1], ends.ravel())[-2::-2]
