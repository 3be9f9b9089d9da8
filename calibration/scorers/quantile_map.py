"""Quantile mapping, which puts a score in data units: its quantiles become the margins' own.

The map is non-decreasing, so it changes no ranking. It lets the cascade mix two kinds of score.
"""

import numpy as np

from calibration.graph.writer import NodeWriter
from calibration.stats.evaluation import is_measured
from guard.tensors import Array

_KNOTS = np.array([1, 3, 6, 10, 15, 20, 30, 40, 50, 60, 70, 80, 90, 97]) / 100


class QuantileMap:
    """A piecewise linear map through the origin, fitted to the same rows' scores and margins."""

    def __init__(self, score: Array, margin: Array) -> None:
        usable = (score > 0) & np.isfinite(score) & is_measured(margin)
        score, margin = (
            values[usable] if usable.any() else np.ones(1) for values in (score, margin)
        )
        knots, first = np.unique(np.quantile(score, _KNOTS), return_index=True)
        heights = np.quantile(margin, _KNOTS[first])
        self._starts = np.append(0, knots)
        slopes = np.diff(heights, prepend=0) / np.diff(self._starts)
        self._bends = np.diff(np.append(slopes, heights[-1] / knots[-1]), prepend=0)

    def __call__(self, score: Array) -> Array:
        margin: Array = np.maximum(score[..., None] - self._starts, 0) @ self._bends
        return margin

    def write(self, graph: NodeWriter, score: str, is_column: bool = True) -> str:
        """Write the map's nodes, from `score` [N, 1] if `is_column`, or else [1, N], to [N]."""
        ones, starts = np.ones((len(self._starts), 1)), self._starts[:, None]
        past = graph.op("Gemm", ones, score, -starts, transB=int(is_column))
        return graph.op("MatMul", self._bends, graph.op("Relu", past))
