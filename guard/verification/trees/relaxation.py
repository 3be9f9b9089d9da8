"""An upper bound on a sum of trees over a box, by dual decomposition.

Each tree picks a leaf by itself, and each feature a cell. Every open split has a multiplier, which
the feature earns for a cell on its right and the tree pays for a leaf there. Any multipliers give
a sound bound, and passing messages between trees and features (Sontag, Globerson and Jaakkola,
2011) soon brings it near the linear relaxation, which for trees is almost exact.

Values are integers, so no sum is rounded, and none depends on the other problems of a batch.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import Boxes
from guard.verification.trees.choices import NEVER, Budget, Choice, Choices
from guard.verification.trees.layout import Layout
from guard.verification.trees.objectives import LARGEST_SUM, Problems
from guard.verification.trees.runs import running_maxima

_OVERSHOOT = 1.5  # Of a message from a feature.


@dataclass
class Estimate:
    """What some multipliers tell of each problem."""

    bound: Array  # [problems]: no point of the box has a larger sum.
    choice: Choice
    scores: Array  # [leaves]: each one's value, less what it pays.


class Relaxation:
    """A tree with one open split is a function of one feature, so that split's multiplier is fixed
    at the difference of its leaves. The other trees' splits are *free*, and their leaves are laid
    out from left to right. `multipliers` are always those of the free splits.
    """

    def __init__(
        self, layout: Layout, problems: Problems, boxes: Boxes, budget: Budget | None
    ) -> None:
        problems = problems.flat()
        self.node = layout.parting(problems.left, problems.right)  # [open splits]
        self.choices = Choices(layout, problems.box, problems.owner, self.node, boxes, budget)
        is_free = ~problems.is_first
        is_free[:-1] = is_free[:-1] | is_free[1:]
        self._problems, self.free = problems, is_free.nonzero()[0]
        self._fixed = problems.value.copy()
        self._fixed[self.free] = 0

        is_first, self.owner = problems.is_first[self.free], problems.owner[self.free]
        firsts = is_first.nonzero()[0]
        self._tree = np.add.accumulate(is_first, dtype=np.intp) - 1
        self._first_leaves = firsts + np.arange(len(firsts))
        self._tree_owner = self.owner[firsts]
        # [3, free splits]: the leaves below it begin, pass to its right side, and end.
        self._edges = np.empty((3, len(self.free)), np.intp)
        self._edges[1] = np.arange(1, len(self.free) + 1)
        offset = self.owner * len(layout.stored)
        first, past = layout.below.take(self.node[self.free], 0).T
        self._edges[0] = (problems.left[self.free] + offset).searchsorted(first + offset)
        self._edges[2] = (problems.right[self.free] + offset).searchsorted(past + offset) + 1
        self._edges += self._tree
        self._values = np.zeros(len(self.free) + len(firsts), np.int64)
        self._values[self._edges[1]] = problems.value[self.free]

    def estimate(self, multipliers: Array) -> Estimate:
        everything = self._fixed.copy()
        everything[self.free] = multipliers
        choice = self.choices.best(everything)
        bound, scores = self._problems.constant + choice.bound, self._values
        if np.count_nonzero(multipliers):
            scores = scores - self._paid(multipliers)
            np.subtract.at(bound, self.owner, np.minimum(multipliers, 0))
        if len(scores):
            np.add.at(bound, self._tree_owner, np.maximum.reduceat(scores, self._first_leaves))
        return Estimate(bound, choice, scores)

    def attained(self, estimate: Estimate) -> Array:
        """[problems]: the sum at the cells that the features chose."""
        is_right, attained = estimate.choice.is_right, self._problems.constant.copy()
        np.add.at(attained, self._problems.owner, self._fixed * is_right)
        np.add.at(attained, self._tree_owner, self._values[self._reached(is_right)])
        return attained

    def step(self, multipliers: Array, estimate: Estimate, is_first: bool) -> Array:
        """One sweep's change to the multipliers: features even out their sides, and then trees."""
        step, scores = np.zeros(len(multipliers), np.int64), estimate.scores
        if not len(step):
            return step
        if not is_first:
            lead = self.choices.leads(estimate.choice)[self.free]
            lead = np.maximum(np.minimum(lead, LARGEST_SUM), -LARGEST_SUM)
            step -= (lead * self._from_feature).astype(np.int64)
            multipliers = multipliers + step
            scores = self._values - self._paid(multipliers)
        left, right = self._best_below(scores)
        rising, falling = running_maxima(scores, self._tree_of_leaf)
        before, after = self._beside
        elsewhere = np.maximum(np.append(rising, NEVER)[before], np.append(falling, NEVER)[after])
        elsewhere -= np.maximum(multipliers, 0)
        lead = np.maximum(right, elsewhere) - np.maximum(left, elsewhere + multipliers)
        step += (lead * self._from_tree).astype(np.int64)
        return step

    def regrets(self, multipliers: Array, estimate: Estimate) -> Array:
        """[open splits]: its part of the difference between the bound and what is attained."""
        is_right, regrets = estimate.choice.is_right[self.free], np.zeros_like(self._fixed)
        if len(self.free):
            left, right = self._best_below(estimate.scores)
            reached = self._reached(estimate.choice.is_right)[self._tree]
            is_on_path = (self._edges[0] <= reached) & (reached < self._edges[2])
            lead = np.where(is_on_path, left - right, multipliers)
            regrets[self.free] = np.maximum(np.where(is_right, lead, -lead), 0)
        return regrets

    def _paid(self, multipliers: Array) -> Array:
        """[leaves]: each positive multiplier on whose right it lies, and likewise on the left."""
        changes = np.empty(self._edges.shape, np.int64)
        changes[1] = multipliers
        np.maximum(-multipliers, 0, out=changes[0])
        np.minimum(-multipliers, 0, out=changes[2])
        paid = np.zeros(len(self._values) + 1, np.int64)
        np.add.at(paid, self._edges.ravel(), changes.ravel())
        return np.add.accumulate(paid)[:-1]

    def _reached(self, is_right: Array) -> Array:
        """[trees]: the one leaf that lies on no side that the features did not choose."""
        is_reached: Array = self._paid(np.where(is_right[self.free], -1, 1)) == 0
        return is_reached.nonzero()[0]

    def _best_below(self, scores: Array) -> Array:
        """[2, free splits]: the best score on its left, and on its right."""
        best = np.maximum.reduceat(np.append(scores, 0), self._backward)
        return best.reshape(-1, 3)[::-1, :2].T

    @cached_property
    def _backward(self) -> Array:
        """The edges for `reduceat`, which skips what lies between them if they fall."""
        return self._edges.T[::-1].ravel()

    @cached_property
    def _tree_of_leaf(self) -> Array:
        return np.arange(len(self._first_leaves)).repeat(np.bincount(self._tree) + 1)

    @cached_property
    def _beside(self) -> Array:
        """[2, free splits]: its tree's last leaf before it and first after it, or -1."""
        beside: Array = self._edges[::2] - [[1], [0]]
        return np.where(np.append(self._tree_of_leaf, -1)[beside] == self._tree, beside, -1)

    @cached_property
    def _from_feature(self) -> Array:
        group = self.choices.group[self.free]
        return np.asarray(_OVERSHOOT / (np.bincount(group) + 1)[group])

    @cached_property
    def _from_tree(self) -> Array:
        return np.asarray(1 / np.bincount(self._tree)[self._tree])
