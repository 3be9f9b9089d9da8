"""Tightens the bounds of some nodes by sweeps of message passing, and chooses where to branch."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.slices import Work
from guard.verification.trees.boxes import Boxes
from guard.verification.trees.forest import Layout
from guard.verification.trees.objectives import Problems, Targets
from guard.verification.trees.relaxation import Budget, Estimate, Relaxation

_SWEEPS_AT_A_ROOT, _SWEEPS_OF_A_CHILD = 20, 8  # At most.
# Every few sweeps, the bound must have come this much nearer to what is attained.
_FEW_SWEEPS, _LEAST_PROGRESS = 4, 0.2
_FEW_SPLITS = 2000  # Dropping the finished nodes among so few costs more than it saves.
_TIE_BREAK = 1e-3


@dataclass(frozen=True)
class WarmStart:
    """The multipliers that some nodes ended with, for their children to begin with."""

    keys: Array  # [splits], sorted: the number of the search's node, above that of the forest's.
    multipliers: Array  # [objectives, splits]
    parent: Array  # [children]

    def only(self, children: Array | slice) -> Self:
        return replace(self, parent=self.parent[children])

    def of(self, relaxation: Relaxation) -> Array:
        """The starting multipliers for the children's relaxation. Any others would be sound too."""
        own = slice(len(relaxation.free) // len(self.multipliers))
        keys = self.parent[relaxation.owner[own]] << 32 | relaxation.node[relaxation.free[own]]
        return np.ravel(self.multipliers.take(self.keys.searchsorted(keys), 1, mode="clip"))


class Tightening:
    """Optimises the relaxations of some nodes, each of which has a box of its own.

    When a node stops, and what it finds, depends on no other node.
    """

    def __init__(
        self,
        layout: Layout,
        problems: Problems,
        targets: Targets,
        boxes: Boxes,
        budget: Budget | None,
    ) -> None:
        self._layout, self._problems, self._targets = layout, problems, targets
        self._boxes, self._budget = boxes, budget
        self._multipliers = np.zeros(problems.value.shape, np.int64)
        # [nodes]: the bound does not rule it out, and its `guess` is worth a run of the model.
        self.is_open, self.may_flip = np.zeros((2, len(boxes)), bool)
        self.guess = boxes  # For each open node, a part of its box that reaches one leaf a tree.

    def sweeping(self, bounds: Array, start: WarmStart | None) -> Work[None]:
        """Lower the `bounds` [objectives, nodes], and fill in what is known of each node."""
        problems, targets, count = self._problems, self._targets, len(bounds)
        places = np.arange(len(problems.owner))  # Of its splits, among those of all nodes.
        relaxation = self._relaxation(problems)
        move = np.zeros(len(relaxation.free), np.int64)
        multipliers = move if start is None else start.of(relaxation)
        estimate, before = relaxation.estimate(multipliers), bounds
        is_live: Array | bool = True
        last = _SWEEPS_AT_A_ROOT if start is None else _SWEEPS_OF_A_CHILD
        for sweep in range(last + 1):
            bounds = np.minimum(bounds, estimate.bound.reshape(count, -1))
            if not np.count_nonzero(is_open := targets.is_open(bounds)):
                return
            # No multipliers can rule out what is attained.
            attained = relaxation.attained(estimate).reshape(count, -1)
            is_live = is_live & is_open & ~targets.is_open(attained, with_allowance=False)
            if np.count_nonzero(is_live):
                apart = np.add.reduce(bounds - attained)
                is_live &= (apart > problems.sizes) & (sweep < last)
                if sweep % _FEW_SWEEPS == 0:
                    progress, before = np.add.reduce(before - bounds), bounds
                    is_live &= (progress > _LEAST_PROGRESS * apart) | (sweep <= _FEW_SWEEPS)

            live = np.count_nonzero(is_live)
            if not live or (len(places) > _FEW_SPLITS and 2 * live <= len(is_live)):
                free = relaxation.free[: len(multipliers) // count]
                self._multipliers[:, places[free]] = multipliers.reshape(count, -1)
                self._conclude(relaxation, estimate, problems.box, is_open & ~is_live, attained[0])
                if not live:
                    return
                some = np.tile(is_live, count)[relaxation.owner]
                multipliers, move = multipliers[some], move[some]
                (problems, some), targets = problems.only(is_live), targets.only(is_live)
                places, bounds, before = places[some], bounds[:, is_live], before[:, is_live]
                relaxation, is_live = self._relaxation(problems), True
                estimate = relaxation.estimate(multipliers)

            yield
            step = relaxation.step(multipliers, estimate, is_first=not sweep and start is None)
            move = step + move // 2 if sweep > 1 else step
            if live < len(problems.box):
                move *= np.tile(is_live, count)[relaxation.owner]
            multipliers = multipliers + move
            estimate = relaxation.estimate(multipliers)

    def branching(self, kept: Array, tied: Array | None) -> tuple[Boxes, Array, WarmStart]:
        """Each `kept` node's pruned box, the split to branch on, and a start for its children.

        The box loses the cells that its bound rules out. The split is on the feature over which the
        trees disagree most. The bound takes the `tied` features as independent, so those go first
        where the guess should have flipped the row.
        """
        problems, places = self._problems.only(kept)
        relaxation = self._relaxation(problems.guide())
        multipliers, choices = self._multipliers[0, places[relaxation.free]], relaxation.choices
        estimate = relaxation.estimate(multipliers)
        slack = estimate.bound + self._targets.allowance[0, kept]
        if self._targets.objectives.is_mixed:  # A guide alone rules nothing out.
            slack = np.full(len(slack), np.inf)
        boxes, stays_open = choices.near_best(estimate.choice, slack, self._boxes)

        own = relaxation.regrets(multipliers, estimate) + _TIE_BREAK * np.abs(problems.gains) + 1
        weight = np.bincount(choices.group, own)[choices.group] + own
        weight += choices.regrets(estimate.choice)
        rank = 2 * stays_open
        if tied is not None:
            is_tied = tied[self._layout.forest.feature[relaxation.node]]
            rank += is_tied & self.may_flip[kept][problems.owner]
        best = np.lexsort((weight, rank, problems.owner))[problems.sizes.cumsum() - 1]

        keys = problems.owner << 32 | relaxation.node
        order, parent = keys.argsort(), np.arange(len(best)).repeat(2)
        start = WarmStart(keys[order], self._multipliers[:, places[order]], parent)
        return boxes, relaxation.node[best], start

    def _relaxation(self, problems: Problems) -> Relaxation:
        return Relaxation(self._layout, problems, self._boxes, self._budget)

    def _conclude(
        self,
        relaxation: Relaxation,
        estimate: Estimate,
        nodes: Array,
        is_open: Array,
        attained: Array,
    ) -> None:
        """Record the final `estimate` of `nodes`. `attained` has their guides' values."""
        targets = self._targets
        self.is_open[nodes] = is_open
        is_worth = targets.objectives.is_mixed | (attained >= -targets.allowance[0, nodes])
        self.may_flip[nodes] = is_open & is_worth
        guess = relaxation.choices.chosen(estimate.choice, self._boxes)
        guess = guess.take(np.arange(len(nodes))) if len(guess) > len(nodes) else guess
        self.guess = self.guess.with_some(nodes, guess)
