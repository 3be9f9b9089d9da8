"""Estimating how many rows are robust, from attacks on a few of them and a free score on all.

A random pilot, of a tenth of the attacks, gives each row a probability of being robust, given its
score. The other attacks are importance-sampled, mostly where that is uncertain. The estimate is the
sum of the probabilities, corrected by the draws' errors, each weighted by how rarely its row is
drawn. So a poor score costs precision, and adds no bias of note.

The interval comes from betting on each draw (Waudby-Smith and Ramdas, arXiv 2010.09686). It holds
for any score and any number of draws, where a normal interval fails once errors are rare, and it is
usually wider than it needs to be. It is an interval for what attacking all of these rows would
give, and leaves out the error of taking them for the traffic.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp

from guard.tensors import Array

_PILOT_SHARE = 0.1
_EVEN_SHARE = 0.45  # This share of draws is uniform, in case a row defies its score.
# The capital is split between bettors. A good score favours the bold one, who so gets the most.
_STAKES, _CAPITAL = np.array([0.1, 0.35, 0.9]), np.array([0.1, 0.15, 0.75])


@dataclass(frozen=True)
class Count:
    """An estimated number of robust rows, its interval, and how many rows were attacked for it."""

    estimate: float
    low: float
    high: float
    attacked: int


def count_robust(
    score: Array,
    attack: Callable[[Array], Array],
    eps: float,
    budget: int,
    confidence: float,
    rng: np.random.Generator,
) -> Count:
    """Estimate how many of the rows with these scores have a margin above `eps`.

    `attack` gives the margins of the rows at an index, and is asked for `budget` rows in all. If
    there are no more rows than that, the count is exact.
    """
    if len(score) <= budget:
        robust = float(np.sum(attack(np.arange(len(score))) > eps)) if len(score) else 0.0
        return Count(robust, robust, robust, len(score))
    pilot, rest = np.split(rng.permutation(len(score)), [round(_PILOT_SHARE * budget)])
    pilot_margin = attack(pilot)
    p_robust = _probability_robust(score[rest], score[pilot], pilot_margin, eps)
    uncertainty = np.sqrt(p_robust * (1 - p_robust)) + 1e-9
    chance = _EVEN_SHARE / len(rest) + (1 - _EVEN_SHARE) * uncertainty / uncertainty.sum()

    draws = _draw(chance, budget - len(pilot), rng)
    drawn, which = np.unique(draws, return_inverse=True)
    robust_rows = attack(rest[drawn]) > eps
    errors = (robust_rows[which] - p_robust[draws]) / chance[draws]
    alpha = (1 - confidence) / 2
    low = _lower_bound(errors, float(np.min(-p_robust / chance)), alpha)
    high = -_lower_bound(-errors, float(np.min((p_robust - 1) / chance)), alpha)

    counts = np.sum(pilot_margin > eps) + p_robust.sum() + np.array([errors.mean(), low, high])
    seen = np.sum(pilot_margin > eps) + robust_rows.sum()
    estimate, low, high = counts.clip(seen, seen + len(score) - budget).tolist()
    return Count(estimate, min(low, estimate), max(high, estimate), budget)


def _probability_robust(score: Array, pilot_score: Array, pilot_margin: Array, eps: float) -> Array:
    """Each row's probability of being robust, from the pilot's ratios of margin to score."""
    tiny = np.finfo(np.float32).tiny
    ratios = np.sort(pilot_margin.astype(float) / np.maximum(pilot_score, tiny))
    needed = eps / np.maximum(score, tiny).astype(float)
    probability: Array = 1 - ratios.searchsorted(needed, side="right") / len(ratios)
    return probability


def _draw(chance: Array, distinct: int, rng: np.random.Generator) -> Array:
    """Draw rows with replacement until `distinct` different ones are in. A repeat is free."""
    draws = np.arange(0)
    while len(firsts := np.unique(draws, return_index=True)[1]) < distinct:
        draws = np.append(draws, rng.choice(len(chance), distinct, p=chance))
    return draws[: np.sort(firsts)[distinct - 1] + 1]


def _lower_bound(values: Array, least: float, alpha: float) -> float:
    """A lower bound at level `alpha` on the mean of independent values of at least `least`.

    Bets that the values exceed a mean are fair if it is the true one, and then multiply the capital
    by `1 / alpha` with probability at most `alpha`, whenever the draws stop (Ville's inequality).
    """
    above = values - least

    def winnings(mean: float) -> float:
        growth = np.log1p(_STAKES[:, None] * (above / mean - 1)).sum(axis=1)
        return float(logsumexp(growth, b=_CAPITAL) + np.log(alpha))

    smallest = 1e-12 * above.mean()
    if smallest <= 0 or winnings(smallest) <= 0:
        return least
    return least + float(brentq(winnings, smallest, above.mean()))
