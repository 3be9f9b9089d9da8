"""How steeply each logit gap changes with the input: what the pseudo-margin learns to guess."""

import torch

from calibration.margins.gaps import Goal
from calibration.margins.threats.norms import Norm
from calibration.models.classifier import Classifier
from guard.tensors import Array

RIVALS = 6


def rival_slopes(classifier: Classifier, x: Array, norm: Norm, rivals: int = RIVALS) -> Array:
    """[N, decision scores]: the dual norm of the nearest few gaps' gradients, and 0 elsewhere."""
    point = torch.tensor(x).to(classifier.device)
    model_logits = classifier.model_logits(x)
    logits = torch.from_numpy(classifier.rule.scores(model_logits)).to(classifier.device)
    goal = Goal.of(classifier.rule, logits)
    width = classifier.rule.decision_scores(model_logits).shape[1]
    slopes = torch.zeros(len(x), 1 + width)  # The first takes the gaps that no score shows.
    if classifier.gradients != "none":
        for rival in goal.rivals(logits, rivals).T:
            slope = norm.dual_length(classifier.gradient(point, goal.weights(rival))[1])
            slopes.scatter_(1, 1 + goal.column(rival).cpu()[:, None], slope.cpu()[:, None])
    return slopes[:, 1:].nan_to_num(0, 0).contiguous().numpy()
