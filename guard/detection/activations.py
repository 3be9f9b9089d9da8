"""From the scores in a model's reply back to its logits."""

import math
from itertools import combinations

import numpy as np

from guard.bundle.manifest import Activation, ModelSpec
from guard.tensors import Array

# One against one: a loser's logit is this share of its worst defeat, which only guides a search.
LOSERS_SHARE = 0.01
LEAST_LEAD = 1e-30


def scores_width(model: ModelSpec) -> int:
    (spec,) = (output for output in model.outputs if output.name == model.scores_output)
    return math.prod(spec.row_shape)


def recover_logits(scores: Array, activation: Activation, error: float = 0) -> Array:
    """Undo `activation` on the scores in a reply, for float32 logits.

    Behind a softmax, only their differences are right. Where a probability has saturated, or may be
    off by `error` as a rounded one is, the gap comes out too small, which errs toward brittle.
    """
    if activation == "negation":
        return -scores.astype(np.float32)
    if activation == "one_vs_one":
        return _from_one_vs_one(scores.astype(np.float32))
    if activation == "one_vs_rest":  # Each score is about its class's wins. The first of most wins.
        winner = np.floor(scores + 0.5).argmax(axis=1)[:, None]
        return np.asarray(scores + (np.arange(scores.shape[1]) == winner), np.float32)
    if activation == "probability" and scores.shape[1] == 1:
        return np.hstack([1 - scores, scores]).astype(np.float32)
    if activation in ("pair", "sigmoid_pair"):  # A first column has lost the digits of 1 - p.
        scores = scores[:, 1::2] if scores.shape[1] > 1 else scores
        activation = "none" if activation == "pair" else "sigmoid"
    if activation not in ("softmax", "sigmoid") or scores.dtype.kind != "f":
        return scores.astype(np.float32, copy=False)
    precision, shares = np.finfo(scores.dtype), scores.astype(np.float64)
    if error:
        shares += error if activation == "softmax" else (0.5 - shares).clip(-error, error)
    with np.errstate(invalid="ignore"):
        logits: Array = np.log(np.where(shares == 0, precision.smallest_subnormal, shares))
        if activation == "sigmoid":
            logits -= np.log(np.where(shares == 1, precision.epsneg, 1 - shares))
    return logits.astype(np.float32)


def one_vs_one_leads(classes: int) -> Array:
    """[classes - 1, pairs, classes]: from the pairs' scores to each class's lead over a rival."""
    leads = np.zeros((classes - 1, classes * (classes - 1) // 2, classes), np.float32)
    for pair, (first, second) in enumerate(combinations(range(classes), 2)):
        leads[second - 1, pair, first] = 1
        leads[first, pair, second] = -1
    return leads


def _from_one_vs_one(scores: Array) -> Array:
    """Logits from one-vs-one scores. The first class of most wins leads by its closest pair."""
    classes = (1 + math.isqrt(1 + 8 * scores.shape[1])) // 2
    leads = one_vs_one_leads(classes)
    if leads.shape[1] != scores.shape[1]:
        return scores
    sides = leads.sum(axis=0)
    wins = (scores > 0) @ sides + (sides < 0).sum(axis=0)
    is_winner = np.arange(classes) == wins.argmax(axis=1)[:, None]
    closest = np.abs((scores @ leads).min(axis=0)) + np.float32(LEAST_LEAD)
    logits: Array = closest * np.where(is_winner, 1, -LOSERS_SHARE).astype(np.float32)
    return logits
