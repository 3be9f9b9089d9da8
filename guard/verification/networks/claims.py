"""What must hold throughout a region for a decision to stand, as forms of the logits."""

from dataclasses import dataclass

import numpy as np

from guard.bundle.decision import DecisionRule
from guard.tensors import Array

_OFFSET_ERROR = 2.0**-21  # Of the largest, for each that float32 has added up.
SIGMOID_ERROR = 2.0**-20  # Of a probability, where the served logit may be worked out from one.


@dataclass(frozen=True)
class Claims:
    """Each says `weights · logits > level`. One that holds rules out the change it is against."""

    weights: Array  # [classes, claims]
    level: Array
    against: Array  # A decision, or a label.

    def __len__(self) -> int:
        return len(self.level)

    def __getitem__(self, index: Array | slice) -> "Claims":
        return Claims(self.weights[:, index], self.level[index], self.against[index])

    def left_by(self, lowest: Array) -> "Claims":
        """Those against the changes that these lower bounds do not rule out, the weakest first."""
        order = (lowest - self.level).argsort(kind="stable")
        ruled_out = np.isin(self.against, self.against[lowest > self.level])
        return self[order[~ruled_out[order]]]

    def strongest(self) -> "Claims":
        """The last against each change, in the same order."""
        _, from_the_end = np.unique(self.against[::-1], return_index=True)
        return self[np.sort(len(self) - 1 - from_the_end)]


class Claimer:
    def __init__(self, rule: DecisionRule, classes: int) -> None:
        self._rule = rule
        self._matrix, offset = (each.astype(np.float64) for each in rule.affine(classes))
        self._offset = offset[0]
        self._error = _OFFSET_ERROR * offset.size * np.abs(offset).max()
        if rule.link == "sigmoid":
            cutoffs = np.array(rule.cutoffs or [0.5])
            room = np.minimum(cutoffs, 1 - cutoffs) - SIGMOID_ERROR
            # A logit's slope is at most 2 / room that near a cut-off.
            self._error += (2 * SIGMOID_ERROR / room.clip(1e-300)).sum()

    def claims(self, decision: Array) -> Claims:
        """For one row. Each is that one of the rule's scores stays above another."""
        width = len(self._offset)
        if self._rule.multi_label:
            against = np.arange(1, width)
            higher = np.where(decision, against, 0)
            lower = np.where(decision, 0, against)
        else:
            targets = self._rule.targets(decision[None], width)[0]
            # Where only some flips count, any class that is no target can keep one from winning.
            higher, lower = np.nonzero(~targets[:, None] & targets)
            against = lower
        weights = self._matrix[:, higher] - self._matrix[:, lower]
        return Claims(weights, self._offset[lower] - self._offset[higher] + self._error, against)
