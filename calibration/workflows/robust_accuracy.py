"""Robust accuracy of a labelled set, from attacks on a part of it."""

from dataclasses import dataclass
from typing import Unpack

import numpy as np

from calibration.data.dataset import DataSource
from calibration.inputs.opening import Inputs
from calibration.inputs.problem import load_problem
from calibration.inputs.settings import Settings
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_margins
from calibration.running.work import Place, working
from calibration.sources.opening import ModelSource
from calibration.stats.split import check_found
from calibration.stats.survey import MIN_ATTACKED_ROWS, count_robust
from calibration.workflows.inheriting import inheriting
from guard.bundle.decision import EXEMPT
from guard.detection.verdicts import logit_margin
from guard.errors import GuardError
from guard.tensors import Array


@dataclass(frozen=True)
class RobustAccuracy:
    """The share of rows that are classified rightly, and are not brittle."""

    robust_accuracy: float
    interval: tuple[float, float]  # For what attacking all of these rows would give.
    confidence: float
    accuracy: float
    rows: int
    attacked_rows: int
    not_found_rows: int  # Of the attacked ones. They count as brittle.
    norm: str
    eps: float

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


@inheriting(lambda precedent: precedent.attack)
def robust_accuracy(
    model: ModelSource,
    data: DataSource,
    *,
    eps: float | None = None,
    attack_rows: int = 500,
    confidence: float = 0.95,
    norm: str = "linf",
    effort: str = "standard",
    seed: int = 0,
    device: str = "cpu",
    ray: str | None = None,
    progress: bool = False,
    **inputs: Unpack[Inputs],
) -> RobustAccuracy:
    """Estimate it as `guard robust-accuracy` does. The other arguments are `calibrate`'s."""
    if eps is None:
        raise GuardError("--eps is missing; give one, such as 2/255, or a bundle as the model")
    settings = Settings(float(eps), norm, effort, confidence=float(confidence), seed=int(seed))
    if attack_rows < MIN_ATTACKED_ROWS:
        raise GuardError(f"--attack-rows is {attack_rows}; give {MIN_ATTACKED_ROWS} or more")
    place = Place(device, ray)
    problem = load_problem(model, data, effort, progress, **inputs)
    settings.check_eps_within(problem.preprocessing)
    if problem.right is None:
        raise GuardError(
            "robust accuracy needs labels; give an .npz with y, a subfolder for each class, "
            "or --label-column"
        )

    right = np.flatnonzero(problem.right)
    threat = ThreatModel.of(norm, problem.preprocessing)
    margins = [np.empty(0)]
    with working(problem, place, progress=progress) as work:

        def attack(some: Array) -> Array:
            found = measure_margins(work, threat, effort, seed, index=right[some])
            margins.append(found.bounds.margin)
            return margins[-1]

        score = np.where(problem.exempt, EXEMPT, logit_margin(problem.decision_scores))[right]
        rng = np.random.default_rng(seed)
        count = count_robust(score, attack, settings.eps, attack_rows, confidence, rng)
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
        norm=norm,
        eps=settings.eps,
    )
