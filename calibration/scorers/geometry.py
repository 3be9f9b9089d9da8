"""What a model's last layer tells of the gradients of its logit gaps, before any learning."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from calibration.graph.features import LastLayer
from guard.bundle.decision import DecisionRule
from guard.detection.scorers import gap_count
from guard.tensors import Array

_RIVALS = 3
_MOST_DIRECTIONS = 128  # More classes share this many, so the head stays small.
_MOST_MASKED_WEIGHTS = 1 << 19


@dataclass(frozen=True)
class Geometry:
    """What is known of the gaps' gradients before anything is learned."""

    rule: DecisionRule
    rivals: int  # How many of the least gaps are looked at.
    basis: Array  # [classes, directions]
    # [directions, features], where the basis times it is the last layer's weights, and the
    # features start with that layer's input.
    to_features: Array | None = None
    has_mask: bool = False  # That input comes from a Relu.

    @classmethod
    def of(cls, rule: DecisionRule, classes: int, last: LastLayer | None, width: int) -> Self:
        """The geometry of a model with that `last` layer, or of one whose last layer is unknown.

        `width` is that of the features' first part, if it is the last layer's input, and otherwise
        0.
        """
        rivals = min(_RIVALS, gap_count(rule, classes))
        weight = None if last is None else last.weight
        if weight is not None and len(weight) == 1:
            weight = np.vstack([0 * weight, weight])
        if last is None or weight is None or len(weight) != classes or not weight.any():
            if classes <= _MOST_DIRECTIONS:
                return cls(rule, rivals, np.eye(classes, dtype=np.float32))
            random = np.random.default_rng(0).normal(size=(classes, _MOST_DIRECTIONS))
            return cls(rule, rivals, (random / math.sqrt(_MOST_DIRECTIONS)).astype(np.float32))
        from sklearn.utils.extmath import randomized_svd

        count = min(*weight.shape, _MOST_DIRECTIONS)
        left, sizes, right = randomized_svd(weight, count, random_state=0)
        basis = left * sizes
        basis /= np.sqrt(basis.var(axis=0).sum()) or 1
        is_whole = count == min(weight.shape) and weight.size <= _MOST_MASKED_WEIGHTS
        if is_whole and weight.shape[1] == width:
            return cls(rule, rivals, basis, right, last.follows_relu)
        return cls(rule, rivals, basis)
