"""Which rows make the scorer, and which are held out to set its threshold.

The split looks at which rows are brittle, and never at a score. So the held-out brittle rows are
still a fair sample of brittle inputs, which is all that the guarantee needs.
"""

import math
from dataclasses import dataclass

import numpy as np

from calibration.stats.evaluation import is_brittle
from guard.errors import GuardError
from guard.tensors import Array

MIN_OTHER_ROWS = 10  # Not brittle. Fewer say nothing of false flags or of the risk.
MIN_ROWS_TO_LEARN = 400
_MAX_ROWS_TO_FIT = 8000  # More would cost time and memory, and do more good held out.
_MAX_NOT_FOUND_RATIO = 0.05
_FAR_OUT = 5
_MUST_LEARN = ("pseudo", "cascade")


@dataclass(frozen=True)
class Split:
    """Row numbers. `fit` is empty where nothing is learned."""

    fit: Array
    held_out: Array


def split_rows(
    margin: Array, eps: float, scorer: str, needed: int, rng: np.random.Generator
) -> Split:
    """Half and half if a scorer is to be learned. `needed` brittle rows are always held out."""
    brittle = is_brittle(margin, eps)
    _check_margins(margin, eps, 2 * needed if scorer in _MUST_LEARN else needed)
    enough_to_learn = len(margin) >= MIN_ROWS_TO_LEARN and brittle.sum() >= 2 * needed
    if scorer == "logit" or not enough_to_learn:
        return Split(np.arange(0), np.arange(len(margin)))
    groups = [rng.permutation(np.flatnonzero(kind)) for kind in (brittle, ~brittle)]
    share = min(0.5, _MAX_ROWS_TO_FIT / len(margin))
    fit = np.sort(np.concatenate([group[: max(1, int(share * len(group)))] for group in groups]))
    return Split(fit, np.setdiff1d(np.arange(len(margin)), fit))


def check_row_count(rows: int, scorer: str, needed: int, kind: str = "rows") -> None:
    """Refuse data that is too small, whatever its margins turn out to be."""
    if rows < needed + MIN_OTHER_ROWS:
        raise GuardError(
            f"the data has {rows} {kind}, but the guarantee needs {needed} that are brittle; "
            f"if a fifth of them are, give about {_rows_for(needed, 0.2)} rows"
        )
    if scorer in _MUST_LEARN and rows < MIN_ROWS_TO_LEARN:
        raise GuardError(
            f"the data has {rows} {kind}, but --scorer {scorer} needs {MIN_ROWS_TO_LEARN}; "
            "give more, or use --scorer logit"
        )


def check_pilot(margin: Array, eps: float, rows: int, needed: int) -> None:
    """Refuse an eps that a few random rows' margins show to be far out, as in the wrong units."""
    if np.isnan(margin).any():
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
            f"{_rows_for(needed, eps / median)} rows"
        )


def check_found(margin: Array) -> None:
    rows, missing = len(margin), int(np.isnan(margin).sum())
    if missing > _MAX_NOT_FOUND_RATIO * rows:
        raise GuardError(
            f"the attack found no example for {missing} of {rows} rows, over the limit of "
            f"{_MAX_NOT_FOUND_RATIO:.0%}; the model's gradients vanish or mislead, so check "
            "--mean, --std and --bounds, or try --effort thorough"
        )


def _check_margins(margin: Array, eps: float, needed: int) -> None:
    check_found(margin)
    rows, brittle = len(margin), int(is_brittle(margin, eps).sum())
    if rows - brittle < MIN_OTHER_ROWS:
        raise GuardError(
            f"{brittle} of {rows} rows are brittle at eps {eps:.4g}, so a flag would say nothing; "
            f"give a smaller --eps, in data units (the median margin is {np.nanmedian(margin):.3g})"
        )
    if brittle < needed:
        # With none seen, one in `rows` is as good a guess at the rate as the data allows.
        remedy = f"give about {_rows_for(needed, max(brittle, 1) / rows)} rows"
        remedy += "" if brittle else " or more"
        if rows >= needed + MIN_OTHER_ROWS:
            enough = np.sort(np.nan_to_num(margin))[needed - 1]
            remedy += f", or raise --eps to {enough * 1.01:.3g}"
        raise GuardError(
            f"only {brittle} of {rows} rows are brittle at eps {eps:.4g}, and the guarantee "
            f"needs {needed}; {remedy}"
        )


def _rows_for(needed: int, brittle_ratio: float) -> int:
    """Two standard deviations above the mean need, rounded up to two digits."""
    rows = (needed + 2 * math.sqrt(needed)) / brittle_ratio
    unit: int = 10 ** max(0, math.floor(math.log10(rows)) - 1)
    return math.ceil(rows / unit) * unit
