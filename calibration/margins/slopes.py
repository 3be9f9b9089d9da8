"""How steeply each logit gap changes with the input: what the pseudo-margin learns to guess."""

import torch

from calibration.margins.gaps import Goal
from calibration.margins.threats.norms import Norm
from calibration.models.classifier import Classifier
from guard.tensors import Array

RIVALS = 6


def rival_slopes(classifier: Classifier, x: Array, norm: Norm, rivals: int = RIVALS) -> Array:
    """[N, scores]: the gradient's dual norm for the highest few rivals, and 0 for the others."""
    point = torch.tensor(x).to(classifier.device)
    logits = torch.from_numpy(classifier.served_logits(x)).to(classifier.device)
    goal = Goal.of(classifier.rule, logits)
    slopes = torch.zeros_like(logits)
    if classifier.gradients == "none":
        return slopes.numpy()
    for rival in goal.rivals(logits, rivals).T:
        weights = goal.weights(rival, logits)
        slope = norm.dual_length(classifier.gradient(point, weights)[1])
        slopes.scatter_(1, rival[:, None], slope[:, None])
    return slopes.nan_to_num_(0, 0).cpu().numpy()
