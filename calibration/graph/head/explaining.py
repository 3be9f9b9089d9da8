"""Testing whether a decision rule explains a model's outputs, and inferring rules that might."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from calibration.graph.head.outputs import ClassLabels
from calibration.graph.head.probing import Probes
from calibration.graph.links import expit, logit, softmax
from guard.bundle.decision import DecisionRule
from guard.detection.verdicts import logit_margin
from guard.tensors import Array

_MAX_BANDS = 16
_ROUNDOFF = 2.0**-23  # Of a probability.
_STEEPEST = 0.01
_MANY_VALUES = 20  # An output with more, which follows a score, is that score in other units.
_FINE_STEP = 0.5  # Of a binary logit. Wider steps are bands, however many there are.
_SATURATED = 8  # Past this logit, the steps of a clipped probability crowd together.
_MAX_COLUMNS = 64
_MAX_BRACKET = 10  # Times the tolerance. A cut-off is known once it lies between logits this close.


class Evidence:
    """A model's logits and outputs at some points, against which decision rules are tested.

    `tolerance` has, for each point, the gap between logits below which rounding may decide.
    """

    def __init__(self, probes: Probes, tolerance: Array, exact_ties: int = 0) -> None:
        self._probes, self._logits = probes, probes.logits
        self._tolerance = tolerance
        self._exact_ties = exact_ties  # At this many first points, a tie is not rounding.

    def clear(self, rule: DecisionRule) -> Array:
        """A mask of the points whose decision is not a matter of rounding."""
        gap = logit_margin(replace(rule, flips=()).decision_scores(self._logits))
        # Votes do tie, with each other and with a cut-off, and then the model's side must be ours.
        is_tie = (gap == 0) & (rule.link == "votes") & (np.arange(len(gap)) < self._exact_ties)
        return np.asarray((gap > self._tolerance) | is_tie)

    def unexplained(self, labels: Collection[str], rule: DecisionRule) -> list[str]:
        """The `labels` that are no function of the rule's decision.

        If each is one, but together they do not determine the decision, all of them are returned.
        """
        decisions = _codes(rule.decide(self._logits))[clear := self.clear(rule)]
        codes = {name: self._codes(name)[clear] for name in labels}
        if found := [name for name in labels if not _is_function(decisions, codes[name])]:
            return found
        joint = _codes(np.transpose(list(codes.values()))) if codes else decisions
        return [] if _is_function(joint, decisions) else list(labels)

    def follows(self, name: str, rule: DecisionRule) -> bool:
        """Whether a tensor is a function of the decision."""
        clear = self.clear(rule)
        return _is_function(_codes(rule.decide(self._logits))[clear], self._codes(name)[clear])

    def changes(self, name: str) -> bool:
        """Whether a tensor takes more than one value over the points."""
        return len(np.unique(self._codes(name))) > 1

    def outliers(self, name: str, rule: DecisionRule) -> Array:
        """A mask of the points where a tensor differs from its usual value for their decision."""
        decisions, clear = _codes(rule.decide(self._logits)), self.clear(rule)
        pairs = list(zip(decisions.tolist(), self._codes(name).tolist(), strict=True))
        usual = dict(pair for pair, _ in Counter(compress(pairs, clear)).most_common()[::-1])
        return np.asarray(clear & [usual.get(decision) != code for decision, code in pairs])

    def follows_order(self, name: str, count: int) -> bool:
        """Whether a tensor is a function of the `count` highest classes, in their order."""
        gaps = np.diff(np.sort(self._logits)[:, -count - 1 :])
        clear = (gaps > self._tolerance[:, None]).all(axis=1)
        order = _codes(np.argsort(-self._logits)[:, :count])
        return _is_function(order[clear], self._codes(name)[clear])

    def is_score(self, name: str, in_steps: bool = False) -> bool:
        """Whether a tensor is the scores in other units, some of them, or the top ones.

        With `in_steps`, they may be rounded, but only finely.
        """
        given = self._probes.values[name]
        if given[0].dtype.kind not in "fiu" or len({each.shape for each in given}) > 1:
            return False
        values = np.array(given, np.float64).reshape(len(given), -1)
        if in_steps and not self._has_fine_steps(values):
            return False
        usable = np.isfinite(values).all(axis=1)
        values, logits = values[usable], self._logits[usable].astype(np.float64)
        if values.shape == logits.shape:  # The highest class has the highest, or else the lowest.
            clear = self.clear(DecisionRule())[usable]
            at_the_top = values[np.arange(len(values)), logits.argmax(axis=1)][clear]
            return any((at_the_top == end(values[clear], 1)).all() for end in (np.max, np.min))
        scales = (logits, softmax(logits))
        some = [part[:, :_MAX_COLUMNS] for each in scales for part in (each, -np.sort(-each))]
        # A runtime's sigmoid wavers in its last digit, which at an edge is a whole step.
        step = np.diff(np.unique(values)).min(initial=np.inf) if in_steps else 0
        return values.shape[1] <= _MAX_COLUMNS and all(
            any(_is_monotone(each, own, step) for each in np.hstack(some).T) for own in values.T
        )

    def class_labels(self, labels: Collection[str], rule: DecisionRule) -> ClassLabels | None:
        """The name of each class in a label output, or None unless every class was seen."""
        decisions = rule.decide(self._logits)[clear := self.clear(rule)]
        seen, first = np.unique(decisions, return_index=True)
        if decisions.ndim > 1 or seen[seen >= 0].size != self._logits.shape[1]:
            return None
        for name in labels:
            values = [self._probes.values[name][n] for n in np.flatnonzero(clear)[first[seen >= 0]]]
            if all(each.size == 1 for each in values) and self.follows(name, rule):
                called = [each.item() for each in values]
                if len(set(called)) == len(called):
                    are_whole = all(not isinstance(n, str) and n % 1 == 0 for n in called)
                    return tuple(map(int, called)) if are_whole else tuple(map(str, called))
        return None

    def suggested(self, labels: Collection[str], usual: DecisionRule) -> Iterator[DecisionRule]:
        """Yield variants of the `usual` rule whose boundaries lie where the `labels` change."""
        if usual.link == "none":
            return
        changes = []
        for edge in map(list, self._probes.edges):
            first, second = (self._logits[n].astype(np.float64) for n in edge)
            if np.abs(first - second).max() <= _MAX_BRACKET * self._tolerance[edge[0]]:
                sides = [[self._probes.values[name][n] for n in edge] for name in labels]
                changes += [(edge, a, b) for a, b in sides if not np.array_equal(a, b)]
        scores = self._logits.astype(np.float64)
        if usual.cutoffs:  # Each label has one of its own.
            found = {}
            for edge, before, after in changes:
                for label in (
                    np.flatnonzero(before != after) if before.size == len(scores.T) else ()
                ):
                    found[int(label)] = _cutoff(scores[edge, label], usual)
            cutoffs = tuple(found.get(label, 0.5) for label in range(scores.shape[1]))
            if all(0 < each < 1 for each in cutoffs):
                yield replace(usual, cutoffs=cutoffs[:1] if len(set(cutoffs)) == 1 else cutoffs)
            return
        is_votes = usual.link == "votes"
        top = scores.max(axis=1) if is_votes else logit(softmax(scores).max(axis=1))
        within = [edge for edge, *_ in changes if np.ptp(scores[edge].argmax(axis=1)) == 0]
        for least in self._cutoffs(top, within, usual)[:1]:
            yield replace(usual, min_confidence=least)
        if scores.shape[1] == 2:
            odds = scores[:, 1] - (scores[:, 0] if usual.link == "softmax" else 0)
            if (
                0
                < len(cutoffs := self._cutoffs(odds, [e for e, *_ in changes], usual))
                < _MAX_BANDS
            ):
                yield replace(usual, cutoffs=cutoffs)

    def _has_fine_steps(self, values: Array) -> bool:
        """Whether `values` [points, columns] are a finely rounded score, and not a few bands."""
        if len(np.unique(values)) <= _MANY_VALUES:
            return False
        if self._logits.shape[1] > 2:
            return True
        order = (odds := self._logits[:, -1] - self._logits[:, 0]).argsort()
        order = order[np.abs(odds[order]) < _SATURATED]
        before = np.flatnonzero(np.diff(values[order], axis=0).any(axis=1))
        return bool((odds[order[before[1:] + 1]] - odds[order[before[:-1]]] < _FINE_STEP).any())

    def _cutoffs(
        self, levels: Array, edges: list[list[int]], rule: DecisionRule
    ) -> tuple[float, ...]:
        """The distinct probabilities at which these edges lie, in ascending order."""
        found: list[float] = []
        last = -np.inf
        edges = [edge for edge in edges if np.isfinite(levels[edge]).all()]
        for edge in sorted(edges, key=lambda edge: levels[edge].min()):
            if levels[edge].min() - last > self._tolerance[edge[0]]:
                found.append(_cutoff(levels[edge], rule))
            last = levels[edge].min()
        return tuple(each for each in found if 0 < each < 1)

    def _codes(self, name: str) -> Array:
        """A number for each point, which is the same where the tensor `name` has the same value."""
        known: dict[str, int] = {}
        values = self._probes.values[name]
        return np.array([known.setdefault(str(each.tolist()), len(known)) for each in values])


def _cutoff(levels: Array, rule: DecisionRule) -> float:
    """The probability between two levels that has the fewest digits."""
    if rule.link == "votes":  # The last vote that does not exceed it.
        return float(str(np.float32(levels.min())))
    middle = float(expit(levels.mean()))
    slack = _ROUNDOFF / max(middle * (1 - middle), _STEEPEST)
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    low, high = levels.min() - slack, levels.max() + slack
    return next((each for each in rounded if low <= logit(np.array(each)) <= high), middle)


def _codes(values: Array) -> Array:
    """A number for each distinct row."""
    return np.unique(values, axis=0, return_inverse=True)[1].ravel()


def _is_function(given: Array, result: Array) -> bool:
    return len(set(zip(given.tolist(), result.tolist(), strict=True))) == len(set(given.tolist()))


def _is_monotone(score: Array, values: Array, step: float) -> bool:
    """Whether `values` only rise with `score`, or only fall, but for rounding and a `step`."""
    ordered = values[score.argsort()]
    slack = step + 1e-3 * np.abs(ordered) + 1e-5 * min(1, np.abs(values).max())
    return any(
        (np.maximum.accumulate(way * ordered) - way * ordered <= slack).all() for way in (1, -1)
    )
