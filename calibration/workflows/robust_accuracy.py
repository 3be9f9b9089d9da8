"""Robust accuracy of a labelled set, from attacks on a part of it.

`calibration.stats.robust_count` chooses the rows and gives the interval. That interval is for these
rows, and leaves out the error of taking them for the traffic.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from calibration.config import RobustAccuracySettings
from calibration.data.dataset import DataSource
from calibration.inputs.base_config import resolve
from calibration.inputs.problem import open_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.memory import naming_lack_of_memory
from calibration.running.measure import measure_margins
from calibration.running.work import ComputeTarget, working
from calibration.sources.opening import ModelSource
from calibration.stats.robust_count import count_robust
from calibration.stats.split import check_found
from guard.bundle.decision import EXEMPT
from guard.detection.verdicts import logit_margin
from guard.errors import GuardError, needs_extra
from guard.tensors import Array


@dataclass(frozen=True)
class RobustAccuracy:
    """The share of rows that are classified rightly, and are not brittle."""

    robust_accuracy: float
    """The estimated share of all rows that are classified rightly and are not brittle."""
    interval: tuple[float, float]
    """The interval for the share that attacking all of these rows would give."""
    confidence: float
    """The confidence of that interval."""
    accuracy: float
    """The share of rows that are classified rightly."""
    rows: int
    """The number of rows in the data."""
    attacked_rows: int
    """The number of rows that were attacked."""
    not_found_rows: int
    """The attacked rows around which no attack could search. They count as brittle."""
    norm: str
    """The norm in which changes were measured."""
    eps: float
    """The size of change, in data units, within which a flip makes a row brittle."""

    def __str__(self) -> str:
        low, high = self.interval
        how = (
            f"With {100 * self.confidence:g}% confidence, attacking every row would give "
            f"{low:.1%} to {high:.1%}."
            if low < high
            else "Every rightly classified row was attacked."
        )
        return (
            f"Robust accuracy at {self.norm.capitalize()} eps {self.eps:.4g} is "
            f"{self.robust_accuracy:.1%}, from attacks on {self.attacked_rows:,} of {self.rows:,} "
            f"rows.\n{how}\nPlain accuracy is {self.accuracy:.1%}."
        ) + (
            f" No attack could search around {self.not_found_rows:,} rows, which count as brittle."
            if self.not_found_rows
            else ""
        )


@RobustAccuracySettings.as_keywords
@needs_extra("calibrate")
@naming_lack_of_memory()
def robust_accuracy(
    model: ModelSource,
    data: DataSource,
    *,
    progress: bool = False,
    **keywords: Any,
) -> RobustAccuracy:
    """Estimate robust accuracy, as `guard robust-accuracy` does.

    `model`, `data` and the keywords take the same forms as in `calibrate`. `data` needs labels.
    """
    settings, base = resolve(RobustAccuracySettings, model, keywords)
    compute = ComputeTarget(settings.device, settings.ray)
    problem = open_problem(model, data, settings, base, progress)
    settings.check_eps_within(problem.preprocessing)
    if problem.right is None:
        raise GuardError(
            "robust accuracy needs labels; give an .npz with y, a subfolder for each class, "
            "or --label-column"
        )

    right = np.flatnonzero(problem.right)
    threat = ThreatModel.of(settings.norm, problem.preprocessing)
    margins = [np.empty(0)]
    with working(problem, compute, progress=progress) as work:

        def attack(some: Array) -> Array:
            found = measure_margins(work, threat, settings.effort, settings.seed, index=right[some])
            margins.append(found.bounds.margin)
            return margins[-1]

        score = np.where(problem.exempt, EXEMPT, logit_margin(problem.decision_scores))[right]
        rng = np.random.default_rng(settings.seed)
        count = count_robust(
            score, attack, settings.eps, settings.attack_rows, settings.confidence, rng
        )
    check_found(margin := np.concatenate(margins))
    rows = len(problem)
    return RobustAccuracy(
        robust_accuracy=count.estimate / rows,
        interval=(count.low / rows, count.high / rows),
        confidence=settings.confidence,
        accuracy=len(right) / rows,
        rows=rows,
        attacked_rows=count.attacked,
        not_found_rows=int(np.sum(margin == 0)),
        norm=settings.norm,
        eps=settings.eps,
    )
