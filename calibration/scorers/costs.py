"""What scorers cost, in passes of the plain model over 32 rows, and what a budget affords.

Work is counted from the graphs' shapes, not timed, so that one seed gives one bundle. Smaller
batches cost more for each row.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq

from calibration.graph.cost_model import Count
from calibration.scorers.graph import scores_show_all_gaps
from calibration.scorers.runner import BATCH_ROWS, Exposed, ScorerRunner
from guard.bundle.manifest import ModelSpec
from guard.tensors import Array

FREE_BUDGET = 1.25  # In passes: the most that a model with the pseudo-margin may cost.
GRADIENT_BUDGET = 6  # In passes: the most that a model with the gradient scorer may cost.
# Beside a faster model, the handling of a batch is what takes the time, so it counts as this slow.
_LEAST_WORK = 1e7  # About 0.2 ms.
_LEAST_WORK_FOR_FEATURES = 2.5e7  # Or the head alone would use up the free score's budget.
_TO_GATHER_PAIRS = 5e6  # This includes bringing the gradient graph's weights into the cache.
_SMALL_BATCHES = 1.08  # Pairs come a few at a time, which is less efficient.
_FOR_THE_RULES_GAPS = {False: 6e6, True: 1.8e7}  # In NumPy. By whether the rule is curved.
_MOST_RIVAL_RATIO = 1.5  # A rival that the free score puts further off is hardly ever the nearest.
_HEADROOM = 1.2  # For the count's error, under a limit that is not meant to be spent.


@dataclass(frozen=True)
class Cost:
    """Counted work: of the plain model, of model and scorer on every row, and of the gradients."""

    plain: Count
    every_row: Count
    pairs: Count = Count()  # noqa: RUF009 (it is frozen)

    @classmethod
    def of(cls, scorer_runner: ScorerRunner, free: bytes, exposed: Exposed) -> Self:
        """The cost of the graph `free`, and of a model that returns the tensors that it reads."""
        every_row = scorer_runner.model_work(exposed) + scorer_runner.scorer_work(free, exposed)
        return cls(scorer_runner.model_work(Exposed()), every_row)

    def with_rule(self, spec: ModelSpec) -> Self:
        """This cost plus the work in numpy on gaps that a graph cannot rank for itself."""
        if scores_show_all_gaps(spec.decision, spec.classes):
            return self
        more = Count(per_run=_FOR_THE_RULES_GAPS[spec.decision.kind.is_curved])
        return replace(self, every_row=self.every_row + more)

    def free_passes(self) -> float:
        return self.passes(0, _LEAST_WORK_FOR_FEATURES)

    def passes(self, pairs_a_row: float, least_work: float = _LEAST_WORK) -> float:
        """The cost in passes of the plain model, with gradients for a mean of `pairs_a_row`."""
        pairs, plain = pairs_a_row * BATCH_ROWS, self.plain.of(BATCH_ROWS)
        runs = -math.expm1(-pairs)  # The chance that a batch has any.
        work = (
            self.every_row.of(BATCH_ROWS)
            + runs * (self.pairs.per_run + _TO_GATHER_PAIRS)
            + pairs * self.pairs.per_row * _SMALL_BATCHES
        )
        return 1 + (work - plain) / max(plain, least_work)

    def affordable_pairs(self, budget: float, most: int) -> float:
        """The mean number of pairs a row, up to `most`, that `budget` passes pay for."""
        if not self.passes(0) < budget < self.passes(most):
            return most if self.passes(most) <= budget else 0
        return float(brentq(lambda pairs: self.passes(pairs) - budget, 0, most))

    def rival_ratio(self, free: Array) -> float:
        """The greatest rival ratio that keeps the gradient scorer within its budget.

        A rival gets a gradient if its margin in `free` [rows, rivals] is at most that many times
        the row's least.
        """
        pairs = self.affordable_pairs(GRADIENT_BUDGET / _HEADROOM, free.shape[1])
        ordered = np.sort(free[free.min(axis=1) > 0], axis=1)
        ratios = np.sort(np.append(ordered[:, 1:] / ordered[:, :1], [1, np.inf]))
        more_pairs = max(0, round((pairs - 1) * len(ordered)))
        return min(_MOST_RIVAL_RATIO, float(ratios[more_pairs]))
