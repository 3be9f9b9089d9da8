"""From flags and margins to a verdict on the promise."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from calibration.stats.evaluation import share_interval
from calibration.stats.threshold import brittle_rows_needed
from guard.bundle.manifest import Guarantee
from guard.tensors import Array

Outcome: TypeAlias = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True)
class Tally:
    """The intervals are at 95%. A share of no rows is None, and may be anything from 0 to 1."""

    outcome: Outcome
    promised_recall: float
    recall: float | None
    recall_interval: tuple[float, float]
    false_positive_rate: float | None
    false_positive_rate_interval: tuple[float, float]
    rows: int
    brittle_rows: int
    missed_rows: int
    flagged_rows: int
    brittle_rows_needed: int


def tally(flagged: Array, brittle: Array, promise: Guarantee) -> Tally:
    """It fails if the whole interval is below the promise: a kept one fails at most 2.5% of audits.

    It passes only on as many brittle rows as it takes to make the promise.
    """
    recall, recall_interval = _share(flagged[brittle])
    false_positive_rate, false_positive_rate_interval = _share(flagged[~brittle])
    needed = brittle_rows_needed(promise.recall, promise.confidence)
    outcome: Outcome = "passed" if brittle.sum() >= needed else "inconclusive"
    return Tally(
        outcome="failed" if recall_interval[1] < promise.recall else outcome,
        promised_recall=promise.recall,
        recall=recall,
        recall_interval=recall_interval,
        false_positive_rate=false_positive_rate,
        false_positive_rate_interval=false_positive_rate_interval,
        rows=len(flagged),
        brittle_rows=int(brittle.sum()),
        missed_rows=int((brittle & ~flagged).sum()),
        flagged_rows=int(flagged.sum()),
        brittle_rows_needed=needed,
    )


def _share(flags: Array) -> tuple[float | None, tuple[float, float]]:
    if not len(flags):
        return None, (0.0, 1.0)
    return float(flags.mean()), share_interval(int(flags.sum()), len(flags))
