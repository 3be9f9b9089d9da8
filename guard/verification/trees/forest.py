"""A tree ensemble as arrays, with whatever stood before its trees folded into their splits."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.trees.tail import Tail

ROUNDOFF = 2.0**-24
ROUNDINGS_AFTER_THE_TREES = 16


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

    @cached_property
    def words(self) -> int:
        return int(self.left_bits.shape[1])

    @cached_property
    def leaves(self) -> Array:
        """The leaves' nodes, tree by tree."""
        return leaves_by_tree(self.left, self.tree)


def leaves_by_tree(left: Array, tree: Array) -> Array:
    nodes = np.flatnonzero(left == np.arange(len(left)))
    return nodes[tree[nodes].argsort(kind="stable")]


def rounding_of_sums(logits: Array, tree: Array) -> tuple[Array, Array]:
    """For leaves [leaves, sums]: the share of its terms' sizes by which a float32 sum in any order
    may err (Higham, 2002, section 4.2), and the most that those sizes can add up to.
    """
    largest = np.maximum.reduceat(np.abs(logits), np.flatnonzero(np.diff(tree, prepend=-1)))
    error = ((largest > 0).sum(axis=0) + ROUNDINGS_AFTER_THE_TREES) * ROUNDOFF
    return error / (1 - error), largest.sum(axis=0)
