"""Top-k and min-confidence as their definitions say, and their margins by brute force."""

import numpy as np
from scipy.special import softmax

from support.graphs import DUAL_ORDERS, ORDERS


def top(logits, k):
    return np.sort(np.argsort(-logits, axis=1, kind="stable")[:, :k], axis=1)


def sure(probabilities, level):
    return np.where(probabilities.max(1) > level, probabilities.argmax(1), -1)


def by_definition(rule, logits):
    if rule.top_k > 1:
        return top(logits, rule.top_k)
    if rule.link == "votes":
        return sure(logits, np.float32(rule.min_confidence))
    return sure(softmax(np.float64(logits), axis=1), rule.min_confidence)


def differ(before, after):
    changed = before != after
    return changed.any(axis=1) if changed.ndim > 1 else changed


def top_margin(weight, bias, x, k, norm="linf"):
    """The closed form for a linear model: the nearest pair of a member and an outsider."""
    margins = []
    for logits in x @ weight + bias:
        inside, outside = np.split(np.argsort(-logits), [k])
        slopes = weight.T[inside, None] - weight.T[outside]
        gaps = logits[inside, None] - logits[outside]
        margins.append((gaps / np.linalg.norm(slopes, DUAL_ORDERS[norm], axis=2)).min())
    return np.array(margins)


def swept_margins(decide, x, norm="linf", reach=3.0):
    """For two features: the least radius at which a ray changes the decision, or else `reach`.

    The rays include the corners of each norm's ball. The result is never below the true margin.
    """
    angles = np.linspace(0, 2 * np.pi, 160, endpoint=False)
    rays = np.c_[np.cos(angles), np.sin(angles)]
    rays /= np.linalg.norm(rays, ORDERS[norm], axis=1, keepdims=True)
    own = decide(x).repeat(len(rays), axis=0)

    def flips(radius):
        points = x[:, None] + radius[:, None, None] * rays
        return differ(own, decide(np.float32(points.reshape(-1, 2)))).reshape(len(x), -1).any(1)

    high = np.full(len(x), reach, float)
    for radius in np.geomspace(reach, 1e-3, 16):
        high[flips(np.full(len(x), radius))] = radius
    low = np.zeros(len(x))
    for _ in range(13):
        middle = (low + high) / 2
        flipped = flips(middle)
        low, high = np.where(flipped, low, middle), np.where(flipped, middle, high)
    return high
