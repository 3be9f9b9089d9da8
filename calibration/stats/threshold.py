"""The threshold behind the guarantee: a one-sided tolerance bound (Wilks, 1941).

Take the k-th smallest of n brittle rows' scores as the threshold. The share of all brittle inputs
that score at or below it is at least Beta(k, n - k + 1) distributed, whatever the scores'
distribution, and ties only raise it. So it is below `recall` with probability at most P(Binomial(n,
recall) >= k).

This is split conformal prediction on the brittle rows, with the score as the measure of
nonconformity. The usual conformal quantile covers `recall` only on average over calibration
samples, so about half of all bundles would fall short. This is the training-conditional form (Vovk,
arXiv 1209.2673), which holds for the one bundle that is served, with the stated confidence. It no
longer holds for the lowest threshold of several seeds.
"""

import heapq
import math

import numpy as np
import scipy

from guard.bundle.decision import EXEMPT
from guard.tensors import Array

# A score's last bits vary with batch size and processor. Without this slack, a row that ties with
# the threshold could slip past it. Raising the threshold only flags more.
_SLACK = 1e-4
_ROWS_FOR_ZERO_FPR = 200  # Flagging none of this many means about 0.5% of false flags.


def brittle_rows_needed(recall: float, confidence: float) -> int:
    """The fewest brittle rows whose largest score gives the guarantee: 59 for 95% and 95%."""
    return math.ceil(math.log1p(-confidence) / math.log(recall))


def guaranteed_threshold(brittle_scores: Array, recall: float, confidence: float) -> float:
    """The lowest threshold that, with probability `confidence`, flags `recall` of brittle inputs.

    The scores are not negative, and come from rows that played no part in making the scorer.
    """
    count = len(brittle_scores)
    if count < brittle_rows_needed(recall, confidence):
        raise ValueError(f"{count} scores are too few for the guarantee")
    rank = threshold_ranks(np.array(count), recall, confidence)
    return float(np.sort(brittle_scores)[rank - 1]) * (1 + _SLACK)


def running_thresholds(scores: Array, recall: float, confidence: float) -> Array:
    """`guaranteed_threshold` of the first n scores, for each n. NaN where they are too few."""
    counts = np.arange(1, len(scores) + 1)
    thresholds = np.empty(len(scores))
    below: list[float] = []  # The lowest `rank` scores, negated so that the highest is on top.
    above: list[float] = []
    ranks = threshold_ranks(counts, recall, confidence).tolist()
    for number, (score, rank) in enumerate(zip(scores.tolist(), ranks, strict=True)):
        heapq.heappush(above, -heapq.heappushpop(below, -score))
        while len(below) < rank:
            heapq.heappush(below, -heapq.heappop(above))
        thresholds[number] = -below[0] * (1 + _SLACK)
    return np.where(counts >= brittle_rows_needed(recall, confidence), thresholds, np.nan)


def zero_fpr_thresholds(scores: Array) -> Array:
    """For each n, the highest score below all those after the first n, which are the brittle ones.

    A sharp scorer meets its promise with room to spare, and would leave rows unflagged that are
    plainly brittle. A higher threshold keeps the promise, and up to here it adds no false flag.

    It is 0 where too few rows are left to show that.
    """
    lowest_other = np.append(np.minimum.accumulate(scores[::-1])[-2::-1], 0)
    ordered = np.append(0, np.sort(scores))
    below = ordered[np.maximum(0, ordered.searchsorted(lowest_other) - 1)]
    others = np.sum(scores < EXEMPT) - np.arange(1, len(scores) + 1)
    return np.where(others >= _ROWS_FOR_ZERO_FPR, below, 0.0)


def threshold_ranks(counts: Array, recall: float, confidence: float) -> Array:
    """For each count of brittle rows, the rank of the score that is the threshold, from 1."""
    ranks: Array = np.minimum(
        counts, scipy.stats.binom.ppf(confidence, counts, recall).astype(int) + 1
    )
    return ranks
