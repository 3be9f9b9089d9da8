"""Branch and bound where at most a few columns change at once.

A leaf *needs* each column in which it lies apart from the row. Its gain over the best leaf of its
tree that needs none is shared out among those it needs. Then no set of columns gains more than the
sum, over its columns and the trees, of the largest share. That gives a bound from the few best.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import Boxes
from guard.verification.trees.frontier import Frontier, Split


@dataclass(frozen=True)
class Sparse:
    """Some ranked nodes under that limit, without the leaves that it rules out."""

    frontier: Frontier
    own: Boxes  # The cells of each node's row.
    is_free: Array  # [features, nodes]: it counts as a change, and the box does not force one.
    left: Array  # [nodes]: how many more may change. Below 0, the box holds no allowed point.
    gains: Array  # [features, nodes]: the shares on the first line.
    bounds: Array  # [lines, nodes]

    @classmethod
    def of(cls, frontier: Frontier, own: Boxes, is_counted: Array, max_changed: int) -> Self:
        stays = (frontier.boxes & own).nonempty()
        is_free = stays & is_counted[:, None]
        left = max_changed - (is_counted[:, None] & ~stays).sum(axis=0)
        needs = ~(frontier.leaves.boxes.take(frontier.leaf) & own.take(frontier.node)).nonempty()
        needs &= is_free.take(frontier.node, axis=1)
        sizes = needs.sum(axis=0)
        pairs = np.flatnonzero(sizes <= left.clip(0)[frontier.node])
        frontier, needs, sizes = frontier.with_pairs(pairs), needs.take(pairs, axis=1), sizes[pairs]

        trees, nodes = frontier.tree_starts, frontier.node_starts
        bases = np.maximum.reduceat(np.where(sizes, -np.inf, frontier.value), trees, axis=1)
        shares = frontier.value - bases.repeat(np.diff(trees, append=len(pairs)), axis=1)
        shares = np.maximum(shares, 0) / np.maximum(sizes, 1)
        largest = np.maximum.reduceat(shares[:, None] * needs, trees, axis=2)
        gains = np.add.reduceat(largest, nodes, axis=2)
        is_taken = np.arange(len(needs))[::-1, None] < left
        bounds = np.add.reduceat(bases, nodes, axis=1) + (np.sort(gains, axis=1) * is_taken).sum(1)
        return cls(frontier, own, is_free, left, gains[0], np.fmin(bounds, frontier.bounds(True)))

    def only(self, kept: Array) -> Self:
        nodes = np.flatnonzero(kept)
        parts = (each[..., nodes] for each in (self.is_free, self.left, self.gains, self.bounds))
        return type(self)(self.frontier.only(kept), self.own.take(nodes), *parts)

    def split(self, tied: Array | None) -> Split:
        """The frontier's own split, with a guess that changes only the columns that gain most."""
        split = self.frontier.split(tied)
        rank = (-self.gains).argsort(axis=0, kind="stable").argsort(axis=0)
        is_moved = self.is_free & ~(split.guess & self.own).nonempty()
        guess = self.own.where(is_moved & (rank >= self.left), split.guess)
        return replace(split, guess=guess, promise=np.fmin(split.promise, self.bounds[0]))
