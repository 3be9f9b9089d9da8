"""Choosing eps from the share of traffic that may be flagged.

The rows are split at random before eps is known, and eps is chosen on the fitting half. To the
held-out half it is then as fixed as one that the user named, so the promise is the same.

The share is an aim, and no promise: the threshold hangs on the few highest scores of the held-out
brittle rows. It comes closer with more rows and a sharper scorer.
"""

import numpy as np
import scipy

from calibration.stats.split import (
    MIN_OTHER_ROWS,
    Split,
    check_found,
    fitting_share,
    rows_for,
    split_off,
)
from calibration.stats.threshold import brittle_rows_needed, threshold_ranks, zero_fpr_thresholds
from guard.bundle.decision import EXEMPT
from guard.errors import GuardError
from guard.tensors import Array

_CANDIDATES = 200
_LEAST_FLAGGED_ROWS = 10  # Of the fitting half. With fewer, eps is a guess.
# Few rows show little of the scores' tail, so more rows will lead to a smaller eps.
_HEADROOM = 1.5
_LEAST_TO_FIT = 0.25
_HOPELESS = 0.8  # Of the brittle rows that are needed. Chance seldom makes up for fewer.
_NO_EPS = (
    "no eps flags as few as {:.1%} of these rows, or the attack flipped too few of them; raise "
    "--flag-share, give more rows, or check --bounds and --freeze"
)


def split_at_random(
    first_copy: Array, exempt: Array, rng: np.random.Generator, held_out: int = 0
) -> Split:
    """Split the rows in halves, or hold out `held_out` of them, up to three quarters of all."""
    rows = len(first_copy)
    count = round(min(fitting_share(rows) * rows, max(_LEAST_TO_FIT * rows, rows - held_out)))
    split = split_off(rng.permutation(len(first_copy))[:count], first_copy)
    return Split(split.fit[~exempt[split.fit]], split.held_out, split.unseen)


def held_out_for(share: float, needed: int) -> int:
    """How many rows to hold out for `needed` brittle ones, if half of the flags are right."""
    return rows_for(needed, share / 2)


def expected_shares(
    score: Array, margin: Array, eps: Array, held_out_rows: int, recall: float, confidence: float
) -> Array:
    """For each eps: the mean share that is flagged, if that many such rows set the threshold.

    The threshold is an order statistic far in the tail. Its mean over all samples (Maritz and
    Jarrett, 1978) is much steadier than its value in this one.
    """
    by_margin = np.argsort(margin, kind="stable")
    ordered = np.sort(score[score < EXEMPT])

    def flagged(threshold: Array) -> Array:
        return ordered.searchsorted(threshold, side="right") / len(score)

    own_share = flagged(score[by_margin])
    zero_fpr_share = flagged(zero_fpr_thresholds(score[by_margin]))
    needed = brittle_rows_needed(recall, confidence)
    shares = []
    for count in margin[by_margin].searchsorted(eps, side="right").tolist():
        held_out = max(needed, round(count * held_out_rows / len(score)))
        rank = int(threshold_ranks(np.array(held_out), recall, confidence))
        weights = np.diff(
            scipy.special.betainc(rank, held_out - rank + 1, np.linspace(0, 1, count + 1))
        )
        shares.append(max(weights @ np.sort(own_share[:count]), zero_fpr_share[count - 1]))
    return np.array(shares)


def eps_for_share(
    score: Array, margin: Array, share: float, held_out_rows: int, recall: float, confidence: float
) -> float:
    """The largest eps whose guaranteed threshold flags about `share` of these rows."""
    check_found(margin)
    steps = np.sort(margin[score < EXEMPT])[: -MIN_OTHER_ROWS - 1]
    steps = steps[: int(share * len(margin)) + 1]  # More cannot be brittle and yet be flagged.
    steps = np.unique(steps[(steps > 0) & np.isfinite(steps)])
    if not len(steps):
        raise GuardError(_NO_EPS.format(share))
    steps = np.unique(steps[np.linspace(0, len(steps) - 1, _CANDIDATES).astype(int)])
    shares = expected_shares(score, margin, steps, held_out_rows, recall, confidence)
    # The curve rises but for noise, and sorting it takes the middle of several crossings.
    return float(steps[max(0, int(np.sum(shares <= share)) - 1)])


def eps_of_quantile(margin: Array, share: float) -> float:
    """The largest eps at which at most `share` of the rows are brittle, for a proven flag."""
    check_found(margin)
    steps, counts = np.unique(margin, return_counts=True)
    steps = steps[(counts.cumsum() <= share * len(margin)) & (steps > 0) & np.isfinite(steps)]
    if not len(steps):
        raise GuardError(_NO_EPS.format(share))
    return float(steps[-1])


def check_rows_for_share(rows: int, share: float, needed: int, only_eps: bool = False) -> None:
    """Refuse data with too few rows to choose eps by, before any is attacked.

    The check is stricter with `only_eps`. Whole margins can serve a later run with more rows, while
    the work at one eps would be lost.
    """
    if not needed and rows * share < _LEAST_FLAGGED_ROWS:
        raise GuardError(
            f"--flag-share {share:g} flags about {rows * share:.0f} of the {rows:,} rows, too few "
            f"to choose eps by; give about {rows_for(_LEAST_FLAGGED_ROWS, share):,} rows"
        )
    least = needed / (1 - _LEAST_TO_FIT) if only_eps else 2 * _LEAST_FLAGGED_ROWS
    if needed and rows * share < least:
        enough = rows_for(needed, share / 2 * (1 - _LEAST_TO_FIT if only_eps else 0.5))
        raise GuardError(
            f"--flag-share {share:g} flags about {rows * share:.0f} of the {rows:,} rows, and the "
            f"guarantee needs {needed} brittle ones among those held out; if half of the "
            f"flags are right, give about {enough:,} rows"
        )


def check_fitting_rows(margin: Array, split: Split, eps: float, share: float, needed: int) -> None:
    """Refuse an eps early, if the fitting rows' `margin` shows that too few will be brittle."""
    ratio = max(int(np.sum(margin <= eps)), 1) / len(margin)
    if (brittle := round(ratio * split.unseen.sum())) < _HOPELESS * needed:
        raise _too_few(share, eps, f"about {brittle}", needed, ratio / 2)


def check_held_out(margin: Array, split: Split, eps: float, share: float, needed: int) -> None:
    """Refuse an eps at which the held-out half cannot bear the promise. `margin` is all rows'."""
    check_found(margin)
    unseen = margin[split.held_out[split.unseen]]
    brittle = int(np.sum(unseen <= eps))
    if brittle < needed:
        ratio = max(np.mean(margin <= eps) * min(len(unseen), len(margin) / 2), 1) / len(margin)
        raise _too_few(share, eps, str(brittle), needed, ratio)
    if len(unseen) - brittle < MIN_OTHER_ROWS:
        raise GuardError(
            f"--flag-share {share:g} leads to eps {eps:.3g}, at which nearly every row is brittle, "
            "so a flag would say nothing; give a smaller share"
        )


def _too_few(share: float, eps: float, brittle: str, needed: int, ratio: float) -> GuardError:
    """The error for too few brittle rows. `ratio` is the share that is held out and brittle."""
    return GuardError(
        f"--flag-share {share:g} leads to eps {eps:.3g}, at which {brittle} of the held-out rows "
        f"are brittle, and the guarantee needs {needed}; give about "
        f"{rows_for(needed, ratio / _HEADROOM):,} rows, or raise --flag-share"
    )
