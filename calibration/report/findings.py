"""The arrays and results that a report is made from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from calibration.inputs.problem import Problem
from calibration.margins.margin_bounds import MarginBounds
from calibration.report.evasion import Evasion
from calibration.report.everyday import EverydayChange
from calibration.report.examples import Exhibit
from calibration.report.explanations import FeatureFigures
from calibration.running.measure import Margins
from calibration.stats.evaluation import GradientCheck
from calibration.stats.proofs import ProofFigures
from calibration.stats.triage import Triage
from guard.bundle.manifest import Manifest
from guard.detection.rules import Rule
from guard.tensors import Array


@dataclass(frozen=True)
class Findings:
    """The raw results of a calibration, from which `make_report` computes the figures."""

    problem: Problem
    manifest: Manifest
    eps_range: tuple[float, float] | None
    triage: Triage | None
    bounds: MarginBounds  # Of all rows.
    repeated_rows: int
    gradient_check: GradientCheck | None
    held_out: Array  # Row numbers. Scores and the masks below have an entry for each.
    unseen: Array  # As in `Split`.
    scores: Mapping[str, Array]  # By scorer.
    logits_only_score: Array
    costs: Mapping[str, float]  # By scorer, in passes of the plain model.
    gradient_ratio: float | None
    cascade_probes: bool
    why_no_gradients: str | None
    clever_rows: Array
    clever: Margins | None  # Only where the model has true gradients.
    evasion: Evasion | None  # Only where it has gradients, its own or a surrogate's.
    everyday_changes: list[EverydayChange]  # Only for images.
    exhibits: list[Exhibit]
    features: list[FeatureFigures]  # Only for a table.
    proofs: ProofFigures | None  # For trees, and for a network with --prove.

    @property
    def score(self) -> Array:
        return self.scores[self.manifest.scorer]

    @property
    def brittle(self) -> Array:
        return self.bounds.brittle(self.manifest.eps)[self.held_out]

    @property
    def rule(self) -> Rule:
        return Rule(self.manifest.eps, self.manifest.threshold, self.manifest.risk)

    @property
    def risk(self) -> Array:
        """Each held-out row's risk as served. The verified scorer's is 0 or 1 unless undecided."""
        if not self.manifest.guarantee.proven:
            return self.rule.risk(self.score)
        undecided = self.flagged & ~self.brittle
        return np.where(undecided, self.rule.risk(self.score), self.flagged)

    @property
    def flagged(self) -> Array:
        return self.rule.brittle(self.score)

    def robust_ratio(self, eps: float, rows: Array | slice = slice(None)) -> float:
        """The share of the `rows` that are not brittle at `eps`, and with labels also correct."""
        robust = ~self.bounds.brittle(eps)
        right = self.problem.right
        return float((robust if right is None else robust & right)[rows].mean())
