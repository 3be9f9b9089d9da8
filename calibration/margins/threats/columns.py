"""A threat model on a table, as tensors: what each change costs, and which values are real."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from calibration.margins.threats.norms import Norm
from calibration.margins.threats.threat_model import ThreatModel
from guard.bundle.columns import Column


@dataclass(frozen=True)
class Columns:
    """The rules of a table's columns. Each tensor is [features].

    Rows `x` and their changed copies `y` are [..., features] in data units, with NaN for a missing
    value. A cost is infinite where the change is not allowed.
    """

    norm: Norm
    table: tuple[Column, ...]
    low: Tensor
    high: Tensor
    scale: Tensor
    integer: Tensor
    listed: Tensor  # It takes only its categories.
    category_cost: Tensor
    missing_cost: Tensor

    @classmethod
    def of(cls, threat: ThreatModel, features: int) -> Self:
        table = threat.table or (Column(),) * features
        low, high = (torch.from_numpy(side).expand(features) for side in threat.limits())

        def costs(each: list[float | None]) -> Tensor:
            return torch.tensor([math.inf if cost is None else cost for cost in each])

        return cls(
            threat.norm,
            table,
            low,
            high,
            torch.tensor(threat.scale or [1.0] * features),
            torch.tensor([column.integer for column in table]),
            torch.tensor([column.categories is not None for column in table]),
            costs([column.category_cost for column in table]),
            costs([column.missing_cost for column in table]),
        )

    def categories(self, feature: int) -> Tensor:
        """The feature's categories within its bounds. A text's codes have no bounds."""
        column = self.table[feature]
        values = torch.tensor(column.categories or (), dtype=torch.float32)
        inside = (self.low[feature] <= values) & (values <= self.high[feature])
        return values if column.vocabulary is not None else values[inside]

    def costs(self, x: Tensor, y: Tensor, features: Tensor | slice = slice(None)) -> Tensor:
        """The cost of each change. `features` names the feature at each place of the last axis."""
        scale, category_cost = self.scale[features], self.category_cost[features]
        costs = torch.where(category_cost.isfinite(), category_cost, (y - x).abs() / scale)
        costs = torch.where(x.isnan() | y.isnan(), self.missing_cost[features], costs)
        return costs.masked_fill_(same(x, y), 0)

    def length(self, x: Tensor, y: Tensor) -> Tensor:
        return self.norm.length(self.costs(x, y))

    def toward(self, x: Tensor, y: Tensor, share: Tensor) -> Tensor:
        """`x` moved at most that share of the way to `y`.

        A change of category, or to or from a missing value, is made whole or not at all.
        """
        part = (y - x) * share
        part = torch.where(self.integer, part.trunc(), part)
        part = part.masked_fill_(self.listed | part.isnan(), 0)
        return torch.where(share >= 1, y, x + part)

    def within(self, x: Tensor, y: Tensor, radius: Tensor) -> Tensor:
        """`y` with each change from `x` cut to a cost of at most `radius`."""
        return self.toward(x, y, (radius / self.costs(x, y)).nan_to_num_(1))

    def allowed(self, x: Tensor, y: Tensor) -> Tensor:
        """`y` without the changes from `x` that the threat model forbids."""
        return torch.where(self.costs(x, y).isfinite(), y, x)

    def shifted(self, x: Tensor, steps: Tensor, features: Tensor) -> Tensor:
        """`x` after steps in units of the scales, as far as bounds and whole numbers let it go."""
        target = (x + steps * self.scale[features]).clamp_(self.low[features], self.high[features])
        return torch.where(self.integer[features], x + (target - x).trunc(), target)


def same(x: Tensor, y: Tensor) -> Tensor:
    return (x == y) | (x.isnan() & y.isnan())
