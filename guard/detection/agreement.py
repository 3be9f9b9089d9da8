"""Checks that the scores in an upstream's reply are those of the bundle's model, but for rounding.

Scores are compared as they were sent. A probability near 0 or 1 has lost its logit, so the
tolerance on the logits is carried over to it by the activation's slope.
"""

from typing import NamedTuple

import numpy as np

from guard.bundle.manifest import Activation
from guard.detection.probes import HALF_PRECISION_FACTOR
from guard.tensors import Array

# Allowed in any probability. ONNX Runtime's sigmoid errs by 1e-6, and six places lose 5e-7.
PROBABILITY_ERROR = 2e-6
_PROBABILITIES = ("softmax", "sigmoid", "sigmoid_pair")
_SHIFTED = ("softmax", "log_softmax")  # Only the gaps between their logits show.
_PAIRS = ("pair", "sigmoid_pair", "probability")
_SUM_ERROR = {False: 2.0**-18, True: 2.0**-9}  # Times the largest logit. The key is "float16".
_TYPICAL_QUANTILE = 0.75  # Half of the probes lie on the boundary.
_LARGEST_TYPICAL = 4.0  # Probes around a guessed centre may lie further apart than real rows.
_PLACES = range(3, 8)  # Decimals that a reply may keep. Fewer would hide a changed model.


class Outputs(NamedTuple):
    """The logits and scores of the bundle's model on some rows."""

    logits: Array  # [rows, classes]
    scores: Array  # [rows, width], as in a reply.

    def take(self, rows: Array | slice) -> "Outputs":
        return Outputs(self.logits[rows], self.scores[rows])


class Agreement:
    """Measures how far replied scores are from the model's, relative to the logits' size.

    That size is how far the logits vary among the `probes`. A row whose logits lie further out has
    its own size.
    """

    def __init__(self, activation: Activation, probes: Outputs, is_half: bool) -> None:
        self._activation = activation
        self._is_half = is_half
        logits = self._logits(probes)
        logits = logits[np.isfinite(logits).all(axis=1)]
        logits = logits if len(logits) else np.zeros((1, logits.shape[1]))
        self._middle = np.median(logits, axis=0)
        sizes = np.abs(logits - self._middle).max(axis=1)
        typical = np.quantile(sizes, _TYPICAL_QUANTILE) or sizes.max()
        self._typical = float(np.clip(typical, 1e-30, _LARGEST_TYPICAL))

    def difference(self, replied: Array, own: Outputs, error: Array | float = 0) -> Array:
        """[rows]: the relative difference of `replied` from `own`, beyond an allowed `error`.

        It is 0 where the model has no finite answer, and infinite where only the reply has none.
        """
        scores = own.scores.astype(np.float64)
        if self._activation in _PAIRS and 2 * replied.shape[1] == scores.shape[1]:
            scores = scores[:, 1::2]  # Libraries often leave out the column 1 - p.
            error = error[:, 1::2] if isinstance(error, np.ndarray) else error
        if replied.shape != scores.shape:
            return np.full(len(replied), np.inf)
        is_half = self._is_half or replied.dtype == np.float16
        with np.errstate(all="ignore"):
            logits = self._logits(own)
            distance = np.abs(logits - self._middle).max(axis=1, keepdims=True)
            size = np.minimum(distance, np.ptp(own.logits, axis=1, keepdims=True))
            size = np.maximum(size, self._typical) * (HALF_PRECISION_FACTOR if is_half else 1)
            slope: Array | float = 2 if self._activation in _SHIFTED else 1
            largest = np.abs(scores)
            if self._activation in _PROBABILITIES:
                slope = slope * np.maximum(scores * (1 - scores), PROBABILITY_ERROR)
                error = error + PROBABILITY_ERROR + is_half * _SUM_ERROR[True] * scores
                largest = np.abs(own.logits)
            error = error + slope * _SUM_ERROR[is_half] * largest.max(axis=1, keepdims=True)
            shares = ((np.abs(replied - scores) - error) / (slope * size)).max(axis=1)
        shares = np.where(np.isnan(shares), np.inf, shares.clip(0))
        return np.where(np.isfinite(logits).all(axis=1), shares, 0)

    def _logits(self, outputs: Outputs) -> Array:
        """The values that the tolerance applies to: the logits behind probabilities, or scores."""
        if self._activation not in (*_PROBABILITIES, *_SHIFTED):
            return outputs.scores.astype(np.float64)
        logits = outputs.logits.astype(np.float64)
        if self._activation in _SHIFTED:
            with np.errstate(invalid="ignore"):
                logits -= logits.mean(axis=1, keepdims=True)
        return logits


def rounding_error(replied: Array, own: Array) -> float:
    """Half of the last decimal place that the `replied` scores keep, or 0 if they keep them all.

    A forest's votes are round numbers by themselves, which its `own` scores show.
    """

    def is_round(scores: Array, places: int) -> bool:
        with np.errstate(all="ignore"):
            rounded = scores.astype(np.float64).round(places).astype(np.float32)
            return np.array_equal(rounded, scores.astype(np.float32), equal_nan=True)

    for places in _PLACES:
        if is_round(replied, places):
            return 0 if is_round(own, places) else 0.5 * 10.0**-places
    return 0
