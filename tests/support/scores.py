import numpy as np

from guard.detection.activations import recover_logits
from guard.detection.verdicts import as_logits


def assert_gives_logits_back(scores, logits, activation):
    """To 0.2% of the largest, wherever a probability has not saturated."""
    found, room = as_logits(recover_logits(scores, activation)), 0.002 * np.abs(logits).max()
    if activation in ("softmax", "log_softmax"):
        found, logits = (each - each.max(axis=1, keepdims=True) for each in (found, logits))
    limit = {"softmax": 60, "sigmoid": 9, "sigmoid_pair": 9}.get(activation, np.inf)
    np.testing.assert_allclose(found.clip(-limit, limit), logits.clip(-limit, limit), 0, room)
