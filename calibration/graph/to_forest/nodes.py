"""The nodes of all of a model's ensembles, laid out as a `Forest` has them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from calibration.graph.ensemble import LEAF, Ensemble
from calibration.graph.to_forest.splits import Partition
from calibration.graph.to_forest.tail import TailReading
from guard.bundle.decision import DecisionRule
from guard.tensors import Array
from guard.verification.outcome import UnsupportedError
from guard.verification.trees.boxes import WORD_BITS, pack
from guard.verification.trees.forest import (
    ROUNDINGS_AFTER_THE_TREES,
    ROUNDOFF,
    Forest,
    Tail,
    leaves_by_tree,
    rounding_of_sums,
)

MAX_LEAVES = 8_000_000  # A server holds some 300 bytes for each, and more with many classes.
_ROUNDING_OF_LINKS = 2.0**-18  # Of a sum, where a sigmoid stands between it and a vote.


@dataclass(frozen=True)
class Nodes:
    """The arrays of several `Ensemble`s end to end, with their columns and sums renumbered.

    The last node is a tree of one leaf, which holds the intercept.
    """

    mode: Array
    column: Array
    threshold: Array
    missing_is_true: Array
    children: Array
    roots: Array
    ensembles: Sequence[Ensemble]

    @classmethod
    def joined(cls, ensembles: Sequence[Ensemble], widths: Sequence[int]) -> Self:
        firsts = np.cumsum([0, *(len(each.mode) for each in ensembles)])
        columns = np.cumsum([0, *widths])
        numbered = list(zip(ensembles, firsts, columns, strict=False))
        return cls(
            np.concatenate([*(each.mode for each in ensembles), [LEAF]]),
            np.concatenate([each.column + column for each, _, column in numbered]),
            np.concatenate([each.threshold for each in ensembles]),
            np.concatenate([each.missing_is_true for each in ensembles]),
            np.concatenate([*(each.children + first for each, first, _ in numbered), [[0, 0]]]),
            np.concatenate([firsts[-1:], *(each.roots + first for each, first, _ in numbered)]),
            ensembles,
        )

    def logits(self, matrix: Array) -> Array:
        """Each node's part in the logits, [nodes, classes], from `matrix` [1 + sums, classes]."""
        sizes = np.cumsum([len(each.base) for each in self.ensembles])
        parts = zip(self.ensembles, np.split(matrix[1:], sizes[:-1]), strict=True)
        return np.concatenate([*(each.weights @ part for each, part in parts), matrix[:1]])


def build_forest(
    nodes: Nodes,
    partitions: Mapping[int, tuple[Partition, Array, Array]],
    tail: TailReading,
    takes_missing: bool,
    rule: DecisionRule,
) -> Forest:
    """Lay out the trees for proofs, with the allowance for the model's rounding.

    `partitions` maps a feature's place in a row to its cells, the nodes that split on it, and the
    index of each of those nodes' test.
    """
    if not partitions:
        raise UnsupportedError("the trees have no split")
    cells = [partition for partition, _, _ in partitions.values()]
    first_cell = np.cumsum([0, *(len(each.start) for each in cells)])
    widths = [each.left.shape[1] for each in cells if each.cut is None or takes_missing]
    words = math.ceil(max(widths, default=0) / WORD_BITS)

    feature, cut = np.zeros((2, len(nodes.mode)), np.int32)
    left_bits = np.zeros((len(nodes.mode), words), np.uint64)
    children = nodes.children.copy()
    for number, (partition, own, test) in enumerate(partitions.values()):
        feature[own] = number
        if partition.cut is not None:
            cut[own] = first_cell[number] + partition.cut[test]
        if words:
            left_bits[own] = pack(partition.left, words)[test]
        swapped = own[~partition.true_is_left[test]]
        children[swapped] = children[swapped, ::-1]
    ordered = np.array([each.cut is not None for each in cells])
    is_split = nodes.mode != LEAF
    _merge_chains(children, left_bits, np.where(is_split & ~ordered[feature], feature, -1))

    source, tree, left = _unfold(nodes.roots, children, is_split)
    leaves = leaves_by_tree(left, tree)
    logits = nodes.logits(tail.matrix)[source[leaves]]
    share, largest = rounding_of_sums(logits, tree[leaves])
    of_sums, monotone = share * largest, None
    if tail.graph is not None and tail.directions is not None:
        graph = np.frombuffer(tail.graph, np.uint8)
        monotone = Tail(logits, of_sums + _ROUNDING_OF_LINKS, tail.directions, graph)
        spread = np.abs(logits[1:]).sum(axis=0).clip(1e-30)
        logits, of_sums = (logits / spread) @ tail.directions.T, np.zeros(len(tail.directions))
    # A probability is rounded before its log is taken, which counts for more near 0 and 1.
    levels = rule.cutoffs or [rule.min_confidence or 0.5]
    steepest = max(1 / (level * (1 - level)) for level in levels)
    return Forest(
        columns=np.array(list(partitions)),
        ordered=ordered,
        first_cell=first_cell,
        start=np.concatenate([each.start for each in cells], dtype=np.float64),
        end=np.concatenate([each.end for each in cells], dtype=np.float64),
        tree=tree.astype(np.int32),
        feature=feature[source],
        cut=cut[source],
        left_bits=left_bits[source],
        left=left.astype(np.int32),
        logits=logits,
        rounding=of_sums + ROUNDINGS_AFTER_THE_TREES * ROUNDOFF * steepest,
        tail=monotone,
    )


def _merge_chains(children: Array, left_bits: Array, unordered_feature: Array) -> None:
    """Merge each chain of tests on one category into a single test for a set, in place.

    A test for a set is exported as one for each member, all with the same true child.
    """
    chained = np.flatnonzero(unordered_feature >= 0)
    while len(chained):
        following = children[chained, 1]
        joins = unordered_feature[following] == unordered_feature[chained]
        joins &= children[following, 0] == children[chained, 0]
        chained, following = chained[joins], following[joins]
        left_bits[chained] |= left_bits[following]
        children[chained, 1] = children[following, 1]


def _unfold(roots: Array, children: Array, is_split: Array) -> tuple[Array, Array, Array]:
    """Number the nodes level by level, and copy any shared subtree.

    Returns each new node's old index, its tree and its left child. A leaf is its own child.
    """
    levels = []
    source, tree = roots, np.arange(len(roots))
    count = 0
    while len(source):
        splits = is_split[source]
        left = count + np.arange(len(source))
        count += len(source)
        if count > 2 * MAX_LEAVES:
            raise UnsupportedError(f"the trees have over {MAX_LEAVES:,} leaves, which is the limit")
        left[splits] = count + 2 * np.arange(splits.sum())
        levels.append((source, tree, left))
        source, tree = children[source[splits]].ravel(), tree[splits].repeat(2)
    sources, trees, lefts = map(np.concatenate, zip(*levels, strict=True))
    return sources, trees, lefts
