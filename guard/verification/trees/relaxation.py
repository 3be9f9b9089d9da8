"""An upper bound on a sum of trees over a box, by dual decomposition.

Each tree picks a leaf by itself (`Relaxation`), and each feature a cell (`Choices`). Every open
split has a Lagrange multiplier, which the feature earns for a cell on the split's right and the
tree pays for a leaf there. Any multipliers give a sound bound, and passing messages between trees
and features (Sontag, Globerson and Jaakkola, 2011) soon brings it near the linear relaxation, which
for trees is almost exact. In L1 and L2 the features share a budget, which gets a multiplier of its
own.

Values are integers, so no sum is rounded, and none depends on the other problems of a batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guard.tensors import Array
from guard.verification.trees.boxes import NO_CELL, WORD_BITS, Boxes, unpack
from guard.verification.trees.forest import Forest, Layout
from guard.verification.trees.objectives import LARGEST_SUM, Problems
from guard.verification.trees.ragged import (
    flat_ranges,
    is_first_of_run,
    running_maxima,
    stable_order,
)

NEVER = -(1 << 40)  # The score of what cannot be chosen.
_OVERSHOOT = 1.5  # The over-relaxation factor on a message from a feature.


@dataclass
class Budget:
    """A limit that a row's features share, such as a norm's, counted in shares of the whole."""

    spent: Array  # [features, boxes]: the least that any point of the box takes.
    # The share for a value between two ends, or a missing one if they are NaN. It takes the boxes,
    # the features and the ends, and is infinite where no such value is allowed.
    share: Callable[[Array, Array, Array, Array], Array]

    @property
    def left(self) -> Array:
        """[boxes]: the share that is not spent. Below 0, the box holds no allowed point."""
        return np.asarray(1 + 1e-6 - self.spent.cumsum(axis=0)[-1])


@dataclass
class Choice:
    """The option that each feature picks under some multipliers."""

    bound: Array  # [problems]: the most that the features can earn.
    scores: Array  # [options]: what each earns, less the price of the budget that it takes.
    best: Array  # [groups]: the highest of those.
    option: Array  # [groups]: together they keep the budget.
    is_right: Array  # [splits]: the side that they lie on.


class Choices:
    """The features' half of the relaxation, in which each feature picks its best option.

    A *group* is one feature of one problem. Its *options* are the ranges between its open splits,
    and each category or missing value in its box. Options are numbered through the ranges of all
    groups, and then through the bits.
    """

    def __init__(
        self,
        layout: Layout,
        box: Array,
        owner: Array,
        node: Array,
        boxes: Boxes,
        budget: Budget | None,
    ) -> None:
        """`box` has an entry for each problem, and `owner` and `node` one for each open split."""
        forest, self._box, self._problems = layout.forest, box, len(box)
        self._features = len(forest.columns)
        feature, cut, rank = layout.tests.take(node, 0).T
        order = stable_order(owner * (2 * len(forest.start)) + rank)
        is_first = is_first_of_run((owner * self._features + feature)[order])
        firsts = order[is_first]
        self._owner, self._feature = owner[firsts], feature[firsts]
        # Each split has the range that begins at its cut, and each group one more, before those.
        self.group, self._right = np.empty((2, len(order)), np.intp)
        self.group[order] = np.add.accumulate(is_first, dtype=np.intp) - 1
        self._right[order] = np.arange(1, len(order) + 1)
        self._right += self.group
        self._left = self._right - 1
        self._first, self._ranges = self._left[firsts], len(order) + len(firsts)
        self._group = np.empty(self._ranges, np.intp)  # [options]
        self._group[self._left] = self._group[self._right] = self.group

        at = self._feature, box[self._owner]
        self._low, self._high = boxes.low[at][self._group], boxes.high[at][self._group]
        self._low[self._right] = np.maximum(self._low[self._right], cut + 1)
        self._high[self._left] = np.minimum(self._high[self._left], cut)
        is_allowed = self._low <= self._high

        self._bit = order[:0]  # For each option that is no range.
        if forest.words and (bits := boxes.bits[at]).any():
            some = bits.any(axis=1).nonzero()[0]
            place, self._bit = unpack(bits[some]).nonzero()
            group = some.take(place)
            edges = group.searchsorted(np.arange(len(firsts) + 1))
            # Pairs of a split and such an option of its group.
            self._split, option = flat_ranges(edges.take(self.group), edges.take(self.group + 1))
            word, bit = np.divmod(self._bit.take(option), WORD_BITS)
            is_left = forest.left_bits[node.take(self._split), word] >> bit.astype(np.uint64) & 1
            self._option, self._is_right = self._ranges + option, is_left == 0
            self._group = np.concatenate([self._group, group])
            is_allowed = np.concatenate([is_allowed, np.ones(len(group), bool)])

        self._share = None
        if budget is not None:
            self._room = budget.left.take(box)
            self._option_owner = self._owner.take(self._group)
            share = self._shares(forest, box.take(self._option_owner), is_allowed, budget)
            is_allowed = share <= self._room[self._option_owner]
            self._share = np.where(is_allowed, share, 0)
            self._share = self._share if self._share.any() else None
        self._is_allowed = is_allowed
        self._barred = np.where(is_allowed, 0, NEVER)

    def best(self, multipliers: Array) -> Choice:
        """The features' best choice under `multipliers` [splits]."""
        scores = np.zeros(len(self._group), np.int64)
        scores[self._right] = multipliers
        ranges = scores[: self._ranges]
        np.add.accumulate(ranges, out=ranges)
        ranges -= ranges[self._first][self._group[: self._ranges]]
        if len(self._bit):
            np.add.at(scores, self._option, multipliers.take(self._split) * self._is_right)
        scores += self._barred
        best, option = self._highest(scores)
        bound = np.zeros(self._problems, np.int64)
        if self._share is not None:
            price, option = self._within_budget(self._share, scores, best, option)
            scores -= (price.take(self._option_owner) * self._share).astype(np.int64)
            bound += np.ceil(price * self._room).astype(np.int64)
            best, _ = self._highest(scores)
        np.add.at(bound, self._owner, best)

        chosen = option.take(self.group)
        is_right = chosen >= self._right
        if len(self._bit):
            pairs = (chosen.take(self._split) == self._option).nonzero()[0]
            is_right[self._split.take(pairs)] = self._is_right.take(pairs)
        return Choice(bound, scores, best, option, is_right)

    def leads(self, choice: Choice) -> Array:
        """[splits]: by how much the best option on each split's right beats that on its left."""
        left, right = self._sides(choice.scores)
        return np.asarray(right - left)

    def chosen(self, choice: Choice, boxes: Boxes) -> Boxes:
        """The problems' own `boxes`, cut down to the choice."""
        if len(self._bit):
            return self._hull(choice.option, boxes)
        boxes, at = boxes.take(self._box), (self._feature, self._owner)
        boxes.low[at], boxes.high[at] = self._low[choice.option], self._high[choice.option]
        return boxes

    def near_best(self, choice: Choice, slack: Array, boxes: Boxes) -> tuple[Boxes, Array]:
        """The problems' own `boxes` without the options that lose more than their `slack`.

        Also the splits that this leaves open.
        """
        least = choice.best - slack.take(self._owner)
        is_kept = (choice.scores >= least.take(self._group)) & self._is_allowed
        stays_open = self._sides(is_kept.astype(np.int64)).min(axis=0) > 0
        return self._hull(is_kept.nonzero()[0], boxes), stays_open

    def regrets(self, choice: Choice) -> Array:
        """[splits]: the score that each split's group gives up to keep the budget."""
        return np.asarray(choice.best - choice.scores.take(choice.option)).take(self.group)

    def _highest(self, scores: Array) -> tuple[Array, Array]:
        """Each group's highest score, and an option that has it."""
        if not len(scores):
            return scores, scores
        best = np.maximum.reduceat(scores[: self._ranges], self._first)
        if len(self._bit):
            np.maximum.at(best, self._group[self._ranges :], scores[self._ranges :])
        options = (scores == best.take(self._group)).nonzero()[0]
        option = self._first.copy()
        option[self._group.take(options)] = options
        return best, option

    def _sides(self, scores: Array) -> Array:
        """[2, splits]: the highest of the `scores` on each split's left, and on its right."""
        rising, falling = running_maxima(scores[: self._ranges], self._group[: self._ranges])
        sides = np.array([rising[self._left], falling[self._right]])
        if len(self._bit):
            side = self._split + len(self._right) * self._is_right
            np.maximum.at(sides.ravel(), side, scores.take(self._option))
        return sides

    def _shares(self, forest: Forest, box: Array, is_allowed: Array, budget: Budget) -> Array:
        """[options]: how much more of the budget each takes than its box does anyway."""
        feature = self._feature.take(self._group)
        cell = forest.first_cell.take(feature[self._ranges :]) + self._bit - 1
        some = is_allowed.nonzero()[0]
        low, high = (np.concatenate([side, cell]).take(some) for side in (self._low, self._high))
        is_missing = np.concatenate([np.zeros(self._ranges, bool), self._bit == 0]).take(some)
        start = np.where(is_missing, np.nan, forest.start.take(low))
        end = np.where(is_missing, np.nan, forest.end.take(high))
        box, feature = box.take(some), feature.take(some)
        share = np.full(len(is_allowed), np.inf)
        share[some] = budget.share(box, feature, start, end) - budget.spent[feature, box]
        return np.where(share < 1e-9, 0, share)

    def _within_budget(
        self, share: Array, scores: Array, best: Array, option: Array
    ) -> tuple[Array, Array]:
        """Each problem's price for its budget, and options that keep it, as in a knapsack.

        Groups take their best `option` by its gain for its share, while that fits. The price is
        the rate of the first that does not. Any price gives a sound bound.
        """
        free, free_option = self._highest(np.where(share > 0, NEVER, scores))
        at = self._owner, self._feature
        taken, rates = np.zeros((2, self._problems, self._features + 1))
        taken[at] = share.take(option) * (best > free)
        rates[at] = (best - free) / np.maximum(share.take(option), 1e-9)
        order = (-rates).argsort(axis=1, kind="stable")
        problems = np.arange(self._problems)[:, None]
        fits = np.empty(rates.shape, bool)
        fits[problems, order] = taken[problems, order].cumsum(axis=1) <= self._room[:, None]
        price = (rates * ~fits).max(axis=1).clip(0, -NEVER / 4)
        return price, np.where(fits[at] & (best > free), option, free_option)

    def _hull(self, options: Array, boxes: Boxes) -> Boxes:
        """The problems' own `boxes`, with each group cut down to those of its `options`."""
        boxes = boxes.take(self._box)
        low, high, bits = boxes.low, boxes.high, boxes.bits
        at = self._feature * self._problems + self._owner
        low.put(at, NO_CELL)
        high.put(at, -1)
        ranges = options[options < self._ranges]
        places = at.take(self._group.take(ranges))
        np.minimum.at(low.ravel(), places, self._low.take(ranges))
        np.maximum.at(high.ravel(), places, self._high.take(ranges))
        if len(self._bit):
            bits[self._feature, self._owner] = 0
            listed = options[options >= self._ranges]
            word, bit = np.divmod(self._bit.take(listed - self._ranges), WORD_BITS)
            places = at.take(self._group.take(listed)) * bits.shape[2] + word
            np.bitwise_or.at(bits.ravel(), places, np.uint64(1) << bit.astype(np.uint64))
        return boxes


@dataclass
class Estimate:
    """The bound that one set of multipliers gives each problem, and the choices behind it."""

    bound: Array  # [problems]: no point of the box has a larger sum.
    choice: Choice
    scores: Array  # [leaves]: each one's value, less what it pays.


class Relaxation:
    """The dual of some problems: evaluates multipliers, and improves them a sweep at a time.

    A tree with one open split is a function of one feature, so that split's multiplier is fixed at
    the difference of its leaves. The other trees' splits are *free*, and their leaves are laid out
    from left to right. `multipliers` are always those of the free splits.
    """

    def __init__(
        self, layout: Layout, problems: Problems, boxes: Boxes, budget: Budget | None
    ) -> None:
        problems = problems.flat()
        self.node = layout.common_ancestors(problems.left, problems.right)  # [open splits]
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
        """[open splits]: each split's part of the duality gap, which guides branching."""
        is_right, regrets = estimate.choice.is_right[self.free], np.zeros_like(self._fixed)
        if len(self.free):
            left, right = self._best_below(estimate.scores)
            reached = self._reached(estimate.choice.is_right)[self._tree]
            is_on_path = (self._edges[0] <= reached) & (reached < self._edges[2])
            lead = np.where(is_on_path, left - right, multipliers)
            regrets[self.free] = np.maximum(np.where(is_right, lead, -lead), 0)
        return regrets

    def _paid(self, multipliers: Array) -> Array:
        """[leaves]: what each leaf pays.

        That is each positive multiplier on whose right it lies, and the size of each negative one
        on whose left it lies.
        """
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
        """[2, free splits]: the best leaf's score on each split's left, and on its right."""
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
        """[2, free splits]: the leaf just before each split's subtree and just after, or -1."""
        beside: Array = self._edges[::2] - [[1], [0]]
        return np.where(np.append(self._tree_of_leaf, -1)[beside] == self._tree, beside, -1)

    @cached_property
    def _from_feature(self) -> Array:
        group = self.choices.group[self.free]
        return np.asarray(_OVERSHOOT / (np.bincount(group) + 1)[group])

    @cached_property
    def _from_tree(self) -> Array:
        return np.asarray(1 / np.bincount(self._tree)[self._tree])
