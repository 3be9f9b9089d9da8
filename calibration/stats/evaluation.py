"""Statistics of how well a score tracks the margin, and how well it picks out brittle rows.

A score is an estimated margin, so a low one means brittle. A margin is 0 for a row that no attack
could search around, and infinite for one that has no adversarial example at any distance.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy  # It loads each submodule at its first use, and most commands use none.

from guard.tensors import Array

# Gradients mislead if the search cuts the margin to under `_CLEAR_WIN` of the attack's, on at least
# the share `_MISLEADING` of the rows.
_CLEAR_WIN = 0.9
_MISLEADING = 0.25
_MISLEADING_SURROGATE = 0.5  # Its gradients are known to be rough, so the mean must fall to this.
_TAU_SAMPLE = 1500
_RISK_BINS = 10
_TAIL = 0.025  # Of a 95% interval.


@dataclass(frozen=True)
class RiskBin:
    """One bin of a reliability diagram: its rows' mean risk, and the share that is brittle."""

    rows: int
    mean_risk: float
    brittle_ratio: float


@dataclass(frozen=True)
class CleverCheck:
    """CLEVER compared with the attack, on the rows where both gave a number."""

    rows: int
    kendall_tau: float | None
    median_ratio: float  # CLEVER over the attack's margin.
    above_attack_ratio: float  # On these rows, CLEVER is certainly no lower bound.
    capped_ratio: float  # CLEVER's sampling radius limited its score.
    poor_fit_ratio: float  # No reverse Weibull fits the maxima, at the 5% level.


@dataclass(frozen=True)
class GradientCheck:
    """The test for gradient masking: a gradient-free search against the attack, on a subsample."""

    rows: int
    beaten_rows: int
    misleading: bool  # The search won so often and so clearly that it went on to all rows.

    @property
    def warning(self) -> str | None:
        if not self.beaten_rows:
            return None
        beaten = (
            f"A gradient-free search beat the attack on {self.beaten_rows} of {self.rows} sampled "
            "rows"
        )
        if self.misleading:
            return (
                f"{beaten}: this model's gradients mislead (gradient masking). The search ran on "
                "the other rows too, and its margins are used, but they may still be well above "
                "the true ones."
            )
        return (
            f"{beaten}, and its margins are used there. Gradients may mislead on other rows too; "
            "--effort thorough searches harder."
        )


def is_measured(margin: Array) -> Array:
    """A mask of the rows whose margin is the distance to an adversarial example."""
    measured: Array = (margin != 0) & np.isfinite(margin)
    return measured


def false_positive_rate(brittle_scores: Array, other_scores: Array, recall: float) -> float:
    """The false-positive rate at the lowest threshold that flags `recall` of these brittle rows."""
    threshold = np.quantile(brittle_scores, recall, method="inverted_cdf")
    return float(np.mean(other_scores <= threshold))


def kendall_tau(score: Array, margin: Array) -> float | None:
    """Kendall's tau-b over the rows with a margin, or None where either side is constant."""
    found = is_measured(margin)
    tau = (
        float(scipy.stats.kendalltau(score[found], margin[found]).statistic)
        if found.sum() > 1
        else math.nan
    )
    return None if math.isnan(tau) else tau


def tau_interval(score: Array, margin: Array) -> tuple[float, float] | None:
    """Tau's 95% interval, by the normal approximation for a U-statistic (Hoeffding, 1948)."""
    if (tau := kendall_tau(score, margin)) is None:
        return None
    found = np.flatnonzero(is_measured(margin))
    some = np.random.default_rng(0).permutation(found)[:_TAU_SAMPLE]
    first, second = (np.sign(values[some, None] - values[some]) for values in (score, margin))
    error = 1.96 * 2 * float((first * second).mean(axis=1).std()) / math.sqrt(len(found))
    return max(-1.0, tau - error), min(1.0, tau + error)


def share_interval(count: float, rows: float, among: int = 1) -> tuple[float, float]:
    """The 95% Clopper-Pearson interval for `count` out of `rows`, which need not be whole.

    With `among`, Bonferroni's correction widens it so that that many intervals all hold at once.
    """
    low = scipy.special.betaincinv(count, rows - count + 1, _TAIL / among) if count else 0
    high = (
        scipy.special.betaincinv(count + 1, rows - count, 1 - _TAIL / among) if count < rows else 1
    )
    return float(low), float(high)


def clearly_below(counts: Array, rows: Array, probability: float) -> Array:
    """A mask of the groups whose `counts` of independent `rows` show a rate below `probability`.

    Each group gets an exact one-sided binomial test. The chance of any wrong mark is at most 2.5%,
    however many groups there are, and even if they overlap. The correction is Bonferroni's, over
    only those groups that have enough rows to be marked at all (Tarone, 1990).
    """
    least_p_values = np.sort((1 - probability) ** rows)
    tests = np.arange(1, len(rows) + 1)
    enough = least_p_values.searchsorted(_TAIL / tests, side="right") <= tests
    return np.asarray(scipy.stats.binom.cdf(counts, rows, probability) <= _TAIL / tests[enough][0])


def reliability(risk: Array, brittle: Array) -> list[RiskBin]:
    """The reliability diagram of `risk`: those of ten bins of equal width that hold a row."""
    bins = np.minimum((risk * _RISK_BINS).astype(int), _RISK_BINS - 1)
    return [
        RiskBin(int(inside.sum()), float(risk[inside].mean()), float(brittle[inside].mean()))
        for inside in (bins == number for number in np.unique(bins))
    ]


def calibration_error(bins: list[RiskBin]) -> float:
    """The expected calibration error."""
    errors = [abs(each.mean_risk - each.brittle_ratio) for each in bins]
    return float(np.average(errors, weights=[each.rows for each in bins]))


def check_clever(clever: Array, capped: Array, p_value: Array, margin: Array) -> CleverCheck | None:
    both = ~np.isnan(p_value) & is_measured(margin)
    if not both.any():
        return None
    ratio = clever[both] / margin[both]
    return CleverCheck(
        rows=int(both.sum()),
        kendall_tau=kendall_tau(clever[both], margin[both]),
        median_ratio=float(np.median(ratio)),
        above_attack_ratio=float(np.mean(ratio > 1)),
        capped_ratio=float(np.mean(capped[both])),
        poor_fit_ratio=float(np.mean(p_value[both] < 0.05)),
    )


def check_gradients(searched: Array, attacked: Array, is_surrogate: bool = False) -> GradientCheck:
    """Compare the same rows' margins by the search and by the attack. NaN is no example."""
    attacked = np.where(np.isnan(attacked), np.inf, attacked)
    if is_surrogate:
        nearest = np.fmin(searched, attacked)
        broken = np.isfinite(nearest)
        misleading = nearest[broken].sum() < _MISLEADING_SURROGATE * attacked[broken].sum()
    else:
        misleading = np.mean(searched < _CLEAR_WIN * attacked) >= _MISLEADING
    return GradientCheck(len(searched), int(np.sum(searched < attacked)), bool(misleading))
