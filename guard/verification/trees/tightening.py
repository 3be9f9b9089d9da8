"""Sweeping some nodes' relaxations for as long as that helps, and where to split what is left."""

import os

import numpy as np

from guard.tensors import Array
from guard.verification.slices import Work
from guard.verification.trees.boxes import Boxes
from guard.verification.trees.choices import Budget
from guard.verification.trees.layout import Layout
from guard.verification.trees.objectives import Goals, Problems
from guard.verification.trees.relaxation import Relaxation, free_splits

_MOST_SWEEPS = int(os.environ.get("MS", 30))
_SWEEPS_IN_A_LAP = int(os.environ.get("LAP", 4))
_LEAST_PROGRESS = float(
    os.environ.get("LP", 0.2)
)  # In a lap, of the difference between the bound and what is attained.
_FEW_SPLITS = 2000  # Dropping the finished nodes among so few costs more than it saves.
STATS = {"sweeps": 0, "nodes": 0, "c": 0, "h": 0}


class Tightening:
    """Each node has a box of its own. When one stops depends on no other."""

    def __init__(
        self,
        layout: Layout,
        problems: Problems,
        goals: Goals,
        boxes: Boxes,
        budget: Budget | None,
        bounds: Array,
    ) -> None:
        self._layout, self._problems, self._goals = layout, problems, goals
        self._boxes, self._budget, self._bounds = boxes, budget, bounds
        self._multipliers = np.zeros(problems.value.shape, np.int64)
        self.is_open, self.may_flip = np.zeros((2, len(boxes)), bool)
        self.guess = boxes  # For each open node, a part of its box in which every tree is settled.

    def sweeping(self) -> Work[None]:
        problems, goals, count = self._problems, self._goals, len(self._bounds)
        nodes, places = problems.box, np.arange(len(problems.owner))
        relaxation = Relaxation(self._layout, problems, self._boxes, self._budget)
        multipliers = move = np.zeros(len(relaxation.free), np.int64)
        bounds = before = self._bounds
        is_live: Array | bool = True
        STATS["nodes"] += len(nodes)
        estimate = relaxation.estimate(multipliers)
        for sweep in range(_MOST_SWEEPS + 1):
            STATS["sweeps"] += len(nodes) if is_live is True else is_live.sum()
            bounds = np.minimum(bounds, estimate.bound.reshape(count, -1))
            if not np.count_nonzero(is_open := goals.is_open(bounds)):
                return
            attained = relaxation.attained(estimate).reshape(count, -1)
            # What is attained cannot be ruled out by any multipliers.
            is_live = is_live & is_open & ~goals.is_open(attained, with_allowance=False)
            if np.count_nonzero(is_live):
                apart = np.add.reduce(bounds - attained)
                is_live &= (apart > problems.sizes) & (sweep < _MOST_SWEEPS)
                if sweep % _SWEEPS_IN_A_LAP == 0:
                    if sweep > _SWEEPS_IN_A_LAP:
                        is_live &= np.add.reduce(before - bounds) > _LEAST_PROGRESS * apart
                    before = bounds
            live = np.count_nonzero(is_live)
            if not live or (len(places) > _FEW_SPLITS and 2 * live <= len(nodes)):
                self.is_open[nodes] = is_open = is_open & ~is_live
                is_worth = goals.objectives.is_mixed | (attained[0] >= -goals.allowance[0])
                self.may_flip[nodes] = is_open & is_worth
                free = free_splits(problems)
                self._multipliers[:, places[free]] = multipliers.reshape(count, -1)
                guess = relaxation.choices.chosen(estimate.choice, self._boxes)
                guess = guess.take(np.arange(len(nodes))) if count > 1 else guess
                self.guess = self.guess.with_some(nodes, guess)
                if not live:
                    return
                some = np.tile(is_live[problems.owner[free]], count)
                multipliers, move = multipliers[some], move[some]
                (problems, some), goals = problems.only(is_live), goals.only(is_live)
                nodes, places = nodes[is_live], places[some]
                bounds, before, is_live = bounds[:, is_live], before[:, is_live], True
                relaxation = Relaxation(self._layout, problems, self._boxes, self._budget)
                estimate = relaxation.estimate(multipliers)
            yield
            step = relaxation.step(multipliers, estimate, is_first=not sweep)
            move = step + move // 2 if sweep > 1 else step
            if live < len(nodes):
                move *= np.tile(is_live, count)[relaxation.owner]
            multipliers = multipliers + move
            estimate = relaxation.estimate(multipliers)

    def branching(self, kept: Array, tied: Array | None) -> tuple[Boxes, Array]:
        """For each `kept` node: its box without what the guide rules out, and a split in it.

        That is the split on whose feature the trees disagree most. The bound takes the `tied`
        features as independent, so those go first where the guess should have flipped the row.
        """
        problems, places = self._problems.only(kept)
        relaxation = Relaxation(self._layout, problems.guide(), self._boxes, self._budget)
        multipliers, choices = self._multipliers[0, places[relaxation.free]], relaxation.choices
        estimate = relaxation.estimate(multipliers)
        slack = estimate.bound + self._goals.allowance[0, kept]
        slack = np.full(len(slack), np.inf) if self._goals.objectives.is_mixed else slack
        boxes, stays_open = choices.near_best(estimate.choice, slack, self._boxes)

        own = relaxation.regrets(multipliers, estimate) + 1e-3 * np.abs(problems.value[0]) + 1
        weight = np.bincount(choices.group, own)[choices.group] + own
        weight += choices.regrets(estimate.choice)
        rank = 2 * stays_open
        if tied is not None:
            is_tied = tied[self._layout.forest.feature[relaxation.node]]
            rank += is_tied & self.may_flip[kept][problems.owner]
        best = np.lexsort((weight, rank, problems.owner))[problems.sizes.cumsum() - 1]
        return boxes, relaxation.node[best]
