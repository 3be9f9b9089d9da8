"""The decision rule: from a model's logits to what is acted on, and which changes of that count."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from guard.tensors import Array

EXEMPT = float(np.finfo(np.float32).max)  # The served margin of a row from which no flip counts.

# How a probability follows from the logits: by the softmax of two, by the sigmoid of one, as they
# are, or not at all.
Link: TypeAlias = Literal["softmax", "sigmoid", "votes", "none"]


@dataclass(frozen=True)
class DecisionRule:
    """By default the highest class, where every change counts. `logits` are [rows, classes]."""

    # On the probability of class 1, rising. With `multi_label`, one for all labels or one for each.
    cutoffs: tuple[float, ...] = ()
    multi_label: bool = False
    flips: tuple[tuple[int, int], ...] = ()  # From one decision to another.
    link: Link = "softmax"

    def __post_init__(self) -> None:
        if not all(0 < cutoff < 1 for cutoff in self.cutoffs):
            raise ValueError("a cut-off is outside (0, 1)")
        if self.multi_label and (self.flips or not self.cutoffs):
            raise ValueError("labels go with cut-offs, and with no flips")

    def decisions(self, classes: int) -> int:
        """How many there are to choose from, or how many labels."""
        return len(self.cutoffs) + 1 if self.cutoffs and not self.multi_label else classes

    def width(self, classes: int) -> int:
        """Of the scores."""
        return self.decisions(classes) + self.multi_label

    def decide(self, logits: Array) -> Array:
        """Int64 [rows], or [rows, labels] of 0 and 1."""
        decision: Array
        if not self.cutoffs:
            decision = logits.argmax(axis=1)
        elif self.multi_label:
            decision = self._excess(logits) > 0
        else:
            decision = (self._excess(logits) > 0).sum(axis=1)
        return decision.astype(np.int64, copy=False)

    def scores(self, logits: Array) -> Array:
        """[rows, width], affine in the logits. The decision is the highest.

        With `multi_label` the first is 0, and a label is on where its score is above that.
        """
        if not self.cutoffs:
            return logits
        excess = self._excess(logits)
        steps = excess if self.multi_label else excess.cumsum(axis=1)
        return np.hstack([np.zeros((len(logits), 1), np.float32), steps])

    def affine(self, classes: int) -> tuple[Array, Array]:
        """The matrix and the offset that take logits to scores."""
        offset = self.scores(np.zeros((1, classes), np.float32))
        return (self.scores(np.eye(classes, dtype=np.float32)) - offset).round(), offset

    def decision_scores(self, logits: Array) -> Array:
        """What scorers read: the top one is the decision, and the next is a change that counts."""
        scores = self.scores(logits)
        if self.multi_label:
            return -np.abs(scores)
        if not self.flips:
            return scores
        targets = self.targets(self.decide(logits), scores.shape[1])
        top = scores.max(axis=1, keepdims=True)
        lowest = np.where(targets, scores, top).min(axis=1, keepdims=True)
        stays = targets | (np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None])
        return np.where(stays, scores, np.minimum(scores, 2 * lowest - top))

    def targets(self, decision: Array, width: int) -> Array:
        """[rows, width]: the decisions to which a change counts. Not for `multi_label`."""
        if not self.flips:
            others: Array = np.arange(width) != decision[:, None]
            return others
        targets = np.zeros((len(decision), width), bool)
        for source, target in self.flips:
            targets[:, target] |= decision == source
        return targets

    def exempt(self, decision: Array) -> Array:
        """The rows from whose decision no change counts."""
        if not self.flips:
            return np.zeros(len(decision), bool)
        return ~np.isin(decision, [source for source, _ in self.flips])

    def flipped(self, before: Array, after: Array) -> Array:
        """The rows whose decision changed in a way that counts."""
        changed: Array = (before != after).reshape(len(before), -1).any(axis=1)
        if self.flips:
            changed &= np.any([(before == a) & (after == b) for a, b in self.flips], axis=0)
        return changed

    def _excess(self, logits: Array) -> Array:
        """By how much each cut-off is exceeded, in the units of the logits."""
        cutoffs = np.array(self.cutoffs)
        levels = cutoffs if self.link == "votes" else np.log(cutoffs / (1 - cutoffs))
        if not self.multi_label:
            logits = logits[:, 1:] - logits[:, :1] if self.link == "softmax" else logits[:, 1:]
        excess: Array = logits - levels.astype(np.float32)
        return excess
