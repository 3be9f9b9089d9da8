"""The rows under attack, and the nearest example found for each."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from calibration.margins.criterion import Criterion
from calibration.margins.threats.norms import Box, Norm
from calibration.margins.threats.space import Space
from calibration.models.classifier import Classifier

_SHORTENINGS = 3


@dataclass(frozen=True)
class Rows:
    """A batch of rows under attack, with how far each may move and what flips it.

    An example counts once a rival leads by `clearance`, which is wide enough to survive rounding.
    So a search aims at twice that.
    """

    x: Tensor  # [N, features], in data units.
    box: Box
    criterion: Criterion
    clearance: Tensor  # [N]
    space: Space

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Tensor) -> "Rows":
        parts = self.x[index], self.box[index], self.criterion[index], self.clearance[index]
        return Rows(*parts, self.space)

    def moved(self, step: Tensor) -> Tensor:
        return self.space.move(self.x, step)

    def to(self, device: torch.device | str) -> "Rows":
        box = Box(self.box.low.to(device), self.box.high.to(device))
        space = self.space.to(device)
        return Rows(self.x.to(device), box, self.criterion, self.clearance.to(device), space)


class Best:
    """Each row's shortest class-changing step so far. Its length is infinite until there is one."""

    def __init__(self, rows: Rows, norm: Norm) -> None:
        self._rows, self._norm = rows, norm
        self.step = torch.zeros_like(rows.x)
        self.length = torch.full_like(rows.clearance, math.inf)
        self._lead = torch.zeros_like(rows.clearance)

    def offer(self, index: Tensor, step: Tensor, length: Tensor, logits: Tensor) -> Tensor:
        """Keep each step that is better, and tell which changed the class. `index` may repeat."""
        leads = self._rows.criterion[index].lead(logits)
        changed = leads <= -self._rows.clearance[index]
        better = (changed & (length < self.length[index])).nonzero()[:, 0]
        if len(better):
            self.length.scatter_reduce_(0, index[better], length[better], "amin")
            better = better[length[better] == self.length[index[better]]]
            # Of equally short steps for one row, the last.
            chosen = torch.full_like(self.length, -1, dtype=torch.int64)
            chosen = chosen.scatter_reduce_(0, index[better], better, "amax")
            chosen = chosen[chosen >= 0]
            self.step[index[chosen]] = step[chosen]
            self._lead[index[chosen]] = leads[chosen]
        return changed

    def shorten(self, classifier: Classifier) -> None:
        """Take back any overshoot: find the boundary on the line to each example."""
        index = self.length.isfinite().nonzero()[:, 0]
        if not len(index):
            return
        rows, step, length = self._rows[index], self.step[index], self.length[index]
        outside, below = torch.ones_like(length), self._lead[index] + 2 * rows.clearance
        inside, above = torch.zeros_like(length), torch.full_like(length, math.nan)
        for count in range(_SHORTENINGS):
            # False position, once a point inside is known. Until then, ever larger steps back.
            scale = inside.lerp(outside, above / (above - below)).clamp_(max=1)
            scale = torch.where(scale.isnan(), outside * (1 - 0.01 * 4**count), scale)
            shorter = step * scale[:, None]
            logits = classifier.logits(rows.moved(shorter))
            changed = self.offer(index, shorter, length * scale, logits)
            value = rows.criterion.lead(logits) + 2 * rows.clearance
            inside, above = torch.where(changed, inside, scale), torch.where(changed, above, value)
            outside, below = (
                torch.where(changed, scale, outside),
                torch.where(changed, value, below),
            )

    def steps(self) -> Tensor:
        """The best steps [N, features], with NaN for a row that has none."""
        return torch.where(self.length.isfinite()[:, None], self.step, math.nan)
