"""The functions between logits and probabilities, along the last axis.

SciPy has them too, but importing it would take a quarter of a short command's time.
"""

import numpy as np

from guard import tensors
from guard.tensors import Array


@np.errstate(over="ignore")
def expit(logits: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-logits)))


@np.errstate(divide="ignore", invalid="ignore")
def logit(probabilities: Array) -> Array:
    return np.asarray(np.log(probabilities) - np.log1p(-probabilities))


@np.errstate(invalid="ignore")
def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


@np.errstate(invalid="ignore")
def softmax(logits: Array) -> Array:
    return tensors.softmax(logits, axis=-1)
