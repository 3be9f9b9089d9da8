"""The open nodes of branch and bound, for many rows at once, and how they are split."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import NO_CELL, Boxes, with_bits
from guard.verification.trees.forest import Leaves


@dataclass(frozen=True)
class Split:
    """For each node, what its trees' best leaves have in common, and where they disagree."""

    agreed: Array  # They all meet, so the node's bound is attained.
    promise: Array  # The bound, less a guess at what the disagreements cost.
    guess: Boxes  # Where they meet, or else the weightier side of each disagreement.
    divisible: Array  # Some tree still has more than one leaf.
    feature: Array
    halves: Boxes  # [1, 2 * nodes]: that feature's set in two parts.


@dataclass(frozen=True)
class Frontier:
    """A node is a box around one row, with the leaves that meet it, in search of one decision.

    Each line of `value`, summed over one leaf from each tree, is by how much a score that the
    change needs leads one that it must pass. The first line guides the splits.
    The leaves are sorted by node, then by tree. Tree 0 has one leaf, which stands for all that is
    settled, so no node is without one.
    """

    leaves: Leaves
    row: Array  # [nodes], sorted.
    change: Array  # [nodes]: the place in the specification of what each searches for.
    boxes: Boxes
    node: Array  # [pairs]
    leaf: Array
    value: Array  # [lines, pairs]

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def tree_starts(self) -> Array:
        """The first pair of each tree of each node."""
        tree = self.leaves.tree[self.leaf]
        is_first = tree == 0
        is_first[1:] |= tree[1:] != tree[:-1]
        return np.flatnonzero(is_first)

    @cached_property
    def node_starts(self) -> Array:
        """The first of those for each node."""
        return np.flatnonzero(self.leaf[self.tree_starts] == 0)

    def bounds(self, ranked: bool) -> Array:
        """[lines, nodes]: each tree's best leaf, summed."""
        if ranked and len(self.value) == 1:
            best = self.value.take(self.tree_starts, axis=1)
        else:
            best = np.maximum.reduceat(self.value, self.tree_starts, axis=1)
        return np.add.reduceat(best, self.node_starts, axis=1)

    def guided(self, mix: Array) -> Self:
        """A copy with a new first line: the others, weighted by `mix` [lines, nodes]."""
        guide = (mix.take(self.node, axis=1) * self.value).sum(axis=0)
        return replace(self, value=np.vstack([guide, self.value]))

    def only(self, kept: Array) -> Self:
        """The `kept` nodes, with each tree that has one leaf left folded into tree 0."""
        starts, firsts = self.tree_starts, self.tree_starts[self.node_starts]
        is_alone = np.zeros(len(self.leaf) + 1, bool)
        is_alone[starts] = True
        is_alone[-1] = True
        is_alone = is_alone[:-1] & is_alone[1:]
        value = self.value.copy()
        value[:, firsts] = np.add.reduceat(value * is_alone, firsts, axis=1)
        is_alone[firsts] = False
        pairs = np.flatnonzero(kept[self.node] & ~is_alone)
        nodes = np.flatnonzero(kept)
        node = (kept.cumsum() - 1)[self.node[pairs]]
        value = value.take(pairs, axis=1)
        boxes = self.boxes.take(nodes)
        return type(self)(
            self.leaves, self.row[nodes], self.change[nodes], boxes, node, self.leaf[pairs], value
        )

    def within(self, boxes: Boxes, features: Array) -> Self:
        """With these `features` cut down to their sets in `boxes`, and only leaves within them."""
        is_cut = np.isin(np.arange(len(boxes.low)), features)[:, None]
        own, theirs = boxes.only(features), self.leaves.boxes.only(features)
        meets = (own.take(self.node) & theirs.take(self.leaf)).nonempty().all(axis=0)
        return replace(self, boxes=boxes.where(is_cut, self.boxes)).with_pairs(
            np.flatnonzero(meets)
        )

    def ranked(self) -> Self:
        """With each tree's best leaf first, and without those that lie outside their node."""
        rank = np.zeros(len(self.leaf))
        rank[self.tree_starts] = 4 * np.abs(self.value[0]).max() + 1
        order = (rank.cumsum() - self.value[0]).argsort(kind="stable")
        if self.boxes.bits.any():
            common = self.leaves.boxes.take(self.leaf[order]) & self.boxes.take(self.node[order])
            order = order[common.nonempty().all(axis=0)]
        return self.with_pairs(order)

    def split(self, tied: Array | None) -> Split:
        """On the feature over which the best leaves disagree most. They must be `ranked`.

        The bound takes the `tied` features as independent, so those go first.
        """
        starts, firsts, own = self.tree_starts, self.node_starts, self.boxes
        value = self.value[0]
        # What a tree stands to lose with its best leaf. A tie must still count for something.
        stake = (value[starts] - value.take(starts + 1, mode="clip")).astype(np.float32)
        stake = np.maximum(stake, 0) + np.float32(1e-12)
        node = self.node[starts]
        best = self.leaves.boxes.take(self.leaf[starts])
        around = own.take(node)
        common = best.intersections(firsts) & own

        up = np.add.reduceat((best.low > around.low) * stake, firsts, axis=1)
        down = np.add.reduceat((best.high < around.high) * stake, firsts, axis=1)
        total = up + down
        loss = np.minimum(up, down) + total / 4
        if has_bits := own.bits.any():
            excludes = with_bits(np.zeros(best.low.shape, bool), around.bits & ~best.bits) * stake
            aside = np.add.reduceat(excludes, firsts, axis=1)
            loss += aside / 4
            total += aside
        met = common.nonempty()
        agreed = np.asarray(met.all(axis=0))
        loss = np.where(met, 0, loss + np.float32(1e-12))
        weight = np.where(agreed, total, loss)
        if tied is not None:
            weight[tied] += total[tied] * np.where(agreed, 1e6, 1 / 4)
        feature = weight.argmax(axis=0)

        side = np.where(up >= down, common.low, common.high)
        side = np.minimum(np.maximum(side, own.low), own.high)
        leaning = Boxes(side, side, own.bits).where(own.low <= own.high, own)
        at = feature, np.arange(len(self))
        halves = _range_halves(own, common, at)
        if has_bits:
            weight = excludes[feature[node], np.arange(len(node))]
            weightiest = np.lexsort((-weight, node))[firsts]
            halves = _bit_halves(halves, own, at, best.bits[feature, weightiest])
        return Split(
            agreed=agreed,
            promise=np.add.reduceat(value[starts], firsts) - loss.sum(axis=0),
            guess=common.where(met, leaning),
            divisible=np.asarray(total.any(axis=0)),
            feature=feature,
            halves=halves,
        )

    def children(self, split: Split, kept: Array) -> Self:
        """Two for each node that is `kept`."""
        parent = np.flatnonzero(kept).repeat(2)
        numbers = np.arange(len(parent))
        halves = split.halves.take(2 * parent + numbers % 2)
        feature = split.feature[parent]
        boxes = self.boxes.take(parent)
        boxes.low[feature, numbers] = halves.low[0]
        boxes.high[feature, numbers] = halves.high[0]
        boxes.bits[feature, numbers] = halves.bits[0]

        edges = np.append(self.tree_starts[self.node_starts], len(self.leaf))
        node, pairs = runs(edges[parent], edges[parent + 1])
        leaf = self.leaf[pairs]
        place = (feature * len(self.leaves))[node] + leaf
        theirs = self.leaves.boxes
        low = np.maximum(theirs.low.take(place), halves.low[0][node])
        meets = low <= np.minimum(theirs.high.take(place), halves.high[0][node])
        if halves.bits.any():
            bits = theirs.bits.reshape(theirs.low.size, -1).take(place, axis=0)
            with_bits(meets, bits & halves.bits[0].take(node, axis=0))
        live = np.flatnonzero(meets)
        value = self.value.take(pairs[live], axis=1)
        return type(self)(
            self.leaves, self.row[parent], self.change[parent], boxes, node[live], leaf[live], value
        )

    def with_pairs(self, pairs: Array) -> Self:
        value = self.value.take(pairs, axis=1)
        return replace(self, node=self.node[pairs], leaf=self.leaf[pairs], value=value)


def runs(starts: Array, ends: Array) -> tuple[Array, Array]:
    """For ranges laid end to end: each place's range, and its number."""
    sizes = ends - starts
    owner = np.arange(len(sizes)).repeat(sizes)
    return owner, np.arange(len(owner)) + (ends - sizes.cumsum()).repeat(sizes)


def _range_halves(own: Boxes, common: Boxes, at: tuple[Array, Array]) -> Boxes:
    """Cut midway through the disagreement, or without one, at an edge of what is agreed."""
    low, high = own.low[at], own.high[at]
    below, above = common.high[at], common.low[at]
    cut = np.where(above > low, above - 1, below)
    cut = np.where(above > below, below + (above - 1 - below) // 2, cut)
    bits = np.zeros((1, 2 * len(low), own.bits.shape[2]), np.uint64)
    return Boxes(_paired(low, cut + 1), _paired(cut, high), bits)


def _bit_halves(halves: Boxes, own: Boxes, at: tuple[Array, Array], leaf_bits: Array) -> Boxes:
    """Where the set has bits: a range from its gap, or one leaf's cells from the others."""
    low, high, bits = own.low[at], own.high[at], own.bits[at]
    first = np.where((low <= high)[:, None], np.uint64(0), bits & leaf_bits)
    parted = Boxes(
        _paired(low, np.full_like(low, NO_CELL)),
        _paired(high, np.full_like(high, -1)),
        _paired(first, bits & ~first),
    )
    return parted.where(bits.any(axis=1).repeat(2)[None], halves)


def _paired(first: Array, second: Array) -> Array:
    both = np.empty((1, 2 * len(first), *first.shape[1:]), first.dtype)
    both[0, 0::2] = first
    both[0, 1::2] = second
    return both
