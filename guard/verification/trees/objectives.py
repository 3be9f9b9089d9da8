"""From a decision rule to sums of trees, whose upper bounds can rule out a change of decision.

An *objective* is one such sum. Usually it is a rival's score minus the score that the rival must
pass, so a negative upper bound rules that rival out. A forest with a `Tail` also has each of the
tail's sums, and its negative.

A node of the search may have several objectives. The first is its *guide*, which chooses the points
to try and the splits. Leaves are rounded to integers, and the allowance for the model's own
rounding covers that too.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from guard.bundle.decision_kinds import Specification
from guard.bundle.manifest import ModelSpec
from guard.tensors import Array
from guard.verification.trees.forest import Layout, rounding_of_sums
from guard.verification.trees.ragged import flat_ranges
from guard.verification.trees.walk import Walk

LARGEST_SUM = 1 << 34  # Of one leaf from each tree.
_FEW_SCORES = 32
_ZERO = np.array(0)  # Numpy compares with this more quickly than with a plain 0.


@dataclass
class Problems:
    """Maximisation problems: some objectives over one box each.

    Each tree is reduced to the leaves that the box reaches, with an open split between each two.
    Open splits are listed by tree, from left to right.
    """

    box: Array  # [problems]
    constant: Array  # [objectives, problems]: the sum of the first leaf that each tree reaches.
    owner: Array  # [open splits], sorted: its problem.
    is_first: Array  # [open splits]: whether it is the first in its tree.
    left: Array  # [open splits]: the last reached leaf before it.
    right: Array  # [open splits]: the first reached leaf after it.
    value: Array  # [objectives, open splits]: the value of `right`, minus its tree's first leaf's.

    @cached_property
    def sizes(self) -> Array:
        """[problems]: the number of open splits in each problem."""
        return np.bincount(self.owner, minlength=len(self.box))

    @property
    def gains(self) -> Array:
        """[open splits]: the guide's value at the leaf after each, minus that at the one before."""
        gains = self.value[0].copy()
        gains[1:] -= gains[:-1] * ~self.is_first[1:]
        return np.asarray(gains)

    def only(self, kept: Array) -> tuple[Self, Array]:
        """The `kept` problems, and the places of their splits."""
        places = kept.take(self.owner).nonzero()[0]
        owner = (kept.cumsum() - 1).take(self.owner.take(places))
        parts = (self.is_first, self.left, self.right, self.value)
        splits = (each.take(places, axis=-1) for each in parts)
        return type(self)(self.box[kept], self.constant[:, kept], owner, *splits), places

    def guide(self) -> Self:
        """These problems with only their first objective."""
        return replace(self, constant=self.constant[:1], value=self.value[:1])

    def flat(self) -> Self:
        """These problems split into one for each objective, so that no array has that axis."""
        box, owner, parts = self.box, self.owner, [self.is_first, self.left, self.right]
        if (count := len(self.value)) > 1:
            owner = (owner + len(box) * np.arange(count)[:, None]).ravel()
            box, *parts = (np.tile(each, count) for each in (box, *parts))
        is_first, left, right = parts
        constant, value = self.constant.ravel(), self.value.ravel()
        return type(self)(box, constant, owner, is_first, left, right, value)

    def best_leaves(self) -> Array:
        """Upper bounds [objectives, problems]: the sum of each tree's best leaf."""
        firsts, bounds = self.is_first.nonzero()[0], self.constant.copy()
        for number in range(len(bounds) if len(firsts) else 0):
            best = np.maximum(np.maximum.reduceat(self.value[number], firsts), _ZERO)
            np.add.at(bounds[number], self.owner[firsts], best)
        return bounds


class Objectives:
    """The objectives of one forest and decision rule.

    A table holds each leaf's scores as integer multiples of `unit`, and an objective is one of its
    columns minus another.
    """

    def __init__(self, layout: Layout, spec: ModelSpec) -> None:
        forest, self._trees = layout.forest, layout.trees
        self.kind, self.tail = spec.decision.kind, forest.tail
        # No one objective can rule a change out, so a mix of them guides the search.
        self.is_mixed = self.kind.is_curved or self.tail is not None
        self.matrix, (self.offset,) = spec.decision.affine(spec.classes)
        table = forest.logits @ self.matrix
        table[0] += self.offset
        if self.tail is not None:
            table = np.hstack([table, np.zeros((len(table), 1)), self.tail.sums])
        table, firsts = table[layout.stored], layout.below[: layout.trees, 0]
        largest = np.maximum.reduceat(np.abs(table).max(axis=1), firsts).sum()
        self.unit = max(2 * largest, 1e-30) / LARGEST_SUM
        self.error = len(firsts) * self.unit  # Of an objective, from rounding its leaves.
        self._layout, self._rounding = layout, self._in_units(forest.rounding)
        self._of_lone_rows: dict[int, Specification] = {}
        self._table = np.rint(table / self.unit).astype(np.int64)
        if table.shape[1] == 2:  # Both objectives are then one column, up to its sign.
            self._table = self._table[:, 1] - self._table[:, 0]
        # Boosting gives each class its own trees, and the others cannot change a comparison.
        counts = np.logical_or.reduceat(table != 0, firsts).T
        self._counts = counts if len(counts) > 2 and self.tail is None else None

    def specification(self, decision: Array) -> Specification:
        """The changes to rule out for these decisions. A single row's are cached."""
        if decision.shape != (1,) or len(self.offset) > _FEW_SCORES:
            return self.kind.specification(decision, len(self.offset))
        if (own := decision.item()) not in self._of_lone_rows:
            self._of_lone_rows[own] = self.kind.specification(decision, len(self.offset))
        return self._of_lone_rows[own]

    def targets(self, changes: Specification, change: Array, decision: Array) -> "Targets":
        """The targets of nodes that each search for one of `changes` to a `decision`."""
        higher, lower = changes.higher.take(change, 1), changes.lower.take(change, 1)
        allowance = self._rounding[higher] + self._rounding[lower]
        if self.tail is not None:
            zero = np.full((len(self.tail.rounding), len(change)), len(self.offset))
            sums = zero + 1 + np.arange(len(zero))[:, None]
            higher, lower = np.vstack([higher, sums, zero]), np.vstack([lower, zero, sums])
        return Targets(self, higher, lower, allowance, decision)

    def within(self, walk: Walk, box: Array, targets: "Targets") -> "Targets":
        """`targets` with a rounding allowance for only the leaves that each box reaches.

        That allowance is several times smaller, so few rows stay too near a tie to be decided.
        """
        if self.tail is not None:
            return targets
        forest, (share, rest) = self._layout.forest, self._parts_of_rounding
        sizes = np.abs(forest.logits[self._layout.stored[walk.leaf]])
        sizes = np.maximum.reduceat(sizes, walk.is_first.nonzero()[0])
        sizes = sizes.reshape(-1, self._trees, sizes.shape[1]).cumsum(axis=1)[:, -1]
        rounding = self._in_units(rest + share * sizes)
        return replace(
            targets, allowance=rounding[box, targets.higher] + rounding[box, targets.lower]
        )

    def problems(self, walk: Walk, box: Array, targets: "Targets", most: float) -> Problems | None:
        """A problem for each target in its `box`, or None if over `most` splits are open."""
        trees, first = self._trees, walk.leaf[walk.is_first]
        after = (~walk.is_first).nonzero()[0]
        slot = after - np.arange(1, len(after) + 1)  # Of its tree, in `first`.
        owner = slot // trees
        if len(box) * trees > len(first):
            edges = owner.searchsorted(np.arange(len(first) // trees + 1))
            if (edges[box + 1] - edges[box]).sum() > most:
                return None
            owner, places = flat_ranges(edges[box], edges[box + 1])
            after, slot = after[places], slot[places]
        if (counts := self._counts) is not None:
            is_counted = (counts[targets.higher] | counts[targets.lower]).any(axis=0)
            kept = is_counted.take(owner * trees + slot % trees).nonzero()[0]
            owner, after, slot = owner[kept], after[kept], slot[kept]

        before, right = after - 1, walk.leaf[after]
        firsts = self._table.take(first, 0)
        change = self._table.take(right, 0) - firsts.take(slot, 0)
        if self._table.ndim == 1:
            sign = targets.lower - targets.higher
            constant = sign * np.add.reduce(firsts.reshape(-1, trees), 1)[box]
            value = sign.take(owner, 1) * change
        else:
            sums = np.einsum("btc->cb", firsts.reshape(-1, trees, firsts.shape[1]))
            constant = sums[targets.lower, box] - sums[targets.higher, box]
            place = np.arange(0, change.size, len(sums))
            value = change.take(place + targets.lower.take(owner, 1))
            value -= change.take(place + targets.higher.take(owner, 1))
        splits = walk.is_first[before], walk.leaf[before], right
        return Problems(box, constant, owner, *splits, value)

    @cached_property
    def _parts_of_rounding(self) -> tuple[Array, Array]:
        """[classes]: the share of the leaves' sizes in the forest's rounding, and what is left."""
        forest = self._layout.forest
        share, largest = rounding_of_sums(forest.logits, forest.tree[forest.leaves])
        return share, (forest.rounding - share * largest).clip(0)

    def _in_units(self, rounding: Array) -> Array:
        """Convert the logits' rounding error [..., classes] to the scores', with our own added."""
        of_scores = (rounding[..., None] * np.abs(self.matrix)).sum(axis=-2) + self.error / 2
        return np.asarray(np.ceil(np.fmin(of_scores / self.unit, 4 * LARGEST_SUM)), np.int64)


@dataclass
class Targets:
    """The change of decision that each node searches for, as objectives and their allowances.

    Where the rule is curved or the forest has a tail, no single objective can rule a change out.
    `guided` then adds a mix of the rule's terms as the guide.
    """

    objectives: Objectives
    higher: Array  # [objectives, nodes]: the rule's terms, and then both ways of a tail's sums.
    lower: Array
    allowance: Array  # [terms, nodes]: by how much rounding may raise each term's objective.
    decision: Array

    def only(self, kept: Array) -> Self:
        higher, lower, allowance = (a[:, kept] for a in (self.higher, self.lower, self.allowance))
        return type(self)(self.objectives, higher, lower, allowance, self.decision[kept])

    def bounds_from(self, least: Array, most: Array) -> Array:
        """Upper bounds from each node's range of logits [nodes, classes], where there is no tail.

        None is below that of `Problems.best_leaves`, however the leaves were rounded.
        """
        objectives = self.objectives
        weights = objectives.matrix.T[self.lower] - objectives.matrix.T[self.higher]
        bounds = (weights * np.where(weights > 0, most, least)).sum(axis=2)
        bounds += objectives.offset[self.lower].astype(float) - objectives.offset[self.higher]
        return np.asarray((bounds + 2 * objectives.error) / objectives.unit)

    def guided(self, problems: Problems, bounds: Array) -> tuple[Problems, Array]:
        """These nodes' problems and their bounds, with the guide first."""
        if not self.objectives.is_mixed:
            return problems, bounds
        terms, tail = len(self.allowance), self.objectives.tail
        mix = np.full((terms, len(problems.box)), 1 / terms)
        if tail is None:
            mix = self.objectives.kind.emphasis(self._least_terms(bounds), self.decision)

        def with_guide(values: Array, weights: Array) -> Array:
            guide = (values[:terms] * weights).astype(np.int64).sum(axis=0)
            return np.vstack([guide, values if tail is None else values[terms:]])

        value = with_guide(problems.value, mix.take(problems.owner, axis=1))
        problems = replace(problems, constant=with_guide(problems.constant, mix), value=value)
        return problems, problems.best_leaves()

    def is_open(self, bounds: Array, with_allowance: bool = True) -> Array:
        """Bool [nodes]: the upper `bounds` [objectives, nodes] do not rule the target out."""
        if not self.objectives.is_mixed:
            is_open = bounds >= -self.allowance if with_allowance else bounds >= _ZERO
            return np.asarray(is_open[0] if len(is_open) == 1 else is_open.all(axis=0))
        least = self._least_terms(bounds) - with_allowance * self.objectives.unit * self.allowance
        return ~(self.objectives.kind.slack(least, self.decision) > 0)

    def _least_terms(self, bounds: Array) -> Array:
        """[terms, nodes]: a lower bound on each term of the rule, in exact arithmetic."""
        objectives = self.objectives
        if (tail := objectives.tail) is None:
            return np.asarray(bounds[-len(self.allowance) :] * -objectives.unit)
        sums = bounds[-2 * len(tail.rounding) :].T * objectives.unit + objectives.error
        below, above = np.split(sums, 2, axis=1)
        least, most = tail.bounds(-below, above)
        higher, lower = self.higher[: len(self.allowance)], self.lower[: len(self.allowance)]
        weights = objectives.matrix.T[higher] - objectives.matrix.T[lower]
        with np.errstate(invalid="ignore"):  # What is not finite rules nothing out.
            terms = (weights * np.where(weights > 0, least, most)).sum(axis=2, where=weights != 0)
        return np.asarray(terms + objectives.offset[higher] - objectives.offset[lower])
