"""Logit gaps. A gap is the predicted class's logit minus a rival's."""

import math

import torch
from torch import Tensor


def top_rivals(logits: Tensor, prediction: Tensor, count: int) -> Tensor:
    """[N, at most count]: the other classes, from the highest logit down."""
    others = logits.scatter(1, prediction[:, None], -math.inf)
    order = others.argsort(dim=1, descending=True, stable=True)
    return order[:, : min(count, logits.shape[1] - 1)]


def lead(logits: Tensor, prediction: Tensor) -> Tensor:
    """[N]: the gap to the highest other class. Below zero, the class has changed."""
    own = prediction[:, None]
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -math.inf).amax(1)


def gap_weights(prediction: Tensor, rival: Tensor, classes: int) -> Tensor:
    """[N, classes]: the weights under which the logits sum to the gap."""
    weights = torch.zeros(len(rival), classes, device=rival.device)
    return weights.scatter_(1, prediction[:, None], 1).scatter_(1, rival[:, None], -1)
