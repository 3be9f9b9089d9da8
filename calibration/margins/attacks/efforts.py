"""How hard the attacks search at each `--effort`.

Only `thorough` restarts from random points, so only it depends on the seed. It pays in L2 and L1 on
models that were trained against Linf with a large eps, because their boundaries have many local
minima in those norms.
"""

import math
from dataclasses import dataclass
from typing import Literal

from guard.bundle.decision import DecisionRule

_MEMBERS_RANKED = 3  # With 9 rivals for each, that is every pair among ten classes.


@dataclass(frozen=True)
class Round:
    """One round of the minimum-norm attack: a run toward each of a row's nearest few rivals.

    Runs that fall behind the best of their row are dropped on the way.
    """

    steps: int
    softness: float  # The Relus' first width, in units of how far the step moves their inputs.
    stride_scale: float = 1  # Scales the first stride.
    targets: int = 1
    max_ratio: float = math.inf  # Of a rival's first-order distance to the nearest rival's.
    slack: float = 0.5  # By how much a run may trail its row's best, at the first cut.
    # From the first-order plane, a random point, or the best example, toward the class it has.
    start: Literal["plane", "random", "best"] = "plane"
    nonlinear_only: bool = False  # Only rows that first order misjudged.


@dataclass(frozen=True)
class Effort:
    """The budget of each kind of attack at one `--effort`."""

    ranked: int  # Rivals whose first-order distance is taken, so the cost ignores the class count.
    rounds: tuple[Round, ...]
    starts: int  # Of the attack on a model without gradients.
    nodes: int  # Of branch and bound on trees, for each step toward an exact margin.

    def ranked_under(self, rule: DecisionRule) -> int:
        """How many rivals to rank: more under top-k, where a rival is a pair of classes."""
        return self.ranked * min(rule.top_k, _MEMBERS_RANKED)

    @property
    def is_random(self) -> bool:
        return any(round_.start == "random" for round_ in self.rounds)


_FAST = (Round(7, softness=6, targets=2, max_ratio=1.1, slack=0.1),)
_STANDARD = (
    Round(14, softness=8, targets=3, max_ratio=1.4, slack=0.2),
    Round(24, softness=200, stride_scale=0.3, targets=9, slack=0.6, nonlinear_only=True),
    Round(16, softness=1, stride_scale=0.3, start="best", nonlinear_only=True),
)
_THOROUGH = (
    Round(40, softness=8, targets=9, max_ratio=3),
    Round(50, softness=400, stride_scale=0.3, targets=9, slack=1),
    Round(50, softness=60, stride_scale=0.3, targets=9, slack=0.7),
    Round(40, softness=20, targets=9, max_ratio=3, start="random"),
    Round(40, softness=2, targets=9, max_ratio=3, start="random"),
    Round(60, softness=1, stride_scale=0.3, start="best"),
)

# From an example that may be far from the nearest one.
REFINING = (
    Round(30, softness=8, start="best"),
    Round(30, softness=2, start="best"),
    Round(20, softness=1, stride_scale=0.3, start="best"),
)
# A run toward one class ends past a curved boundary, so each effort then follows that boundary.
ON_A_CURVE: tuple[Round, ...] = (Round(10, softness=1, stride_scale=0.3, start="best"),)
EFFORTS = {
    "fast": Effort(9, _FAST, 4, 50),
    "standard": Effort(9, _STANDARD, 15, 200),
    "thorough": Effort(19, _THOROUGH, 90, 20_000),
}
