"""How good a scorer is, what is weak about a calibration, and which scorer would do better.

The figures are those that the literature on margin consistency reports.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from sklearn.metrics import average_precision_score, roc_auc_score

from calibration.stats.evaluation import false_positive_rate, kendall_tau, tau_interval
from guard.tensors import Array

SCORER_NAMES = {
    "logit": "logit margin",
    "pseudo": "pseudo-margin",
    "gradient": "gradient scorer",
    "cascade": "cascade",
    "verified": "verified scorer",
}
_WEAK_CONSISTENCY = 0.75
_HIGH_FALSE_POSITIVE_RATE = 0.5
_FEW_UNDECIDED = 0.05
_MANY_UNDECIDED = (
    "The verified scorer cannot prove {:.0%} of the rows that are not brittle, so it flags them. "
    "For trees, a larger --max-nodes proves more, and takes longer. Another --scorer trades the "
    "proof for a statistical promise."
)
# Another scorer is worth naming if it cuts false flags to this share, and by this much.
_CLEAR_CUT, _LEAST_CUT = 0.8, 0.005


@dataclass(frozen=True)
class Quality:
    """One scorer's figures on the held-out rows, which report.json has under `scorers`."""

    kendall_tau: float | None  # Margin consistency.
    auroc: float | None  # These two are None where no row is brittle.
    aupr: float | None
    fpr_at_95_recall: float  # At a plain 95% recall on these rows, which guarantees nothing.
    kendall_tau_interval: tuple[float, float] | None = None  # 95%.
    # CPU time of the model and the scorer over the plain model's, on one thread. It is timed in
    # batches of 32 rows, or of 2 for a large model.
    cost: float | None = None
    false_positive_rate: float | None = None  # At the threshold that the promise would give it.


def quality(score: Array, margin: Array, eps: float, cost: float | None = None) -> Quality:
    brittle = margin <= eps
    if not brittle.any():
        return Quality(kendall_tau(score, margin), None, None, 0, tau_interval(score, margin), cost)
    return Quality(
        kendall_tau=kendall_tau(score, margin),
        auroc=float(roc_auc_score(brittle, -score)),
        aupr=float(average_precision_score(brittle, -score)),
        fpr_at_95_recall=false_positive_rate(score[brittle], score[~brittle], 0.95),
        kendall_tau_interval=tau_interval(score, margin),
        cost=cost,
    )


def weaknesses(in_use: str, scorers: Mapping[str, Quality], false_positives: float) -> list[str]:
    """Warnings about the scorer `in_use`, whose served false-positive rate is `false_positives`."""
    found = []
    if in_use == "verified":
        return [_MANY_UNDECIDED.format(false_positives)] if false_positives > _FEW_UNDECIDED else []
    if is_weak(scorers[in_use]):
        found.append(
            f"Margin consistency is weak: the {SCORER_NAMES[in_use]} ranks this model's margins "
            "poorly. The promise holds, at the price of more false flags. "
            + (better_scorer(in_use, scorers) or _nothing_better(in_use, scorers))
        )
    if false_positives > _HIGH_FALSE_POSITIVE_RATE:
        found.append(
            "Most rows that are not brittle will be flagged too. "
            "More rows, or a lower --recall, may help."
        )
    return found


def is_weak(quality: Quality) -> bool:
    return quality.kendall_tau is not None and quality.kendall_tau < _WEAK_CONSISTENCY


def better_scorer(in_use: str, scorers: Mapping[str, Quality]) -> str | None:
    """A sentence on the cheapest scorer that is about as good as the best, if that is better."""
    rates = {name: quality.fpr_at_95_recall for name, quality in scorers.items()}

    def clearly_below(rate: float, other: float) -> bool:
        return rate < min(_CLEAR_CUT * other, other - _LEAST_CUT)

    # The rate at one recall is the steadier guide, but the served one is what a reader will get.
    served = scorers[in_use].false_positive_rate or 0
    for name in ("logit", "pseudo", "cascade", "gradient"):
        rate = rates.get(name, 1)
        if clearly_below(rate, rates[in_use]) and not clearly_below(min(rates.values()), rate):
            theirs = scorers[name].false_positive_rate or 0
            if theirs < served:
                return f"--scorer {name} would cut false flags from {served:.1%} to {theirs:.1%}."
    return None


def _nothing_better(in_use: str, scorers: Mapping[str, Quality]) -> str:
    if "pseudo" not in scorers:
        return (
            "--scorer pseudo, which was not tried, may do better. It needs more rows than the "
            "guarantee alone does."
        )
    best = min(scorers, key=lambda name: scorers[name].fpr_at_95_recall)
    if best == in_use:
        return f"Of the scorers that were tried, --scorer {best} is still the best."
    return f"--scorer {best} did better, but only slightly."
