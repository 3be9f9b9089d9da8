"""Logits that are no sum of leaves, but a monotone function of several such sums."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from guard.backends.onnx_runtime import OnnxGraph
from guard.tensors import Array


@dataclass(frozen=True)
class Tail:
    """What stands after the trees in a calibrated, averaged or voting model."""

    sums: Array  # Float64 [leaves, sums]: what each leaf adds.
    rounding: Array  # [sums]: how far the model's own arithmetic may stray from each.
    directions: (
        Array  # [classes, sums]: 1 where a logit never falls with a sum, -1 if it never rises.
    )
    graph: Array  # The bytes of an ONNX graph from [rows, sums] to the logits, or what ranks alike.

    def logits(self, sums: Array) -> Array:
        (found,) = self._runtime.run(sums.astype(np.float32)).values()
        found = found.reshape(len(sums), -1)
        return np.hstack([np.zeros_like(found), found]) if found.shape[1] == 1 else found

    def bounds(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The least and the greatest logits [boxes, classes], for bounds [boxes, sums]."""
        low, high = (low - self.rounding)[:, None], (high + self.rounding)[:, None]
        rises = self.directions > 0
        corners = np.stack([np.where(rises, low, high), np.where(rises, high, low)])
        logits = self.logits(corners.reshape(-1, len(self.rounding)))
        least, most = logits.reshape(*corners.shape[:3], -1).diagonal(axis1=2, axis2=3)
        return least.astype(np.float64), most.astype(np.float64)

    @cached_property
    def _runtime(self) -> OnnxGraph:
        return OnnxGraph(self.graph.tobytes(), threads=1)
