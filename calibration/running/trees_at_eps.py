"""Verifying the rows of a tree model at one eps, which costs a fraction of their whole margins."""

import math
from dataclasses import replace

import numpy as np

from calibration.margins.margin_bounds import MarginBounds
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.margin_file import margin_columns, margin_header
from calibration.running.measure import Margins, measure_by_attack, measure_margins
from calibration.running.proofs import attack_proven_rows, verify_at
from calibration.running.work import Work
from calibration.stats.flag_share import eps_of_quantile
from guard.detection.verdicts import logit_margin
from guard.tensors import Array

# A whole margin takes longer the more leaves there are, so rows times leaves are limited.
ROWS_TIMES_LEAVES, FEWEST_SAMPLED = 10_000_000, 300
_PILOT_ROWS = 16
_WIDENING, _MOST_STEPS = 1.5, 40
# The search for an eps ends with whole margins for the rows that are this few, or this close.
_FEW_ROWS, _CLOSE = 16, 1.001


def verified_bounds(
    work: Work, threat: ThreatModel, eps: float, effort: str, seed: int, checked: int | None
) -> MarginBounds:
    """Bounds that say only on which side of eps each row lies.

    An attack takes the undecided rows, and the `checked` proven ones with the least logit margin.
    If `checked` is None, it takes all proven rows.
    """
    problem, at_eps = work.problem, np.float32(eps)
    rows = np.arange(len(problem))
    confirmed, proven = verify_at(work, threat.norm_name, eps, rows)
    counted = rows[proven & ~problem.exempt]
    nearest = counted[logit_margin(problem.decision_scores[counted]).argsort(kind="stable")]
    attacked = np.union1d(rows[~confirmed & ~proven], nearest[:checked])

    upper = np.where(confirmed, at_eps, np.float32("inf"))
    searched = confirmed | proven
    if len(attacked):
        found = measure_by_attack(work, threat, effort, seed, index=attacked)
        upper[attacked] = found.bounds.upper
        searched[attacked] |= found.bounds.searched
    lower = np.where(proven, np.nextafter(at_eps, np.float32("inf")), 0)
    return MarginBounds(lower, upper, searched, np.zeros_like(searched), has_margins=False)


def margin_sample(work: Work, leaves: int) -> Array | None:
    """The random rows that get whole margins where a proven flag has many. None stands for all.

    The flag itself needs none, and each takes about a hundred times as long as a verdict at eps.
    `leaves` are those of all the trees.
    """
    rows, most = len(work.problem), max(FEWEST_SAMPLED, ROWS_TIMES_LEAVES // leaves)
    if rows <= 2 * most:
        return None
    return np.flatnonzero(np.isin(work.first_copies(), work.subsample(np.arange(rows), most)))


def measure_trees_at_eps(
    work: Work, threat: ThreatModel, eps: float, effort: str, seed: int, sample: Array | None = None
) -> Margins:
    """Verify all rows at eps, and add estimates of their margins that give a scorer its scale.

    The rows at `sample` get their whole margins in place of estimates.
    """
    problem = work.problem
    bounds = verified_bounds(work, threat, eps, effort, seed, checked=0)
    attack_proven_rows(work, threat, np.flatnonzero(bounds.lower), eps)
    counts = bounds.searched & ~problem.exempt
    estimate = np.full(len(problem), np.nan, np.float32)
    gaps = logit_margin(problem.decision_scores[counts])
    estimate[counts] = _estimates(gaps, bounds.brittle(eps)[counts], np.float32(eps))
    bounds = replace(bounds, estimate=estimate)
    if sample is not None:
        whole = measure_margins(work, threat, effort, seed, index=sample)
        bounds = _with_sample(bounds, estimate, sample, whole.bounds)
    parts = {"lower_bound": bounds.lower, "upper_bound": bounds.upper}
    parts |= {"estimate": bounds.margin, "settled": ~problem.exempt}
    margin = np.where(bounds.searched, bounds.upper, np.float32("nan"))
    return Margins(
        bounds,
        margin_header(work, threat, [], method="attack", effort=effort, seed=seed, only_eps=eps),
        margin_columns(work, np.arange(len(problem)), margin, parts),
    )


def eps_by_verdicts(work: Work, threat: ThreatModel, share: float, effort: str, seed: int) -> float:
    """Bisect for the eps at which `share` of the rows are brittle, as `eps_of_quantile` gives it.

    Only a few random rows and those near the answer get their whole margins.
    """
    rows = np.flatnonzero(~work.problem.exempt)
    pilot = measure_margins(work, threat, effort, seed, index=work.subsample(rows, _PILOT_ROWS))
    found = pilot.bounds.found[np.isfinite(pilot.bounds.found)]
    eps = float(np.quantile(found, share)) if len(found) else 1.0
    margin = np.full(len(work.problem), np.inf, np.float32)
    brittle, low, high = rows[:0], 0.0, math.inf  # Only `rows` can have a margin between the two.
    for _ in range(_MOST_STEPS):
        if len(rows) <= _FEW_ROWS or high <= _CLOSE * low:
            break
        eps = float(np.float32(eps))
        proven = verify_at(work, threat.norm_name, eps, rows)[1]
        if len(brittle) + np.sum(~proven) > share * len(margin):
            rows, high = rows[~proven], eps
        else:
            brittle, rows, low = np.append(brittle, rows[~proven]), rows[proven], eps
        middle = math.sqrt(low * high) or high / _WIDENING
        eps = _WIDENING * low if high == math.inf else middle
    margin[brittle] = low
    if len(rows):
        margin[rows] = measure_margins(work, threat, effort, seed, index=rows).bounds.margin
    return eps_of_quantile(margin, share)


def _with_sample(
    at_eps: MarginBounds, estimate: Array, index: Array, whole: MarginBounds
) -> MarginBounds:
    """The bounds `at_eps`, tightened at `index` by `whole`, where no `estimate` is needed then."""
    lower, upper, searched = at_eps.lower.copy(), at_eps.upper.copy(), at_eps.searched.copy()
    upper[index] = np.minimum(upper[index], whole.upper)
    lower[index] = np.maximum(lower[index], whole.lower).clip(None, upper[index])
    searched[index] |= whole.searched
    sample = np.isin(np.arange(len(lower)), index)
    estimate = np.where(sample, np.float32("nan"), estimate)
    return MarginBounds(lower, upper, searched, at_eps.flat, estimate, sample=sample)


def _estimates(gaps: Array, brittle: Array, eps: np.float32) -> Array:
    """The logit margins, scaled so that as many are within eps as there are `brittle` rows.

    One that lands on the wrong side of eps is mirrored in it.
    """
    if not len(gaps):
        return gaps
    gaps = gaps.astype(np.float64).clip(1e-12)
    ratio = gaps / np.quantile(gaps, brittle.mean())
    ratio = np.where(brittle == (ratio <= 1), ratio, 1 / ratio).clip(1e-6, 1e6)
    estimate = (eps * ratio).astype(np.float32)
    above = np.maximum(estimate, np.nextafter(eps, np.float32("inf")))
    return np.asarray(np.where(brittle, estimate, above))
