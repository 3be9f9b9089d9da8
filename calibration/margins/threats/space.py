"""A threat model as tensors: where a row may move, and the units of a step."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from calibration.margins.threats.norms import Box
from calibration.margins.threats.threat_model import ThreatModel

_FAR = torch.finfo(torch.float32).max / 4


@dataclass(frozen=True)
class Space:
    """The features' bounds and scales, each as a tensor of [features] or [1].

    Rows are in data units. Steps are in units of each feature's scale, so that the norms need not
    know the scales.
    """

    low: Tensor
    high: Tensor
    scale: Tensor | None

    @classmethod
    def of(cls, threat: ThreatModel) -> Self:
        low, high = (torch.from_numpy(side).clamp(-_FAR, _FAR) for side in threat.limits())
        scale = None if threat.scale is None else torch.tensor(threat.scale, dtype=torch.float32)
        return cls(low, high, scale)

    def to(self, device: torch.device | str) -> "Space":
        scale = None if self.scale is None else self.scale.to(device)
        return Space(self.low.to(device), self.high.to(device), scale)

    def box(self, x: Tensor) -> Box:
        """How far each feature of the rows may fall and rise, as steps."""
        down = (self.low - x).clamp_(max=0)
        up = (self.high - x).clamp_(min=0)
        return Box(self.step_of(down), self.step_of(up))

    def move(self, x: Tensor, step: Tensor) -> Tensor:
        return x + step if self.scale is None else x.addcmul(step, self.scale)

    def step_of(self, change: Tensor) -> Tensor:
        """Convert a change in data units to a step. A feature that cannot change gets 0."""
        if self.scale is None:
            return change
        return torch.where(self.scale > 0, change / self.scale, 0 * change).clamp_(-_FAR, _FAR)

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)
