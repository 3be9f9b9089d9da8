"""The decision rule: from a model's logits to what is acted on, and which changes of that count."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from guard.bundle.decision_kinds import (
    ABSTAIN,
    Bands,
    Highest,
    Kind,
    Labels,
    MinConfidence,
    MinVotes,
    TopK,
    log_odds_error,
    nearest_rivals,
)
from guard.tensors import Array

EXEMPT = float(np.finfo(np.float32).max)  # The served margin of a row from which no flip counts.
ABSTAIN_NAME = "no class"
_OFFSET_ERROR = 2.0**-21  # Relative to the largest offset, for each that float32 has added up.

# How a probability follows from the logits: by the softmax of two, by the sigmoid of one, as they
# are, or not at all.
Link: TypeAlias = Literal["softmax", "sigmoid", "votes", "none"]


@dataclass(frozen=True)
class DecisionRule:
    """A decision rule as a bundle stores it. The default is the highest class.

    `logits` are [rows, classes]. The arithmetic of each rule is in its `kind`, and
    decision_kinds.py defines scores, rivals and gaps.
    """

    # On the probability of class 1, rising. With `multi_label`, one for all labels or one for each.
    cutoffs: tuple[float, ...] = ()
    multi_label: bool = False
    flips: tuple[tuple[int, int], ...] = ()  # If any, only these changes (from, to) count.
    link: Link = "softmax"
    top_k: int = 1  # The decision is the set of this many highest classes.
    min_confidence: float | None = None  # Unless the highest probability exceeds it, `ABSTAIN`.

    def __post_init__(self) -> None:
        if not all(0 < cutoff < 1 for cutoff in self.cutoffs):
            raise ValueError("a cut-off is outside (0, 1)")
        if self.multi_label and (self.flips or not self.cutoffs):
            raise ValueError("labels go with cut-offs, and with no flips")
        if self.top_k < 1:
            raise ValueError("top_k is below 1")
        if self.top_k > 1 and (self.cutoffs or self.flips or self.min_confidence is not None):
            raise ValueError("top_k goes with no cut-offs, labels, flips or min_confidence")
        if self.min_confidence is not None:
            if not 0 < self.min_confidence < 1:
                raise ValueError("min_confidence is outside (0, 1)")
            if self.cutoffs or self.flips:
                raise ValueError("min_confidence goes with no cut-offs, labels or flips")
            if self.link == "none":
                raise ValueError("min_confidence needs probabilities, and the scores are none")

    @cached_property
    def kind(self) -> Kind:
        if self.top_k > 1:
            return TopK(self.top_k)
        if self.min_confidence is not None:
            return (MinVotes if self.link == "votes" else MinConfidence)(self.min_confidence)
        if not self.cutoffs:
            return Highest(self.flips)
        cutoffs = np.array(self.cutoffs)
        levels = cutoffs if self.link == "votes" else np.log(cutoffs / (1 - cutoffs))
        if self.multi_label:
            return Labels(levels.astype(np.float32))
        return Bands(levels.astype(np.float32), self.link == "softmax", self.flips)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the rule is just the highest class, which needs no `np.errstate`."""
        return type(self.kind) is Highest and not self.flips

    def fits(self, classes: int) -> bool:
        """Whether the rule can be applied to a model with this many classes."""
        ends = [number for flip in self.flips for number in flip]
        return self.kind.fits(classes) and all(0 <= n < self.decisions(classes) for n in ends)

    def decisions(self, classes: int) -> int:
        """How many classes, bands or labels there are to name. Abstaining is not among them."""
        return self.kind.decisions(classes)

    def shape(self, classes: int) -> tuple[int, ...]:
        """The shape of one row's decision."""
        return self.kind.shape(classes)

    def decide(self, logits: Array) -> Array:
        """Each row's decision, as int64: [rows], [rows, top_k] of classes, or [rows, labels]."""
        if self._is_plain:
            return self.kind.decide(logits)
        with np.errstate(all="ignore"):
            return self.kind.decide(logits).astype(np.int64, copy=False)

    def scores(self, logits: Array) -> Array:
        """The scores [rows, width] that gaps are made of, which are affine in the logits."""
        return self.kind.scores(logits)

    def affine(self, classes: int) -> tuple[Array, Array]:
        """The matrix and the offset that take logits to scores."""
        offset = self.scores(np.zeros((1, classes), np.float32))
        return (self.scores(np.eye(classes, dtype=np.float32)) - offset).round(), offset

    def decision_scores(self, logits: Array) -> Array:
        """The scores that scorers read, in which any rule looks like "the highest class".

        The highest one stands for the decision, and the next for the nearest change that counts.
        """
        if self._is_plain:
            return logits
        with np.errstate(all="ignore"):
            return self.kind.decision_scores(logits)

    def most_rivals(self, classes: int) -> int:
        """The most changes that count for any row."""
        if self.flips:
            return max(Counter(source for source, _ in self.flips).values())
        scores = self.scores(np.zeros((1, classes), np.float32))
        return int(np.isfinite(self.kind.gaps(self.kind.origin(scores), scores)).sum())

    def nearest_gaps(self, logits: Array, count: int) -> tuple[Array, Array]:
        """The least gaps [rows, count], and their gradients by the logits [rows, count, classes].

        An exempt row has its gaps to the changes that do not count.
        """
        scores = self.scores(logits)
        origin = self.kind.origin(scores)
        if self.flips:
            origin = np.where(origin.any(axis=1, keepdims=True), origin, Highest().origin(scores))
        gaps = self.kind.gaps(origin, scores)
        rivals = nearest_rivals(gaps, count)
        each = np.arange(len(scores)).repeat(count)
        weights = self.kind.weights(origin[each], rivals.ravel(), scores[each])
        if not self.kind.scores_are_logits:
            weights = weights @ self.affine(logits.shape[1])[0].T
        return np.take_along_axis(gaps, rivals, axis=1), weights.reshape(*rivals.shape, -1)

    def rivals(self, logits: Array) -> Array:
        """Each row's nearest other decision among those that count, in the form of `decide`."""
        with np.errstate(all="ignore"):
            scores = self.scores(logits)
            origin = self.kind.origin(scores)
            rival = nearest_rivals(self.kind.gaps(origin, scores), 1)[:, 0]
        return self.kind.decision_of(origin, rival).astype(np.int64)

    def cutoff_distance(self, logits: Array) -> Array:
        """[rows]: how far a probability is from the nearest cut-off. The rule must have some."""
        values = logits.astype(np.float64)
        if not self.multi_label:
            values = values[:, 1:] - (values[:, :1] if self.link == "softmax" else 0)
        probabilities = values if self.link == "votes" else np.exp(-np.logaddexp(0, -values))
        return np.asarray(np.abs(probabilities - np.array(self.cutoffs)).min(axis=1))

    def rounding(self, classes: int) -> float:
        """How far a difference of served scores may be from that of exact ones."""
        offset = self.scores(np.zeros((1, classes), np.float32))
        error = _OFFSET_ERROR * offset.size * float(np.abs(offset).max())
        return error + (log_odds_error(self.cutoffs or (0.5,)) if self.link == "sigmoid" else 0)

    def exempt(self, decision: Array) -> Array:
        """Bool [rows]: under `flips`, no change from the row's decision counts."""
        exempt = np.full(len(decision), bool(self.flips))
        for source in {source for source, _ in self.flips}:
            exempt &= decision != source
        return exempt

    def flipped(self, before: Array, after: Array) -> Array:
        """Bool [rows]: the decision changed in a way that counts."""
        changed: Array = (before != after).reshape(len(before), -1).any(axis=1)
        if self.flips:
            changed &= np.any([(before == a) & (after == b) for a, b in self.flips], axis=0)
        return changed

    def right(self, decision: Array, labels: Array) -> Array:
        """Bool [rows]: the decision is the row's label, or holds it under `top_k`."""
        return self.kind.right(decision, labels)

    def members(self, decision: Array) -> tuple[Array, Array]:
        """Pairs of a row and a class, band or label in its decision. An abstention has none."""
        return self.kind.members(decision)

    def describe(self, names: Sequence[str] | None) -> str | None:
        """What the prediction is, to end a sentence. None for the highest class."""
        cutoffs = ", ".join(f"{cutoff:.4g}" for cutoff in self.cutoffs)
        if self.top_k > 1:
            return f"the set of the {self.top_k} highest classes"
        if self.min_confidence is not None:
            return (
                f"the highest class where its probability exceeds {self.min_confidence:.4g}, "
                f"and otherwise {ABSTAIN} ({ABSTAIN_NAME})"
            )
        if self.multi_label:
            return f"the set of labels whose probability exceeds {cutoffs}"
        if self.cutoffs[1:]:
            return f"how many of the cut-offs {cutoffs} the probability exceeds"
        return f"{self.name(1, names)} where its probability exceeds {cutoffs}" if cutoffs else None

    def name(self, decision: int | list[int], names: Sequence[str] | None) -> str:
        """One row's decision in words, or else one class, band or label."""
        if isinstance(decision, list):
            _, numbers = self.members(np.array([decision]))
            return " + ".join(self.name(n, names) for n in numbers.tolist()) or "no label"
        if decision == ABSTAIN:
            return ABSTAIN_NAME
        return f"{self.kind.noun} {decision}" if names is None else names[decision]
