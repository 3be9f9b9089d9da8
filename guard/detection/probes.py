"""Telling from a model's output whether it is still the model that was calibrated."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np

from guard.bundle.folder import PROBES, Bundle
from guard.bundle.manifest import Activation
from guard.detection.verdicts import as_logits
from guard.tensors import Array

DEFAULT_TOLERANCE = 0.002
HALF_INSIDE = "half_inside"  # Among the probes' arrays, where the model casts to float16 itself.
SCORES = "scores"  # Among them too, where a reply's scores do not give the logits back.
_HALF_PRECISION_FACTOR = 10
_LOWER_PRECISION = 0.05  # Up to here, a difference may be the rounding of bfloat16 or int8.
# Past these, a probability is too near 0 or 1 to give its logit back.
_RANGES = {"softmax": 60, "sigmoid": 9, "sigmoid_pair": 9}
_HALF_PRECISION_RANGE = 4
_PROBABILITY_ERROR = 2e-6  # Of one in a reply, even if it was printed to six places.
_READABLE = 13  # The logit of a probability of about that size.
# One against one: a loser's logit is this share of its worst defeat, which only guides a search.
LOSERS_SHARE = 0.01
LEAST_LEAD = 1e-30


class Probes:
    """A bundle's few inputs, and the logits that the calibrated model gave them."""

    def __init__(self, bundle: Bundle, tolerance: float = DEFAULT_TOLERANCE) -> None:
        arrays = bundle.arrays(PROBES)
        self.inputs = arrays["input"]
        self.logits = arrays["logits"]
        self.shown = arrays.get(SCORES, self.logits)  # As `recover_logits` gives them from a reply.
        self._half = bundle.manifest.model.input.datatype == "FP16" or HALF_INSIDE in arrays
        self._tolerance = tolerance

    def mismatch(self, scores: Array, activation: Activation) -> str | None:
        """Why these outputs on the probes are not the calibrated model's, if they are not."""
        expected = self.shown if activation == "other" else self.logits
        difference = probe_difference(scores, expected, activation, self._half)
        if difference <= self._tolerance:
            return None
        cause = f"its logits differ by {difference:.2g}, over --probe-tolerance {self._tolerance:g}"
        if difference > _LOWER_PRECISION:
            return f"{cause}; calibrate this model"
        return (
            f"{cause}. So small a difference may be lower precision, such as BF16: "
            f"--probe-tolerance {1.2 * difference:.2g} would pass. The promise is then no longer "
            "guaranteed, since rounding moves rows across the threshold, and a change of the "
            "model that small goes unseen. Otherwise calibrate this model"
        )

    def matches(self, replied: Array, own: Array, activation: Activation) -> Array:
        """The rows whose `replied` logits, from `recover_logits`, are the bundle's `own`."""
        scale = _scale(self.shown[np.isfinite(self.shown)], self._half)
        tolerance = np.full(own.shape, self._tolerance * scale)
        if activation in ("softmax", "log_softmax"):
            replied, own = (each - each.max(axis=1, keepdims=True) for each in (replied, own))
        if activation in _RANGES:
            replied, own = (each.clip(-_READABLE, _READABLE) for each in (replied, own))
            tolerance += _PROBABILITY_ERROR * np.exp(np.abs(own))
        return np.asarray((np.abs(replied - own) <= tolerance).all(axis=1))


class StoredProbes:
    def __init__(self, bundle: Bundle) -> None:
        self._probes = Probes(bundle)

    def mismatch(self, logits_of: Callable[[Array], Array]) -> str | None:
        """Why the bundle's model does not compute here as it did in calibration, if it does not."""
        return self._probes.mismatch(logits_of(self._probes.inputs), "none")


def recover_logits(scores: Array, activation: Activation) -> Array:
    """Float32, from the output that a client gets. Behind a softmax, only their gaps are right.

    Where a probability has saturated, the gap comes out too small, which errs toward brittle.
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
    if activation not in _RANGES or scores.dtype.kind != "f":
        return scores.astype(np.float32, copy=False)
    precision, shares = np.finfo(scores.dtype), scores.astype(np.float64)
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
    """The class with the most wins, or the first of those, leads by its closest pair."""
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


def probe_difference(scores: Array, expected: Array, activation: Activation, half: bool) -> float:
    """The largest change in a probe's logits, as a share of the largest `expected` one.

    `half` says that the model computes in float16, whose rounding is forgiven.
    """
    actual, half = as_logits(recover_logits(scores, activation)), half or scores.dtype == np.float16
    if actual.shape != expected.shape:
        return math.inf
    known = np.isfinite(expected).all(axis=1)  # Noise can overflow a model that is sound on data.
    actual, expected = actual[known], expected[known]
    if not known.any():
        return 0
    if not np.isfinite(actual).all():
        return math.inf
    scale = _scale(expected, half)
    if activation in ("softmax", "log_softmax"):
        actual, expected = (each - each.max(axis=1, keepdims=True) for each in (actual, expected))
    if activation in _RANGES:
        limit = _HALF_PRECISION_RANGE if scores.dtype == np.float16 else _RANGES[activation]
        actual, expected = (each.clip(-limit, limit) for each in (actual, expected))
    return float(np.abs(actual - expected).max()) / scale


def _scale(logits: Array, half: bool) -> float:
    return float(np.abs(logits).max(initial=1e-6)) * (_HALF_PRECISION_FACTOR if half else 1)
