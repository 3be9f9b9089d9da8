"""The best value for each feature under a budget, if their gains add up.

That is a multiple-choice knapsack problem, solved here by dynamic programming. In Linf the features
do not share the budget, so each takes its own best.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Options(NamedTuple):
    """The values that one feature may take. Each field is [N, options], and one option is free."""

    values: Tensor
    shares: Tensor  # Of the radius. Over 1, an option is out of reach.
    gains: Tensor


class Knapsack:
    """The most gain for each budget from 0 to `bins`, in equal parts of `radius ** order`."""

    def __init__(self, features: Sequence[Options], order: float, bins: int) -> None:
        self._shared = order != math.inf
        self._stages: list[tuple[Tensor, Tensor, Tensor]] = []
        budgets = torch.arange(bins + 1)
        self.gain = torch.zeros(len(features[0].values), bins + 1)  # The most, for each budget.
        for values, shares, gains in features:
            shares = shares.clamp(max=2)
            if self._shared:
                sizes = (shares**order * bins).round_().long()
                # Row `bins - size` of the windows is the gain so far, with that much less to spend.
                padded = torch.nn.functional.pad(self.gain, (bins + 1, 0), value=-math.inf)
                windows = padded.unfold(1, bins + 1, 1)
                rest = windows[torch.arange(len(sizes))[:, None], (bins + 1 - sizes).clamp_(min=0)]
                self.gain, chosen = rest.add_(gains[..., None]).max(1)
            else:
                sizes = (shares * bins - 1e-3).ceil_().long()
                own, chosen = torch.where(
                    sizes[..., None] <= budgets, gains[..., None], -math.inf
                ).max(1)
                self.gain += own
            self._stages.append((values, sizes, chosen))

    def choice(self, budgets: Tensor) -> Tensor:
        """[N, plans, features]: the values for budgets [N, plans]."""
        picked = []
        for values, sizes, chosen in reversed(self._stages):
            option = chosen.gather(1, budgets)
            picked.append(values.gather(1, option))
            if self._shared:
                budgets = (budgets - sizes.gather(1, option)).clamp_(min=0)
        return torch.stack(picked[::-1], 2)
