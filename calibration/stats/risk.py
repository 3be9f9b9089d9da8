"""Fitting the curve that turns an estimated margin into the probability of being brittle.

The curve is fitted on the held-out rows. It is an estimate, and no part of the guarantee.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from guard.bundle.decision import EXEMPT
from guard.bundle.manifest import RiskCurve
from guard.detection.rules import relative_margin
from guard.tensors import Array

_PENALTY = 0.005  # It keeps the slopes finite where the score is never wrong.


def fit_risk(score: Array, brittle: Array, eps: float) -> RiskCurve:
    """Logistic regression on the score and its log, held to a curve that never rises.

    The log alone, as in Platt scaling, leaves a loose scorer's risk too high far from eps.
    """
    judged = score < EXEMPT
    score, brittle = score[judged], brittle[judged]
    relative = relative_margin(score.astype(np.float64), eps)
    terms = np.stack([np.log(relative), np.ones_like(relative), relative - 1], axis=1)
    penalty = np.array([_PENALTY, 0, _PENALTY])

    def loss(weights: Array) -> tuple[float, Array]:
        log_odds = terms @ weights
        value = np.sum(np.logaddexp(0, log_odds) - brittle * log_odds) + penalty @ weights**2
        return value, (expit(log_odds) - brittle) @ terms + 2 * penalty * weights

    bounds = [(None, 0), (None, None), (None, 0)]
    return RiskCurve(*minimize(loss, [-1, 0, -1], jac=True, bounds=bounds).x.tolist())
