"""Estimating the share of traffic that a bundle will not cover.

Calibration learns from its sample which categories occur, and which columns may be missing,
fractional, negative or other than 0 and 1. The sample therefore covers itself, and counting its
uncovered rows would say nothing. A row counts here if it would be uncovered had it been left out
of the sample: the Good-Turing estimate (Good, Biometrika, 1953). A column's only fraction, negative
number or number above 1 always counts, so the estimate errs on the high side.
"""

import math
from collections.abc import Iterator

import numpy as np

from calibration.data.dataset import Dataset
from calibration.inputs.survey import Survey
from calibration.stats.evaluation import share_interval
from guard.bundle.columns import Column
from guard.bundle.preprocessing import Preprocessing
from guard.tensors import Array

_Z = 1.96  # Standard deviations to each end of a 95% interval.


def uncovered_share(
    preprocessing: Preprocessing, dataset: Dataset
) -> tuple[float, tuple[float, float]]:
    """The estimated share of like traffic that is uncovered, and its approximate 95% interval.

    The true share varies with the sample too, which a binomial interval leaves out. That adds the
    rows whose rarest trait occurs twice to the count's variance (Esty, Annals of Statistics, 1983).
    """
    others = _rows_alike(preprocessing, dataset)
    count = dataset.left_out.uncovered + int((others <= 0).sum())
    rows = dataset.left_out.uncovered + len(dataset)
    share, (low, high) = count / rows, share_interval(count, rows)
    if pairs := int((others == 1).sum()):
        more = _Z * math.sqrt(pairs) / rows
        low = max(0.0, share - math.hypot(share - low, more))
        high = min(1.0, share + math.hypot(high - share, more))
    return share, (low, high)


def _rows_alike(preprocessing: Preprocessing, dataset: Dataset) -> Array:
    """For each row, how many others share the rarest of its traits that calibration learns."""
    others = np.full(len(dataset), np.inf)
    if len(preprocessing.row_shape) != 1:
        return others
    survey = Survey(preprocessing, dataset)
    if preprocessing.table is None and not survey.has_defaults:
        return others
    # A chunk at a time, the first pass counts each trait and the second looks the counts up.
    counts: dict[int, Array] = {}
    for rows in survey.chunks():
        for trait, (kinds, size) in enumerate(_traits(survey, rows)):
            counts[trait] = counts.get(trait, 0) + np.bincount(kinds, minlength=size + 2)
    start = 0
    for rows in survey.chunks():
        own, start = others[start : start + len(rows)], start + len(rows)
        for trait, (kinds, size) in enumerate(_traits(survey, rows)):
            np.minimum(own, np.r_[np.inf, counts[trait][1 : size + 1] - 1, 0][kinds], out=own)
    return others


def _traits(survey: Survey, rows: Array) -> Iterator[tuple[Array, int]]:
    """Each trait's kind in every row, and its number of kinds.

    Kinds count from 1. A row without the trait has 0, and one past the last is uncovered as it is.
    """
    preprocessing = survey.preprocessing
    table = preprocessing.table or (Column(),) * rows.shape[1]
    groups = preprocessing.relations.one_hot if preprocessing.relations else ()
    dummies = {name for group in groups for name in group.columns}
    for place, (column, values) in enumerate(zip(table, rows.T, strict=True)):
        if column.has_missing:
            yield np.isnan(values).astype(int), 1
        if survey.names[place] in dummies:
            continue
        if column.seen is not None:
            seen = np.array(column.seen)
            kinds = np.where(np.isin(values, seen), seen.searchsorted(values), len(seen)) + 1
            yield np.where(np.isnan(values), 0, kinds), len(seen)
        elif survey.has_defaults and (preprocessing.scale is None or preprocessing.scale[place]):
            for has_it in (values > np.floor(values), values < 0, values > 1):
                yield has_it.astype(int), 1
