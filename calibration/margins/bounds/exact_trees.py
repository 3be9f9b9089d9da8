"""Exact Linf margins of trees, by bisection over the row's distances to the splits' thresholds."""

from dataclasses import dataclass

import numpy as np

from guard.tensors import Array
from guard.verification.trees.search import TreeVerifier

_FIRST_RANK = 16


@dataclass
class _Bracket:
    """One row's margin, among its `distances`, by rank. One past the last stands for infinity."""

    distances: Array
    proven: int  # The row is robust up to here.
    tried: int  # Up to here, it is robust or the budget ran out.
    broken: int

    @property
    def is_open(self) -> bool:
        return self.tried + 1 < self.broken

    def next_rank(self) -> int:
        """The rank to verify next. Proofs get costly as the box grows, so it starts small."""
        if self.broken == len(self.distances):
            return min(max(_FIRST_RANK, 2 * self.tried), self.broken - 1)
        return (self.tried + self.broken) // 2

    def radius(self, rank: int) -> float:
        """A radius midway to the next distance, so that rounding cannot decide what it covers."""
        beyond = self.at(rank + 1)
        return (self.at(rank) + beyond) / 2 if np.isfinite(beyond) else 2 * self.at(rank) + 1

    def at(self, rank: int) -> float:
        return float(self.distances[rank]) if rank < len(self.distances) else np.inf


def exact_margins(
    verifier: TreeVerifier, batch: Array, decision: Array, max_nodes: int
) -> tuple[Array, Array, Array]:
    """Each margin's lower and upper bound, which are equal where it is exact, and the examples.

    `max_nodes` is for each step of the bisection. A row without an example comes back unchanged.
    """
    x = verifier.cells.of(batch)
    known = verifier.cells.known(x)
    brackets = [_Bracket(each, 0, 0, len(each)) for each in map(verifier.cells.distances, x.T)]
    examples = batch.copy()
    while index := [row for row, each in enumerate(brackets) if each.is_open and known[row]]:
        ranks = [brackets[row].next_rank() for row in index]
        radius = [brackets[row].radius(rank) for row, rank in zip(index, ranks, strict=True)]
        outcome = verifier.verify(batch[index], decision[index], np.array(radius), max_nodes)
        lengths = verifier.lengths(batch[index], outcome.example)
        for place, (row, rank) in enumerate(zip(index, ranks, strict=True)):
            bracket = brackets[row]
            if outcome.confirmed[place]:
                bracket.broken = min(rank, int(bracket.distances.searchsorted(lengths[place])))
                bracket.tried = min(bracket.tried, bracket.broken - 1)
                examples[row] = outcome.example[place]
            else:
                bracket.tried = rank
                bracket.proven = rank if outcome.proven[place] else bracket.proven
    lower = np.array([each.at(each.proven + 1) for each in brackets])
    upper = np.array([each.at(each.broken) for each in brackets])
    return np.where(known, lower, 0), upper, examples
