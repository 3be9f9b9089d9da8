"""Settling the rows of a tree model at eps, with an attack that owes nothing to the proofs."""

import numpy as np

from calibration.margins.margin_bounds import MarginBounds
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.measure import measure_by_attack
from calibration.running.proofs import verify_at
from calibration.running.work import Work
from guard.bundle.manifest import Manifest
from guard.detection.verdicts import logit_margin

_CHECKED_ROWS = 32


def settle_trees(work: Work, manifest: Manifest, effort: str, full: bool) -> MarginBounds:
    """The bounds say only on which side of eps a row lies.

    The attack takes the undecided rows, and the proven ones with the least logit margin, or if
    `full` all of them. Without it, an audit would hold the verified scorer only to itself.
    """
    problem = work.problem
    eps = np.float32(manifest.eps)
    rows = np.arange(len(problem))
    confirmed, proven = verify_at(work, manifest.norm, manifest.eps, rows)
    counted = rows[proven & ~problem.exempt]
    nearest = counted[logit_margin(problem.decision_scores[counted]).argsort(kind="stable")]
    attacked = np.union1d(rows[~confirmed & ~proven], nearest[: None if full else _CHECKED_ROWS])

    upper = np.where(confirmed, eps, np.float32("inf"))
    searched = confirmed | proven
    if len(attacked):
        threat = ThreatModel.of(manifest.norm, manifest.preprocessing)
        found = measure_by_attack(work, threat, effort, manifest.seed, index=attacked)
        upper[attacked] = found.bounds.upper
        searched[attacked] |= found.bounds.searched
    lower = np.where(proven, np.nextafter(eps, np.float32("inf")), 0)
    return MarginBounds(lower, upper, searched, np.zeros_like(searched))
