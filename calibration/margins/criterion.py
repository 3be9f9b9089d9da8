"""The criterion of an attack's success: the decision rule's gaps, for tensors on any device.

A *rival* is one way to change a decision. Usually it is another class. Under cut-offs it is another
band, with several labels it is one label, and under `--top-k` it is a pair of a class outside the
set and one inside it. `--min-confidence` adds the threshold as a rival, and `--flips` keeps only
its targets. A rival's *gap* is how far the scores are from that change, and a row's *lead* is its
least gap.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from guard.bundle.decision import DecisionRule
from guard.bundle.decision_kinds import nearest_rivals
from guard.tensors import Array


@dataclass(frozen=True)
class Criterion:
    """When each row of a batch counts as flipped: once the gap to one of its rivals is negative.

    Scores are [N, width]. The rule does the arithmetic, in NumPy. Each result is on the device of
    the argument.
    """

    rule: DecisionRule
    origin: Array  # What the rule keeps of each row's own decision.
    scores: Array  # Of the unchanged rows.

    @classmethod
    def of(cls, rule: DecisionRule, scores: Tensor) -> Self:
        """Make the criterion for rows that, unchanged, have these scores."""
        values = _array(scores)
        return cls(rule, rule.kind.origin(values), values)

    def __getitem__(self, index: Tensor) -> Self:
        rows = _array(index)
        return type(self)(self.rule, self.origin[rows], self.scores[rows])

    @property
    def targets(self) -> Tensor:
        """Booleans [N, rivals], on the CPU, that mark the rivals which count as a flip."""
        return self.gaps(torch.from_numpy(self.scores)) != torch.inf

    @property
    def contested(self) -> bool:
        """Whether a target has more classes to beat than the row's own."""
        return bool(self.rule.flips) and self.scores.shape[1] > 2

    @property
    def is_curved(self) -> bool:
        """Whether a gap's weights hold only at the scores where they were taken."""
        return self.rule.kind.is_curved

    @np.errstate(all="ignore")
    def gaps(self, scores: Tensor) -> Tensor:
        """Each rival's gap [N, rivals] at `scores`, which is infinite if it does not count."""
        return _like(scores, self.rule.kind.gaps(self.origin, _array(scores)))

    @np.errstate(all="ignore")
    def lead(self, scores: Tensor) -> Tensor:
        """Each row's least gap [N] at `scores`. Below zero, the row has flipped."""
        return _like(scores, self.rule.kind.lead(self.origin, _array(scores)))

    def rivals(self, scores: Tensor, count: int) -> Tensor:
        """The rivals [N, at most count] by rising gap. A row with fewer repeats its first."""
        gaps = _array(self.gaps(scores))
        most = max(1, int((gaps != np.inf).sum(axis=1).max()))
        return _like(scores, nearest_rivals(gaps, min(count, most)))

    @np.errstate(all="ignore")
    def weights(self, rival: Tensor, scores: Tensor | None = None) -> Tensor:
        """[N, width]: the gradient of each rival's gap, at `scores` or else at the rows' own."""
        values = self.scores if scores is None else _array(scores)
        return _like(rival, self.rule.kind.weights(self.origin, _array(rival), values))

    def gap(self, rival: Tensor, weights: Tensor, scores: Tensor) -> Tensor:
        """[N]: what is left at `scores` of the gap that has these weights."""
        if self.is_curved:
            return self.gaps(scores).gather(1, rival[:, None])[:, 0]
        return (scores * weights).sum(1)

    def column(self, rival: Tensor) -> Tensor:
        """[N]: the decision score that shows each rival's gap, or -1 where none does."""
        return _like(rival, self.rule.kind.column(self.origin, _array(rival)))


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()


def _like(tensor: Tensor, values: Array) -> Tensor:
    return torch.from_numpy(values).to(tensor.device)
