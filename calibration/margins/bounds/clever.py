"""CLEVER (Weng et al., arXiv 1801.10578): an estimate of a lower bound on the margin.

Each logit gap is divided by a local Lipschitz constant. That constant is the endpoint of a reverse
Weibull distribution, fitted to batch maxima of the gradient's dual norm at uniform points of the
ball, clipped to the bounds. The score is the least such quotient, capped at the radius.

The score is no certificate. Sampling can miss the steepest point of the ball, and an attack then
beats it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from calibration.margins.bounds.sampling import Sampling, Score
from calibration.margins.bounds.weibull import fit_reverse_weibull
from calibration.margins.criterion import Criterion
from calibration.margins.threats.balls import row_generator, sample_ball
from calibration.margins.threats.norms import Norm
from calibration.margins.threats.space import Space
from calibration.margins.threats.threat_model import ThreatModel
from calibration.models.classifier import Classifier
from guard.tensors import Array

_RANKED = 99  # Rivals whose first-order distance is taken: those with the highest logits.
_SAMPLED = 9  # The nearest of those, which for up to ten classes is all.
# A rival is sampled no more once it could not be the nearest, even if it proved steeper than any
# sample so far by this share of their range.
_SLOPE_ALLOWANCE = 0.5
SAMPLES_TO_DROP = 32  # Fewer say too little of that range.
_RADIUS_OVER_FIRST_ORDER = 2


def clever(classifier: Classifier, x: Array, threat: ThreatModel, sampling: Sampling) -> Score:
    """The CLEVER score of one row [features]."""
    norm = threat.norm
    centre = torch.tensor(x[None]).to(classifier.device)
    weights, gaps = _gaps(classifier, x, sampling.target)
    if not len(gaps):
        return Score()
    radius = sampling.radius
    if radius is None or len(gaps) > _SAMPLED:
        first_order = _distances(gaps, _slopes(classifier, centre, weights, norm)[:, 0])
        radius = radius or _RADIUS_OVER_FIRST_ORDER * float(first_order.min())
        nearest = np.argsort(first_order, kind="stable")[:_SAMPLED]
        weights, gaps = weights[torch.from_numpy(nearest)], gaps[nearest]
    if not math.isfinite(radius):
        return Score()

    rng = row_generator(x, sampling.seed)
    space = Space.of(threat).to(classifier.device)

    def sample_slopes(rivals: Tensor) -> Array:
        """[rivals, batch_samples], at fresh points. Only one pass's points exist at a time."""
        size, slopes = classifier.rows_per_pass, []
        for start in range(0, sampling.batch_samples, size):
            count = min(size, sampling.batch_samples - start)
            offsets = torch.from_numpy(sample_ball(rng, norm.order, count, len(x)))
            points = space.clip(space.move(centre, offsets.to(centre.device) * radius))
            slopes.append(_slopes(classifier, points, rivals, norm))
        return np.hstack(slopes)

    maxima, least = np.zeros((len(gaps), sampling.batches)), np.full(len(gaps), np.inf)
    for batch in range(sampling.batches):
        slopes = sample_slopes(weights)
        maxima[:, batch], least = slopes.max(1), np.minimum(least, slopes.min(1))
        if (batch + 1) * sampling.batch_samples >= SAMPLES_TO_DROP:
            top = maxima.max(1)
            near = (
                _distances(gaps, top + _SLOPE_ALLOWANCE * (top - least))
                <= _distances(gaps, top).min()
            )
            gaps, maxima, least = gaps[near], maxima[near], least[near]
            weights = weights[torch.from_numpy(near)]

    fits = [fit_reverse_weibull(row) for row in maxima]
    scores = _distances(gaps, np.array([fit.endpoint for fit in fits]))
    score = float(scores.min())
    if not math.isfinite(score):
        return Score()
    return Score(min(score, radius), score > radius, fits[scores.argmin()].p_value)


def _gaps(classifier: Classifier, x: Array, target: int | None) -> tuple[Tensor, Array]:
    """The weights that make each rival's gap from the scores, and those gaps."""
    logits = torch.from_numpy(classifier.served_logits(x[None]))
    criterion = Criterion.of(classifier.rule, logits)
    rivals = criterion.rivals(logits, _RANKED)[0]
    if target is not None:
        rivals = torch.from_numpy(classifier.rule.kind.rivals_of(criterion.origin[0], target))
    rivals = rivals[criterion.targets[0, rivals]]
    each = torch.zeros_like(rivals)
    weights = criterion[each].weights(rivals, logits[each])
    return weights.to(classifier.device), criterion.gaps(logits)[0, rivals].numpy()


def _slopes(classifier: Classifier, points: Tensor, weights: Tensor, norm: Norm) -> Array:
    """[rivals, points]: the dual norm of each gap's gradient."""
    gradients = (classifier.gradient(points, w.repeat(len(points), 1))[1] for w in weights)
    slopes = torch.stack([norm.dual_length(gradient) for gradient in gradients])
    return slopes.nan_to_num_(0, 0).cpu().numpy()


def _distances(gaps: Array, slopes: Array) -> Array:
    distances: Array = np.divide(gaps, slopes, out=np.full(len(gaps), np.inf), where=slopes > 0)
    return distances
