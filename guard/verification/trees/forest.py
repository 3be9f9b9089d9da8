"""A tree ensemble as arrays, with whatever stood before its trees folded into their splits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import NO_CELL, Boxes, with_bits
from guard.verification.trees.tail import Tail


@dataclass(frozen=True)
class Forest:
    """Trees whose logits are the sum of one leaf from each, up to a shift that classes share.

    A cell is a range of one feature's values that no split tells apart, or one category.
    """

    columns: Array  # [features]: the place in a row of each feature that the trees read.
    ordered: Array  # [features]: its sets are ranges, not bits.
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
    tail: Tail | None = None  # With one, the logits are its own, and `logits` only guide a search.

    def arrays(self) -> dict[str, Array]:
        own = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "tail"}
        parts = Tail.__dataclass_fields__ if self.tail else ()
        return own | {f"tail.{name}": getattr(self.tail, name) for name in parts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        own = {name: arrays[name] for name in cls.__dataclass_fields__ if name != "tail"}
        tail = {name[5:]: part for name, part in arrays.items() if name.startswith("tail.")}
        return cls(**own, tail=Tail(**tail) if tail else None)

    @property
    def words(self) -> int:
        return int(self.left_bits.shape[1])

    @cached_property
    def leaves(self) -> Array:
        """The leaves' nodes, tree by tree."""
        return leaves_by_tree(self.left, self.tree)


def leaves_by_tree(left: Array, tree: Array) -> Array:
    nodes = np.flatnonzero(left == np.arange(len(left)))
    return nodes[tree[nodes].argsort(kind="stable")]


class Leaves:
    """The box of each leaf in the `searched` features, and the leaves that a box can reach."""

    def __init__(self, forest: Forest, searched: Array | slice = slice(None)) -> None:
        self.tree = forest.tree[forest.leaves].astype(np.intp)
        self._trees = int(self.tree[-1]) + 1
        self._number = np.zeros(len(forest.left), np.int32)
        self._number[forest.leaves] = np.arange(len(self.tree))
        self._feature = forest.feature.astype(np.intp)
        self._left = forest.left.astype(np.intp)
        self._left_bits = forest.left_bits
        is_leaf = self._left == np.arange(len(self._left))
        self._cut = np.where(is_leaf, NO_CELL, forest.cut).astype(np.int32)
        self._right_bits = np.where(is_leaf[:, None], np.uint64(0), ~forest.left_bits)
        boxes, self._depth = self._descend(len(forest.columns), is_leaf)
        self.boxes = boxes.only(searched)

    def __len__(self) -> int:
        return len(self.tree)

    def reachable(self, boxes: Boxes) -> tuple[Array, Array]:
        """Pairs of a box and a leaf, sorted. A few may be reachable only split by split."""
        features = len(boxes.low)
        low, high = boxes.low.T.ravel(), boxes.high.T.ravel()
        bits = boxes.bits.swapaxes(0, 1).reshape(len(low), -1) if boxes.bits.any() else None
        offset = np.arange(0, len(low), features).repeat(self._trees)
        node = np.tile(np.arange(self._trees), len(boxes))
        for _ in range(self._depth):
            place = offset + self._feature[node]
            cut = self._cut[node]
            goes_left = low[place] <= cut
            goes_right = high[place] > cut
            if bits is not None:
                own = bits.take(place, axis=0)
                with_bits(goes_left, own & self._left_bits.take(node, axis=0))
                with_bits(goes_right, own & self._right_bits.take(node, axis=0))
            both = np.flatnonzero(goes_left & goes_right)
            node = self._left[node] + goes_right
            node = np.concatenate([node, node[both] - 1])
            offset = np.concatenate([offset, offset[both]])
        pairs = (offset // features << 32) | self._number[node]
        pairs.sort()
        return pairs >> 32, pairs & 0xFFFFFFFF

    def _descend(self, features: int, is_leaf: Array) -> tuple[Boxes, int]:
        """The leaves' boxes, and the depth of the deepest."""

        def everything(count: int) -> Boxes:
            low = np.zeros((features, count), np.int32)
            bits = np.zeros((features, count, self._left_bits.shape[1]), np.uint64)
            return Boxes(low, low + (NO_CELL - 1), ~bits)

        found = everything(len(self))
        node: Array = np.arange(self._trees)
        level = everything(len(node))
        depth = 0
        while True:
            done = is_leaf[node]
            leaves = self._number[node[done]]
            found.low[:, leaves] = level.low[:, done]
            found.high[:, leaves] = level.high[:, done]
            found.bits[:, leaves] = level.bits[:, done]
            if done.all():
                return found, depth
            level = level.take(np.flatnonzero(~done).repeat(2))
            node = node[~done]
            left = self._feature[node], np.arange(0, len(level), 2)
            right = self._feature[node], np.arange(1, len(level), 2)
            level.high[left] = np.minimum(level.high[left], self._cut[node])
            level.low[right] = np.maximum(level.low[right], self._cut[node] + 1)
            level.bits[left] &= self._left_bits[node]
            level.bits[right] &= self._right_bits[node]
            node = (self._left[node, None] + [0, 1]).ravel()
            depth += 1
