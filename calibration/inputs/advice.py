"""Warnings about a run whose results hold as they are stated, but may not be the ones wanted."""

import math
from itertools import repeat

import numpy as np

from calibration.inputs.preflight import ROWS_TO_JUDGE, Trial
from guard.bundle.columns import Column
from guard.errors import quote

_UNEVEN_SPREAD = 100
_ROUNDING = 1e-6  # Of a value. A feature that varies less is constant.
_ON_A_SPLIT = 0.05  # The share of rows, from which whole numbers on splits are worth a warning.
_MANY_FEATURES = 100


def find_warnings(trial: Trial, jumps: bool, scaled: bool, search_effort: str | None) -> list[str]:
    """`jumps` says that the logits do, as those of trees, and `scaled` that features have scales.

    `search_effort` is given where the model is attacked without gradients.
    """
    found = (
        _one_class(trial),
        _unchecked_order(trial),
        _units(trial),
        None if scaled else _uneven_features(trial),
        _whole_numbers(trial) if jumps else None,
        search_effort and loose_search(trial.preprocessing.row_shape, search_effort),
    )
    return [warning for warning in found if warning]


def _one_class(trial: Trial) -> str | None:
    if not trial.is_one_class:
        return None
    return (
        "Nearly every row gets the same class, so the results say little of the others: unless "
        "your traffic is so, check --mean and --std."
    )


def _unchecked_order(trial: Trial) -> str | None:
    columns = trial.dataset.columns
    if columns is None or trial.ordered or len(trial.preprocessing.row_shape) != 1:
        return None
    if trial.labels is not None and len(trial.index) >= ROWS_TO_JUDGE:
        return None
    return (
        "The model does not name its features, and too few rows have labels to check them by. "
        f"They are taken in the file's order, {quote(list(columns))}; --columns takes them in the "
        "order that the model was trained on."
    )


def _units(trial: Trial) -> str | None:
    dataset, preprocessing = trial.dataset, trial.preprocessing
    table = preprocessing.table or repeat(Column())
    ranges = zip(preprocessing.feature_bounds or (), table, strict=False)
    if preprocessing.bounds is not None or any(
        high is not None or (low is not None and not column.inferred_minimum)
        for (low, high), column in ranges
    ):
        return None
    if dataset.low == 0 and dataset.high == 1:
        return (
            "The data spans [0, 1] but has no bounds, so attacks may leave that range: "
            "if it cannot be left, give --bounds 0,1."
        )
    if trial.is_in_levels:
        return (
            "The images are levels up to 255 and are not uint8, so --eps is in pixel levels, such "
            "as 2 for 2/255: give --bounds 0,255, or save them as uint8."
        )
    if trial.looks_normalised:
        return (
            "The images look normalised already, so --eps is in those units, and there are no "
            "bounds: for pixel units, give the plain images with --mean and --std."
        )
    return None


def _uneven_features(trial: Trial) -> str | None:
    preprocessing = trial.preprocessing
    is_table = len(trial.dataset.x.shape) == 2 and len(preprocessing.row_shape) == 1
    if not is_table or preprocessing.bounds or len(trial.index) < 10:
        return None
    if preprocessing.has_rules or not set(preprocessing.scale or ()) <= {0, 1}:
        return None  # Tolerances have given the columns their own units.
    rows = np.ma.masked_invalid(preprocessing.arrange(trial.dataset.x[trial.index]).astype(float))
    lengths = np.linalg.norm(rows.filled(0), axis=1)
    if np.allclose(lengths, 1, atol=1e-2):  # Embeddings, whose features share one unit.
        return None
    spread, size = rows.std(axis=0).filled(0), np.abs(rows).max(axis=0).filled(0)
    spread *= (spread > _ROUNDING * size) & (np.array(preprocessing.scale or 1) > 0)
    widest, narrowest = int(spread.argmax()), int(np.where(spread > 0, spread, np.inf).argmin())
    if spread[widest] <= _UNEVEN_SPREAD * spread[narrowest]:
        return None
    first, second = (quote(preprocessing.feature_name(n)) for n in (widest, narrowest))
    return (
        f"The feature {first} varies {spread[widest] / spread[narrowest]:,.0f} times as much as "
        f"{second}, and one eps covers both: give --scale std to measure each by its own spread."
    )


def _whole_numbers(trial: Trial) -> str | None:
    """Where a tree splits at a whole number, a row on it flips by a change that cannot happen.

    Only an array needs this, since a table's whole numbers are found by default.
    """
    preprocessing = trial.preprocessing
    if len(preprocessing.row_shape) != 1 or preprocessing.columns is not None:
        return None
    rows = preprocessing.arrange(trial.dataset.x[trial.index])
    table = preprocessing.table or (Column(),) * rows.shape[1]
    moves = np.array([not each.integer and each.categories is None for each in table])
    moves &= np.array(preprocessing.scale or 1) > 0
    whole = moves & ~(rows > np.floor(rows)).any(axis=0)
    if not whole.any():
        return None
    nudge = whole * _ROUNDING * np.maximum(np.abs(rows), 1)
    jumped = np.zeros(len(rows), bool)
    for nudged in (rows - nudge, rows + nudge):
        logits = trial.logits_of(preprocessing.normalise(nudged.astype(np.float32)))
        jumped |= np.abs(logits - trial.logits).max(axis=1) > 1e-3
    if jumped.mean() < _ON_A_SPLIT:
        return None
    names = [preprocessing.feature_name(number) for number in np.flatnonzero(whole).tolist()]
    return (
        f"The features {quote(names)} are whole numbers, and the model splits right at some, so a "
        "tiny change that cannot happen may flip a row: give --integer auto, or name them with "
        "--integer or --categorical."
    )


def loose_search(row_shape: tuple[int, ...], effort: str) -> str | None:
    count = math.prod(row_shape)
    if count <= _MANY_FEATURES:
        return None
    advice = "." if effort == "thorough" else ": --effort thorough searches longer."
    return (
        f"The model is searched without gradients, and a search among {count:,} features may find "
        f"margins well above the true ones{advice}"
    )
