"""How good a scorer is, in the figures that the margin-consistency literature reports."""

from dataclasses import dataclass

from sklearn.metrics import average_precision_score, roc_auc_score

from calibration.stats.evaluation import false_positive_rate, kendall_tau, tau_interval
from guard.tensors import Array


@dataclass(frozen=True)
class Quality:
    kendall_tau: float | None  # Margin consistency.
    auroc: float | None  # These two are None where no row is brittle.
    aupr: float | None
    fpr_at_95_recall: float
    kendall_tau_interval: tuple[float, float] | None = None  # 95%.
    cost: float | None = None  # CPU time of the model and the scorer, over the plain model's.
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
