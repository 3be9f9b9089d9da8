"""Counting an audit's flags and brittle rows, and deciding whether the promised recall holds."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from calibration.data.reading import LeftOut
from calibration.stats.evaluation import share_interval
from calibration.stats.threshold import brittle_rows_needed
from guard.bundle.manifest import Guarantee
from guard.tensors import Array

Outcome: TypeAlias = Literal["passed", "failed", "inconclusive"]
Cause: TypeAlias = Literal[
    "proof",
    "recall",
    "recall_by_request",
    "uncovered",
    "left_out",
    "too_few_rows",
    "calibration_unknown",
    "gradient_masking",
    "gate",
]

MAX_LEFT_OUT_RATIO = 0.05  # Of the sample. Rows that calibration used do not count toward it.


@dataclass(frozen=True)
class Tally:
    """The flag's recall and false-positive rate on some rows, with the counts behind them.

    The intervals are Clopper-Pearson's, at 95%. A share of no rows is None, with the interval 0 to
    1.
    """

    recall: float | None
    recall_interval: tuple[float, float]
    false_positive_rate: float | None
    false_positive_rate_interval: tuple[float, float]
    rows: int
    brittle_rows: int
    missed_rows: int
    flagged_rows: int


@dataclass(frozen=True)
class Verdict:
    """An audit's outcome, and the promise that the recall was tested against."""

    outcome: Outcome
    cause: Cause | None  # None for a pass.
    promise_shown: bool  # Otherwise, a pass says only that the promise is not refuted.
    promised_recall: float
    brittle_rows_needed: int


def tally(flagged: Array, brittle: Array) -> Tally:
    """The counts from two masks [rows]."""
    recall, recall_interval = _share(flagged[brittle])
    false_positive_rate, false_positive_rate_interval = _share(flagged[~brittle])
    return Tally(
        recall=recall,
        recall_interval=recall_interval,
        false_positive_rate=false_positive_rate,
        false_positive_rate_interval=false_positive_rate_interval,
        rows=len(flagged),
        brittle_rows=int(brittle.sum()),
        missed_rows=int((brittle & ~flagged).sum()),
        flagged_rows=int(flagged.sum()),
    )


def decide(
    by_input: Tally,
    by_request: Tally,
    left_out: LeftOut,
    promise: Guarantee,
    why_unreliable: Cause | None = None,
) -> Verdict:
    """The verdict on the promised recall, from the counts by distinct input and by request.

    An audit fails if the whole interval of either recall is below the promise. A promise that is
    only just kept therefore fails up to 2.5% of audits, or 5% where rows repeat. It also fails if
    clearly over 5% of the rows are uncovered, or if a proven flag missed even one row.

    An audit passes only on as many brittle inputs as it takes to make the promise, and only where
    the rows stand for nearly all of the sample. A pass says that the promise is not refuted. The
    promise is shown where both whole intervals lie above it.

    `why_unreliable` is a reason why the measured recall may be too high, and turns a pass into an
    inconclusive audit.
    """
    needed = brittle_rows_needed(promise.recall, promise.confidence)
    missing = left_out.uncovered + left_out.unreadable
    sampled = by_request.rows + missing

    def verdict(outcome: Outcome, cause: Cause | None, shown: bool = False) -> Verdict:
        return Verdict(outcome, cause, shown, promise.recall, needed)

    if left_out.uncovered and share_interval(left_out.uncovered, sampled)[0] > MAX_LEFT_OUT_RATIO:
        return verdict("failed", "uncovered")
    if promise.proven and by_input.missed_rows:
        return verdict("failed", "proof")
    if by_input.recall_interval[1] < promise.recall:
        return verdict("failed", "recall")
    if by_request.recall_interval[1] < promise.recall:
        return verdict("failed", "recall_by_request")
    if missing > MAX_LEFT_OUT_RATIO * sampled:
        return verdict("inconclusive", "left_out")
    if promise.proven and by_input.rows:
        return verdict("passed", None, shown=True)
    if by_input.brittle_rows < needed:
        return verdict("inconclusive", "too_few_rows")
    if why_unreliable is not None:
        return verdict("inconclusive", why_unreliable)
    least = min(by_input.recall_interval[0], by_request.recall_interval[0])
    return verdict("passed", None, shown=least >= promise.recall)


def _share(flags: Array) -> tuple[float | None, tuple[float, float]]:
    if not len(flags):
        return None, (0.0, 1.0)
    return float(flags.mean()), share_interval(int(flags.sum()), len(flags))
