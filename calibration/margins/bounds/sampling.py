"""CLEVER's settings and its result, as plain values that need no torch."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Sampling:
    """How CLEVER samples the ball around each row."""

    radius: float | None  # In data units. None gives each row twice its first-order distance.
    batches: int
    batch_samples: int
    seed: int
    target: int | None = None  # The one rival class, for the targeted score.


class Score(NamedTuple):
    """One row's CLEVER score: NaN without a gradient, or if the row has the target class."""

    margin: float = math.nan
    capped: bool = False  # By the radius.
    fit_p_value: float = math.nan  # For the rival that gave the score.
