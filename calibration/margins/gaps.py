"""What an attack has to achieve under a decision rule, as gaps between the rule's scores."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from guard.bundle.decision import DecisionRule


@dataclass(frozen=True)
class Goal:
    """A row flips once one of its targets has the highest score. Scores are [N, width].

    A rival is a target, and its gap is the highest score of the others minus its own.
    """

    targets: Tensor  # [N, width], of booleans.
    # With several labels: -1 for each that is on, so that to change a label is to raise its score.
    signs: Tensor | None = None
    contested: bool = False  # A target has more to beat than the row's own decision.

    @classmethod
    def of(cls, rule: DecisionRule, scores: Tensor) -> Self:
        """For rows that have these scores."""
        values = scores.cpu().numpy()
        width = values.shape[1]
        if rule.multi_label:
            targets = np.tile(np.arange(width) > 0, (len(values), 1))
            signs = torch.where(scores > 0, -1.0, 1.0)
            return cls(torch.from_numpy(targets).to(scores.device), signs)
        targets = rule.targets(values.argmax(axis=1), width)
        contested = bool(rule.flips) and width > 2
        return cls(torch.from_numpy(targets).to(scores.device), None, contested)

    def __getitem__(self, index: Tensor) -> Self:
        signs = None if self.signs is None else self.signs[index]
        return replace(self, targets=self.targets[index], signs=signs)

    def to(self, device: torch.device) -> Self:
        signs = None if self.signs is None else self.signs.to(device)
        return replace(self, targets=self.targets.to(device), signs=signs)

    def oriented(self, scores: Tensor) -> Tensor:
        return scores if self.signs is None else scores * self.signs

    def gaps(self, scores: Tensor) -> Tensor:
        """[N, width], and infinite for all but the rivals."""
        scores = self.oriented(scores)
        held = scores.masked_fill(self.targets, -math.inf).amax(1, keepdim=True)
        return torch.where(self.targets, held - scores, math.inf)

    def lead(self, scores: Tensor) -> Tensor:
        """[N]: the least gap. Below zero, the row has flipped."""
        return self.gaps(scores).amin(1)

    def rivals(self, scores: Tensor, count: int) -> Tensor:
        """[N, at most count], from the highest down. A row with fewer repeats its first."""
        ranked = self.oriented(scores).masked_fill(~self.targets, -math.inf)
        most = max(1, int(self.targets.sum(1).max()))
        order = ranked.argsort(dim=1, descending=True, stable=True)[:, : min(count, most)]
        return torch.where(self.targets.gather(1, order), order, order[:, :1])

    def weights(self, rival: Tensor, scores: Tensor | None = None) -> Tensor:
        """[N, width]: under these the scores sum to the rival's gap. Contested, it takes them."""
        held = (~self.targets).float()
        if self.contested and scores is not None:
            highest = scores.masked_fill(self.targets, -math.inf).argmax(1, keepdim=True)
            held = torch.zeros_like(held).scatter_(1, highest, 1)
        return self.oriented(held.scatter_(1, rival[:, None], -1))
