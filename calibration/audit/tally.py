"""From flags and margins to a verdict on the promise."""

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

MAX_LEFT_OUT_RATIO = 0.05


@dataclass(frozen=True)
class Tally:
    """The intervals are at 95%. A share of no rows is None, and may be anything from 0 to 1."""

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
    outcome: Outcome
    cause: Cause | None  # Of an outcome other than a pass.
    promise_shown: bool  # Otherwise, a pass says only that the promise is not refuted.
    promised_recall: float
    brittle_rows_needed: int


def tally(flagged: Array, brittle: Array) -> Tally:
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
    doubt: Cause | None = None,
) -> Verdict:
    """It fails if a whole interval is below the promise: a kept one does so in 2.5% of audits.

    A proof fails on one missed row.

    It passes only on as many brittle inputs as it takes to make the promise, and only where they
    stand for nearly all of the sample. `doubt` is a reason why the measured recall may be too high.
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
    if doubt is not None:
        return verdict("inconclusive", doubt)
    least = min(by_input.recall_interval[0], by_request.recall_interval[0])
    return verdict("passed", None, shown=least >= promise.recall)


def _share(flags: Array) -> tuple[float | None, tuple[float, float]]:
    if not len(flags):
        return None, (0.0, 1.0)
    return float(flags.mean()), share_interval(int(flags.sum()), len(flags))
