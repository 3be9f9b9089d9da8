"""How steeply each logit gap changes with the input: at a row, and over a step."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from calibration.margins.criterion import Criterion
from calibration.margins.threats.norms import Norm, dot
from calibration.margins.threats.space import Space
from calibration.margins.threats.threat_model import ThreatModel, spread_features
from calibration.models.classifier import Classifier
from guard.tensors import Array

# Of the first-order slope. A step can overshoot, while an attack would still find a way down.
_LEAST_SHARE = 0.3


def rival_slopes(classifier: Classifier, x: Array, norm: Norm, rivals: int = 6) -> Array:
    """[N, decision scores]: the dual norm of the nearest few gaps' gradients, and 0 elsewhere."""
    point = torch.tensor(x).to(classifier.device)
    model_logits = classifier.model_logits(x)
    logits = torch.from_numpy(classifier.rule.scores(model_logits)).to(classifier.device)
    criterion = Criterion.of(classifier.rule, logits)
    width = classifier.rule.decision_scores(model_logits).shape[1]
    slopes = torch.zeros(len(x), 1 + width)  # The first takes the gaps that no score shows.
    if classifier.gradients != "none":
        for rival in criterion.rivals(logits, rivals).T:
            slope = norm.dual_length(classifier.gradient(point, criterion.weights(rival))[1])
            slopes.scatter_(1, 1 + criterion.column(rival).cpu()[:, None], slope.cpu()[:, None])
    return slopes[:, 1:].nan_to_num(0, 0).contiguous().numpy()


def step_slopes(
    classifier: Classifier, x: Array, threat: ThreatModel, eps: float, rivals: int, max_gap: float
) -> Array:
    """[N, rivals]: how far each of the least gaps falls over its steepest step of eps, over eps.

    A slope is 0 where there is no gradient, and for a gap over both `max_gap` and the row's least.
    """
    point = torch.tensor(x).to(classifier.device)
    scores = torch.from_numpy(classifier.served_logits(x)).to(classifier.device)
    criterion, space = Criterion.of(classifier.rule, scores), Space.of(threat).to(classifier.device)
    nearest = criterion.rivals(scores, rivals)
    gaps = criterion.gaps(scores).gather(1, nearest)
    slopes = point.new_zeros(len(x), rivals)
    for rank in range(nearest.shape[1]):
        index = (gaps[:, rank] <= (max_gap if rank else math.inf)).nonzero()[:, 0]
        if not len(index):
            break
        start, aim, rival = point.index_select(0, index), criterion[index], nearest[index, rank]
        weights = aim.weights(rival)
        before, gradient = classifier.gradient(start, weights)
        left = aim.gap(rival, weights, before)
        for step in _steps(threat.norm, gradient, eps, space, start):
            end = space.clip(space.move(start, step))
            fall = left - aim.gap(rival, weights, classifier.logits(end))
            fall = fall.maximum(_LEAST_SHARE * dot(gradient, space.step_of(start - end)))
            slopes[index, rank] = slopes[index, rank].maximum(fall / eps)
    return slopes.nan_to_num(0, 0, 0).cpu().numpy()


def _steps(norm: Norm, gradient: Tensor, eps: float, space: Space, x: Tensor) -> Iterator[Tensor]:
    """Yield the steepest step down of length eps, which in Linf is not yet within the bounds.

    In L1 that step moves few features, and so far that the gradient no longer holds. So a second
    step is spread over more features.
    """
    if norm.order == math.inf:
        yield gradient.sign().mul_(-eps)
        return
    box, radius = space.box(x), gradient.new_full((len(x),), eps)
    yield norm.project(
        norm.step_to_plane(gradient, eps * norm.dual_length(gradient), box), radius, box
    )
    if norm.order == 1:
        direction = gradient.sign().neg_()
        most = box.room(direction).clamp_(max=eps / spread_features(x.shape[1]))
        chosen = (gradient.abs() * most).topk(spread_features(x.shape[1])).indices
        yield torch.zeros_like(x).scatter_(1, chosen, (direction * most).gather(1, chosen))
