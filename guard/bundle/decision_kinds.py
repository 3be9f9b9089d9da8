"""The kinds of decision rule, one class each: how it decides, and how far another decision is.

Logits are [rows, classes], and a rule's scores [rows, width] are affine in them. A rival is one way
to change a row's decision, and its gap is a function of the scores that is negative only once the
decision has changed. Attacks follow the gaps, scorers estimate how far they are from closing, and
proofs bound the differences of scores that the rule's `Specification` lists.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from guard.tensors import Array, softmax

ABSTAIN = -1  # The decision of a row whose highest class is not probable enough.
SIGMOID_ERROR = 2.0**-20  # A probability's error, where the served logit may be derived from one.
_EVEN_SHARE = 0.02  # The part of the other classes' probability that is split evenly.

Flips = tuple[tuple[int, int], ...]


class Specification(NamedTuple):
    """The changes of some rows' decisions that a proof must rule out.

    Each change has terms, `scores[higher] - scores[lower]`. The rule's `slack` says whether lower
    bounds on them rule the change out.
    """

    row: Array  # [changes], sorted.
    higher: Array  # [terms, changes]
    lower: Array


class Kind(ABC):
    """The interface of a kind of decision rule.

    An `origin` encodes the decisions of the unchanged rows, in whatever form the rule's gaps need.
    """

    noun = "class"  # What the numbers in a decision count.
    scores_are_logits = True
    takes_highest = False  # The decision is the place of the highest score.
    is_curved = False  # Its gaps are not piecewise linear in the scores.
    _first_class = 0  # The rival that stands for class 0.

    @abstractmethod
    def decide(self, logits: Array) -> Array:
        """Each row's decision, as integers [rows, *shape]."""

    @abstractmethod
    def decision_scores(self, logits: Array) -> Array:
        """The scores that scorers read: the highest is the decision, and others trail by a gap."""

    @abstractmethod
    def origin(self, scores: Array) -> Array:
        """The `origin` of unchanged rows that have these scores."""

    @abstractmethod
    def gaps(self, origin: Array, scores: Array) -> Array:
        """The gap to each rival, [rows, rivals]. It is infinite for a change that does not count.

        An `origin` of one row broadcasts.
        """

    @abstractmethod
    def weights(self, origin: Array, rival: Array, scores: Array) -> Array:
        """[rows, width]: the gradient of one rival's gap for each row, at these scores."""

    @abstractmethod
    def specification(self, decision: Array, width: int) -> Specification:
        """What must be ruled out for these decisions to stand."""

    def fits(self, classes: int) -> bool:
        return True

    def decisions(self, classes: int) -> int:
        """How many classes, bands or labels a decision is made of."""
        return classes

    def shape(self, classes: int) -> tuple[int, ...]:
        """The shape of one row's decision."""
        return ()

    def members(self, decision: Array) -> tuple[Array, Array]:
        """Pairs of a row and a class, band or label in its decision. A negative one is none."""
        flat = decision.reshape(len(decision), math.prod(decision.shape[1:]))
        row, place = np.nonzero(flat >= 0)
        return row, flat[row, place]

    def right(self, decision: Array, labels: Array) -> Array:
        """The rows whose decision agrees with their label."""
        return np.asarray((decision == labels).reshape(len(labels), -1).all(axis=1))

    def scores(self, logits: Array) -> Array:
        return logits

    def lead(self, origin: Array, scores: Array) -> Array:
        """[rows]: the least gap. Below zero, the decision has changed."""
        return np.asarray(self.gaps(origin, scores).min(axis=1))

    def column(self, origin: Array, rival: Array) -> Array:
        """[rows]: the decision score that shows each rival's gap, or -1 where none does."""
        return rival

    def decision_of(self, origin: Array, rival: Array) -> Array:
        """Each row's decision once its gap to one rival has closed."""
        return rival - self._first_class

    def rivals_of(self, origin: Array, number: int) -> Array:
        """For one row's origin: the rivals that bring a class, band or label in or out."""
        return np.array([number + self._first_class])

    def slack(self, least: Array, decision: Array) -> Array:
        """[changes]: positive where lower bounds [terms, changes] rule the change out.

        `decision` is that of each change's row, or one for all. One positive term is enough, unless
        the rule is curved.
        """
        return np.asarray(least.max(axis=0))

    def emphasis(self, least: Array, decision: Array) -> Array:
        """[terms, changes]: the gradient of the slack, which sums to 1 over the terms."""
        return _one_hot(least.argmax(axis=0), len(least)).T

    def conditions(self, least: Array, decision: Array) -> tuple[Array, Array]:
        """Linear conditions that together rule out one change, chosen near its bounds `least`.

        `least` is [terms, 1]. The conditions are `mix.T @ terms > level`, for the mix [terms,
        conditions] and the levels that are returned.
        """
        return self.emphasis(least, decision), np.zeros(1)


class Highest(Kind):
    """The class with the highest score. With `flips`, only those changes count.

    A rival is a target class, and its gap is the highest score that is no target, minus its own.
    The origin marks the targets.
    """

    takes_highest = True

    def __init__(self, flips: Flips = ()) -> None:
        self._flips = flips

    def decide(self, logits: Array) -> Array:
        decision: Array = logits.argmax(1)
        return decision

    def decision_scores(self, logits: Array) -> Array:
        scores = self.scores(logits)
        if not self._flips:
            return scores
        targets = self._targets(self.decide(logits), scores.shape[1])
        top = scores.max(axis=1, keepdims=True)
        lowest = np.where(targets, scores, top).min(axis=1, keepdims=True)
        stays = targets | (np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None])
        return np.where(stays, scores, np.minimum(scores, 2 * lowest - top))

    def origin(self, scores: Array) -> Array:
        return self._targets(scores.argmax(axis=1), scores.shape[1])

    def gaps(self, origin: Array, scores: Array) -> Array:
        held = np.where(origin, -np.inf, scores).max(axis=1, keepdims=True)
        return np.where(origin, held - scores, np.inf)

    def weights(self, origin: Array, rival: Array, scores: Array) -> Array:
        held = np.where(origin, -np.inf, scores) if self._flips else ~origin
        return _difference(held.argmax(axis=1), rival, origin.shape[1])

    def specification(self, decision: Array, width: int) -> Specification:
        own = decision + self._first_class
        targets = self._targets(own, width)
        row, target = np.nonzero(targets)
        if not self._flips:
            return Specification(row, own[row][None], target[None])
        # Any class that is no target can keep one from winning. The row's own comes first.
        others = (own[row] + np.arange(width)[:, None]) % width
        is_target = targets[row, others]
        terms = (~is_target).sum(axis=0).max(initial=1)
        order = is_target.argsort(axis=0, kind="stable")[:terms]
        higher = np.take_along_axis(np.where(is_target, own[row], others), order, axis=0)
        return Specification(row, higher, np.broadcast_to(target, higher.shape))

    def _targets(self, own: Array, width: int) -> Array:
        if not self._flips:
            return np.asarray(np.arange(width) != own[:, None])
        targets = np.zeros((len(own), width), bool)
        for source, target in self._flips:
            targets[:, target] |= own == source
        return targets


class Bands(Highest):
    """Cut-offs: the decision is how many of some rising levels class 1 exceeds.

    The scores are built so that the decided band has the highest.
    """

    scores_are_logits = False

    def __init__(self, levels: Array, against_class_0: bool, flips: Flips) -> None:
        super().__init__(flips)
        self._levels = levels
        self._against_class_0 = against_class_0
        self.noun = "band" if len(levels) > 1 else "class"

    def fits(self, classes: int) -> bool:
        return classes == 2

    def decisions(self, classes: int) -> int:
        return len(self._levels) + 1

    def decide(self, logits: Array) -> Array:
        return np.asarray(np.add.reduce(self._excess(logits) > 0, axis=1))

    def scores(self, logits: Array) -> Array:
        return _after(0, self._excess(logits).cumsum(axis=1))

    def _excess(self, logits: Array) -> Array:
        value = logits[:, 1:] - logits[:, :1] if self._against_class_0 else logits[:, 1:]
        return np.asarray(value - self._levels)


class Labels(Kind):
    """Multi-label: the decision is [rows, labels], with 1 where a logit exceeds its level.

    The first score is 0, and each other is a label's excess. A rival is a label, and the origin has
    the sign that makes its score a gap.
    """

    noun = "label"
    scores_are_logits = False
    _first_class = 1

    def __init__(self, levels: Array) -> None:
        self._levels = levels

    def fits(self, classes: int) -> bool:
        return len(self._levels) in (1, classes)

    def shape(self, classes: int) -> tuple[int, ...]:
        return (classes,)

    def members(self, decision: Array) -> tuple[Array, Array]:
        row, label = np.nonzero(decision > 0)
        return row, label

    def decide(self, logits: Array) -> Array:
        return np.asarray(logits - self._levels > 0)

    def scores(self, logits: Array) -> Array:
        return _after(0, logits - self._levels)

    def decision_scores(self, logits: Array) -> Array:
        return np.asarray(-np.abs(self.scores(logits)))

    def origin(self, scores: Array) -> Array:
        return np.where(scores > 0, np.float32(1), np.float32(-1))

    def gaps(self, origin: Array, scores: Array) -> Array:
        return _after(np.inf, (origin * scores)[:, 1:])

    def weights(self, origin: Array, rival: Array, scores: Array) -> Array:
        return np.asarray(origin * _one_hot(rival, origin.shape[1]))

    def decision_of(self, origin: Array, rival: Array) -> Array:
        return np.asarray((origin > 0) != (_one_hot(rival, origin.shape[1]) > 0))[:, 1:]

    def specification(self, decision: Array, width: int) -> Specification:
        row, label = np.indices(decision.shape).reshape(2, -1)
        is_on = decision.ravel()
        return Specification(row, ((label + 1) * is_on)[None], ((label + 1) * (1 - is_on))[None])


class TopK(Kind):
    """The set of the k highest classes: [rows, k], ascending. A tie goes to the lower number.

    A rival is a pair of a member and an outsider, since the nearest pair need not be the one with
    the closest scores. The origin lists the classes from the highest down.
    """

    def __init__(self, k: int) -> None:
        self._k = k

    def fits(self, classes: int) -> bool:
        return self._k < classes

    def shape(self, classes: int) -> tuple[int, ...]:
        return (self._k,)

    def right(self, decision: Array, labels: Array) -> Array:
        return np.asarray((decision == labels[:, None]).any(axis=1))

    def decide(self, logits: Array) -> Array:
        return np.sort(self.origin(logits)[:, : self._k], axis=1)

    def decision_scores(self, logits: Array) -> Array:
        """Minus each class's gap, and 0 for the last member.

        An outsider's gap is to the last member, and another member's is to the first outsider.
        """
        order = self.origin(logits)
        last, first = np.take_along_axis(logits, order[:, self._k - 1 : self._k + 1], axis=1).T
        scores = np.where(logits > first[:, None], first[:, None] - logits, logits - last[:, None])
        scores[np.arange(len(order)), order[:, self._k - 1]] = 0
        return np.asarray(scores)

    def origin(self, scores: Array) -> Array:
        return np.asarray((-scores).argsort(axis=1, kind="stable"))

    def gaps(self, origin: Array, scores: Array) -> Array:
        members, outsiders = np.hsplit(np.take_along_axis(scores, origin, axis=1), [self._k])
        gaps: Array = members[:, :, None] - outsiders[:, None]
        return gaps.reshape(len(gaps), self._k * outsiders.shape[1])

    def decision_of(self, origin: Array, rival: Array) -> Array:
        rows, members = np.arange(len(origin)), origin[:, : self._k].copy()
        member, outsider = np.divmod(rival, origin.shape[1] - self._k)
        members[rows, member] = origin[rows, self._k + outsider]
        return np.sort(members, axis=1)

    def lead(self, origin: Array, scores: Array) -> Array:
        members, outsiders = np.hsplit(np.take_along_axis(scores, origin, axis=1), [self._k])
        return np.asarray(members.min(axis=1) - outsiders.max(axis=1))

    def weights(self, origin: Array, rival: Array, scores: Array) -> Array:
        return _difference(*self._pair(origin, rival), origin.shape[1])

    def column(self, origin: Array, rival: Array) -> Array:
        member, outsider = self._pair(origin, rival)
        otherwise = np.where(outsider == origin[:, self._k], member, -1)
        return np.where(member == origin[:, self._k - 1], outsider, otherwise)

    def rivals_of(self, origin: Array, number: int) -> Array:
        members, outsiders = np.split(origin == number, [self._k])
        return np.flatnonzero(members[:, None] | outsiders)

    def specification(self, decision: Array, width: int) -> Specification:
        is_outside = np.ones((len(decision), width), bool)
        np.put_along_axis(is_outside, decision, False, axis=1)
        row, outsider = (each.repeat(self._k) for each in np.nonzero(is_outside))
        return Specification(
            row, decision[row, np.arange(len(row)) % self._k][None], outsider[None]
        )

    def _pair(self, origin: Array, rival: Array) -> tuple[Array, Array]:
        member, outsider = np.divmod(rival, origin.shape[1] - self._k)
        rows = np.arange(len(origin))
        return origin[rows, member], origin[rows, self._k + outsider]


class MinVotes(Highest):
    """The highest class if its share of the votes exceeds a level, and otherwise `ABSTAIN`.

    The level is one more score. It comes first, so that it wins a tie.
    """

    scores_are_logits = False
    _first_class = 1

    def __init__(self, level: float) -> None:
        super().__init__()
        self._level = level

    def decide(self, logits: Array) -> Array:
        return np.asarray(self.scores(logits).argmax(axis=1) - 1)

    def scores(self, logits: Array) -> Array:
        return _after(self._level, logits.astype(np.float32, copy=False))


class MinConfidence(Kind):
    """The highest class if its softmax exceeds a probability, and otherwise `ABSTAIN`.

    Rival 0 is to abstain, and the classes follow. The origin is the decision. Gaps to and from
    abstaining are in log odds, which keep their slope where a probability saturates.
    """

    is_curved = True
    _first_class = 1

    def __init__(self, probability: float) -> None:
        self._level = math.log(probability / (1 - probability))
        self._error = log_odds_error((probability,))

    def decide(self, logits: Array) -> Array:
        top = logits.argmax(axis=1)
        return np.where(_log_odds(logits, top) > self._level, top, ABSTAIN)

    def decision_scores(self, logits: Array) -> Array:
        own = self.origin(logits)
        scores = np.minimum(-self.gaps(own, logits), 0)
        scores[np.arange(len(own)), own + 1] = 0
        return np.asarray(scores)

    def origin(self, scores: Array) -> Array:
        return self.decide(scores)

    def gaps(self, origin: Array, scores: Array) -> Array:
        own = np.broadcast_to(origin, len(scores))
        rows = np.arange(len(scores))
        excess = _all_log_odds(scores) - self._level
        # A class that comes within the level ends the decision alone, whatever the others do.
        to_classes = scores[rows, own, None] - scores - max(self._level, 0)
        gaps = np.hstack([excess[rows, own, None], np.where(own[:, None] < 0, -excess, to_classes)])
        gaps[rows, own + 1] = np.inf
        return np.asarray(gaps, scores.dtype)

    def weights(self, origin: Array, rival: Array, scores: Array) -> Array:
        abstains = origin == ABSTAIN
        subject = _one_hot(np.where(abstains, rival - 1, origin), scores.shape[1])
        others = softmax(np.where(subject > 0, -np.inf, scores), axis=1)
        faced = np.where(
            (abstains | (rival == 0))[:, None], others, _one_hot(rival - 1, len(scores.T))
        )
        return np.asarray(np.where(abstains[:, None], faced - subject, subject - faced))

    def specification(self, decision: Array, width: int) -> Specification:
        """One change for a row with a class, and one for each class where a row abstains."""
        abstains = decision == ABSTAIN
        row, subject = np.nonzero(abstains[:, None] | (np.arange(width) == decision[:, None]))
        others = (subject + np.arange(1, width)[:, None]) % width
        higher = np.where(abstains[row], others, subject)
        return Specification(row, higher, np.where(abstains[row], subject, others))

    def slack(self, least: Array, decision: Array) -> Array:
        stays_out = np.logaddexp.reduce(least, axis=0) + self._level - self._error
        stays_sure = -np.logaddexp.reduce(-least, axis=0) - self._level - self._error
        stays = np.minimum(stays_sure, least.min(axis=0))
        return np.asarray(np.where(decision == ABSTAIN, stays_out, stays))

    def emphasis(self, least: Array, decision: Array) -> Array:
        return softmax(np.where(decision == ABSTAIN, least, -least), axis=0)

    def conditions(self, least: Array, decision: Array) -> tuple[Array, Array]:
        shares = self.emphasis(least, decision)
        if decision[0] == ABSTAIN:  # Log-sum-exp is convex, so it lies above this tangent.
            entropy = -(shares * np.log(shares.clip(1e-300))).sum(axis=0)
            return shares, self._error - self._level - entropy
        # Each other class gets a share of the odds that are left, and must stay within it.
        shares = (1 - _EVEN_SHARE) * shares[:, 0] + _EVEN_SHARE / len(least)
        levels = np.maximum(self._level + self._error - np.log(shares), 0)
        unmet = ~(least[:, 0] > levels)
        return np.eye(len(least))[:, unmet], levels[unmet]


def nearest_rivals(gaps: Array, count: int) -> Array:
    """The rivals with the least gaps, [rows, count]. A row with fewer repeats its first."""
    order = np.fmax(gaps, -np.inf).argsort(axis=1, kind="stable")[:, :count]  # NaN comes first.
    return np.where(np.take_along_axis(gaps, order, axis=1) != np.inf, order, order[:, :1])


def log_odds_error(probabilities: tuple[float, ...]) -> float:
    """How far log odds may be off near these probabilities, if they were worked out from one."""
    values = np.array(probabilities)
    room = np.minimum(values, 1 - values) - SIGMOID_ERROR
    return float((2 * SIGMOID_ERROR / room.clip(1e-300)).sum())  # 2 / room bounds the slope.


def _log_odds(logits: Array, subject: Array) -> Array:
    """Float64 [rows]: the log odds of each row's `subject` class under the softmax."""
    rows = np.arange(len(logits))
    others = logits.astype(np.float64)
    others[rows, subject] = -np.inf
    with np.errstate(invalid="ignore"):  # What is not finite exceeds no level.
        return np.asarray(logits[rows, subject] - np.logaddexp.reduce(others, axis=1))


def _all_log_odds(logits: Array) -> Array:
    """Float64 [rows, classes]: the log odds of each class under the softmax."""
    rows, top = np.arange(len(logits)), logits.argmax(axis=1)
    shifted = logits.astype(np.float64) - logits[rows, top, None]
    odds = np.exp(shifted)
    # For any class but the top one, the others sum to 1 or more, so no digits are lost.
    log_odds: Array = shifted - np.log((odds.sum(axis=1, keepdims=True) - odds).clip(1))
    log_odds[rows, top] = _log_odds(logits, top)
    return log_odds


def _one_hot(place: Array, width: int) -> Array:
    return np.asarray(np.arange(width) == place[:, None], np.float32)


def _difference(higher: Array, lower: Array, width: int) -> Array:
    """[rows, width]: the weights of one score minus another."""
    weights, rows = np.zeros((len(lower), width), np.float32), np.arange(len(lower))
    weights[rows, higher] = 1
    weights[rows, lower] = -1
    return weights


def _after(first: float, columns: Array) -> Array:
    """`columns` with a column of the constant `first` before them."""
    both = np.empty((len(columns), 1 + columns.shape[1]), np.promote_types(columns.dtype, "f4"))
    both[:, 0] = np.float32(first)
    both[:, 1:] = columns
    return both
