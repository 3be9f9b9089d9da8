"""Which rows make the scorer, and which are held out to set its threshold.

The requests are split, copies and all, so a popular input is held out as often as it comes. The
split looks at which rows are brittle and which are equal, and never at a score. So the held-out
brittle rows are still a fair sample of brittle traffic, which is all that the guarantee needs.

Only the threshold needs many attacked rows, so it is served first. For a model with gradients, a
quarter of the rows fit the scorer, or fewer if the guarantee could not spare them. Once the
held-out rows have eight times the brittle ones that it needs, the rest go to fitting too, up to
half of all rows and 8,000. A model without gradients learns from its margins, so half of the rows
fit, once there are 400 and twice the brittle ones that are needed.

The fitting rows are attacked too. Validation needs their margins to notice misleading gradients,
and the report covers every row.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from calibration.stats.evaluation import is_measured
from guard.errors import GuardError
from guard.tensors import Array

MIN_OTHER_ROWS = 10  # Rows that are not brittle. Fewer say nothing of false flags or the risk.
# By whether the model has gradients. With them a head learns without the attack, from new rows too.
_LEAST_ROWS_TO_FIT = {True: 30, False: 200}
_LEAST_SHARE_TO_FIT = 0.25
_AMPLE = 8  # Times the brittle rows that it needs. Past that, more hardly lower the threshold.
_MAX_ROWS_TO_FIT = 8000  # More would cost time and memory, and do more good held out.
_MAX_NOT_FOUND_RATIO = 0.05
_FAR_OUT = 5
_SHRINK = 0.9
_MUST_LEARN = ("pseudo", "cascade")


@dataclass(frozen=True)
class Split:
    """The rows that fit the scorer, and those that are held out to set its threshold."""

    fit: Array  # Row numbers, one for each distinct input. Empty where nothing is learned.
    held_out: Array  # Row numbers, one for each request.
    unseen: Array  # Marks one held-out request of each distinct input that fitting never saw.


def split_rows(
    margin: Array,
    first_copy: Array,
    eps: float,
    scorer: str,
    needed: int,
    rng: np.random.Generator,
    exempt: Array | None = None,
    has_gradients: bool = False,
) -> Split:
    """Set rows aside if a scorer is to be learned. `needed` brittle inputs always stay unseen.

    `first_copy` is, for each row, the number of the first that equals it. `exempt` rows cannot be
    flagged, so nothing is learned from them. They are held out in the same share as the others.
    """
    counts = np.ones(len(margin), bool) if exempt is None else ~exempt
    distinct = first_copy == np.arange(len(margin))
    brittle = margin <= eps
    distinct_brittle, others = int(np.sum(distinct & brittle)), int(np.sum(~brittle & counts))
    share = fitting_share(len(margin))
    if has_gradients:  # Only the guarantee needs attacked rows, so it is served first.
        spare = 1 - _AMPLE * needed / max(1, distinct_brittle)
        share = min(share, max(_LEAST_SHARE_TO_FIT, spare), 1 - needed / max(1, distinct_brittle))
        learns = share * np.sum(distinct & counts) >= _LEAST_ROWS_TO_FIT[True]
    else:
        learns = distinct.sum() >= 2 * _LEAST_ROWS_TO_FIT[False] and distinct_brittle >= 2 * needed
    if scorer == "logit" or not learns or others < MIN_OTHER_ROWS:
        return split_off(np.arange(0), first_copy)
    groups = [
        rng.permutation(np.flatnonzero(kind)) for kind in (brittle, ~brittle & counts, ~counts)
    ]
    # Where inputs repeat, a share of the requests holds a larger share of the distinct inputs.
    most = max(1, int(share * distinct_brittle) if has_gradients else distinct_brittle // 2)
    while True:
        fitting = [group[: max(1, int(share * len(group)))] for group in groups]
        if len(np.unique(first_copy[fitting[0]])) <= most:
            split = split_off(np.concatenate(fitting), first_copy)
            return replace(split, fit=split.fit[counts[split.fit]])
        share *= _SHRINK


def can_learn(scorer: str, rows: int, has_gradients: bool) -> bool:
    """Whether a head is learned, where that many rows are set aside already."""
    return scorer in _MUST_LEARN or (
        scorer != "logit" and rows >= _LEAST_ROWS_TO_FIT[has_gradients]
    )


def check_split(
    margin: Array,
    first_copy: Array,
    exempt: Array,
    split: Split,
    eps: float,
    scorer: str,
    least: int,
) -> None:
    """Refuse data with fewer than `least` brittle inputs, or with too few for the scorer."""
    if exempt.all():
        raise GuardError("no row has a decision that --flips leads from; give data that has some")
    distinct = (first_copy == np.arange(len(margin))) & ~exempt
    _check_margins(margin[distinct], eps, least)
    if scorer in _MUST_LEARN and not len(split.fit):
        rows, brittle = int(distinct.sum()), int(np.sum(margin[distinct] <= eps))
        enough = max(2 * _LEAST_ROWS_TO_FIT[False], rows_for(2 * least, brittle / rows))
        raise GuardError(
            f"{brittle} of {rows} rows are brittle and the guarantee needs {least}, which leaves "
            f"--scorer {scorer} too few to learn from; give about {enough} rows, or --scorer auto"
        )


def fitting_share(rows: int) -> float:
    """The largest share of that many rows that may be set aside for fitting."""
    return min(0.5, _MAX_ROWS_TO_FIT / rows)


def split_off(fitting: Array, first_copy: Array) -> Split:
    """The split that fits on the inputs of the rows at `fitting`, and holds out all other rows."""
    fit = np.unique(first_copy[fitting])
    held_out = np.setdiff1d(np.arange(len(first_copy)), fitting)
    unseen = (first_copy[held_out] == held_out) & ~np.isin(held_out, fit)
    return Split(fit, held_out, unseen)


def check_row_count(rows: int, needed: int, kind: str = "rows") -> None:
    """Refuse data that is too small, whatever its margins turn out to be."""
    if not needed and rows < MIN_OTHER_ROWS:
        raise GuardError(f"the data has {rows} {kind}; give {MIN_OTHER_ROWS} or more")
    if rows < needed + MIN_OTHER_ROWS:
        raise GuardError(
            f"the data has {rows} {kind}, but the guarantee needs {needed} that are brittle; "
            f"if a fifth of them are, give about {rows_for(needed, 0.2)} rows"
        )


def check_pilot(margin: Array, eps: float, rows: int, needed: int) -> None:
    """Refuse an eps that a few random rows' margins show to be far out, as in the wrong units."""
    if not is_measured(margin).all():
        return
    least, median, most = np.quantile(margin, [0, 0.5, 1])
    found = f"the margins of {len(margin)} random rows, {least:.3g} to {most:.3g} in data units"
    if eps > _FAR_OUT * most:
        raise GuardError(
            f"--eps {eps:.4g} is far above {found}, so every row would be flagged; give a smaller "
            f"--eps, such as {median / 2:.2g}"
        )
    # Near the boundary, margins are spread about evenly.
    if eps * _FAR_OUT < least and _FAR_OUT * rows * eps / median < needed:
        raise GuardError(
            f"--eps {eps:.4g} is far below {found}, so too few rows would be brittle; give a "
            f"larger --eps, such as {median / 2:.2g}, or give about "
            f"{rows_for(needed, eps / median)} rows"
        )


def check_found(margin: Array) -> None:
    """Refuse data in which no attack could search around over 5% of the rows, whose margin is 0."""
    in_doubt = int(np.sum(margin == 0))
    if in_doubt > _MAX_NOT_FOUND_RATIO * len(margin):
        raise GuardError(
            f"the attack found no example for {in_doubt} of {len(margin)} rows and could not "
            f"search around them, over the limit of {_MAX_NOT_FOUND_RATIO:.0%}; give data with "
            "rows of each class, and check --mean, --std and --bounds"
        )


def _check_margins(margin: Array, eps: float, needed: int) -> None:
    check_found(margin)
    rows = len(margin)
    brittle = int(np.sum(margin <= eps))
    breakable = int(np.isfinite(margin).sum())
    if breakable < needed <= rows:
        raise GuardError(
            f"the attack changed the class of only {breakable} of {rows} rows, at any distance, "
            f"and the guarantee needs {needed} that are brittle; give more rows, or check "
            "--bounds, --feature-bounds and --freeze"
        )
    if rows - brittle < (MIN_OTHER_ROWS if needed else 1):  # A proven flag needs no threshold.
        raise GuardError(
            f"{brittle} of {rows} rows are brittle at eps {eps:.4g}, so a flag would say nothing; "
            f"give a smaller --eps, in data units (the median margin is {np.median(margin):.3g})"
        )
    if brittle < needed:
        # With none seen, one in `rows` is as good a guess at the rate as the data allows.
        remedy = f"give about {rows_for(needed, max(brittle, 1) / rows)} rows"
        remedy += "" if brittle else " or more"
        if rows >= needed + MIN_OTHER_ROWS:
            enough = np.sort(margin)[needed - 1]
            remedy += f", or raise --eps to {enough * 1.01:.3g}"
        raise GuardError(
            f"only {brittle} of {rows} rows are brittle at eps {eps:.4g}, and the guarantee "
            f"needs {needed}; {remedy}"
        )


def rows_for(needed: int, brittle_ratio: float) -> int:
    """How many rows to ask for, so that `needed` are brittle at that ratio.

    That is two standard deviations above the mean need, rounded up to two digits.
    """
    rows = (needed + 2 * math.sqrt(needed)) / brittle_ratio
    unit: int = 10 ** max(0, math.floor(math.log10(rows)) - 1)
    return math.ceil(rows / unit) * unit
