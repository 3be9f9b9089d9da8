"""Comparing scorers on the rows that made them. Learning can hurt, so it has to show a gain."""

from collections.abc import Callable

import numpy as np

from calibration.scorers.pseudo import Lessons, fit_pseudo
from guard.backends.onnx_runtime import OnnxGraph
from guard.detection.scorers import FEATURES, LOGITS, GraphScorer, brittle_in_doubt
from guard.tensors import Array

FOLDS = 4
_RESAMPLES = 200
_WINS_NEEDED = 0.9
# False flags at one recall hang on a few rows, so they are averaged over these multiples
# of its misses.
_MISSES = np.linspace(0.4, 2, 9)


def free_scores(graph: bytes, lessons: Lessons) -> Array:
    scorer = GraphScorer(OnnxGraph(graph, threads=1))
    score = scorer({LOGITS: lessons.logits, FEATURES: lessons.features})
    return brittle_in_doubt(score, lessons.logits)


def cross_validate(
    lessons: Lessons, rng: np.random.Generator, advance: Callable[[int], object] = int
) -> Array:
    """Each row's pseudo-margin, from a head that did not see it. `advance` counts the heads."""
    scores = np.empty(len(lessons.margin), np.float32)
    folds = rng.permutation(len(scores)) % FOLDS
    for fold in range(FOLDS):
        held = folds == fold
        scores[held] = free_scores(fit_pseudo(lessons[~held], rng).graph, lessons[held])
        advance(1)
    return scores


def false_flags(brittle_scores: Array, other_scores: Array, recall: float) -> float:
    """The share of the other rows that is flagged, at recalls around this one."""
    thresholds = np.quantile(brittle_scores, np.maximum(0, 1 - (1 - recall) * _MISSES))
    return float(np.mean(other_scores[:, None] <= thresholds))


def clearly_better(
    ours: Array, theirs: Array, margin: Array, eps: float, recall: float, rng: np.random.Generator
) -> bool:
    """Fewer false flags, in nine of ten bootstrap resamples."""
    mask = margin <= eps
    wins = 0
    for _ in range(_RESAMPLES):
        brittle, others = (rng.choice(np.flatnonzero(m), m.sum()) for m in (mask, ~mask))
        first, second = (false_flags(s[brittle], s[others], recall) for s in (ours, theirs))
        wins += first < second
    return wins >= _WINS_NEEDED * _RESAMPLES
