"""Interval bounds (Gowal et al., arXiv 1810.12715), which allow for the served model's rounding.

Between two ReLUs a value is a sum of products. In whatever order float32 works it out, and whatever
constants it folds, it errs by at most `n u / (1 - n u)` times the sum of their absolute values,
where n counts the roundings that one term meets and u is 2^-24 (Higham, Accuracy and Stability of
Numerical Algorithms, section 3.1).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array
from guard.verification.networks.layers import Affine, Shift

_UNIT_ROUNDOFF = 2.0**-24
_SPARE_ROUNDINGS = 4  # For the decision rule, and for our own arithmetic, which is float64.
_UNDERFLOW = 2.0**-100  # So large that its share of error covers a term flushed to zero.
_OVERFLOW = 2.0**126


@dataclass(frozen=True)
class Interval:
    """Of one tensor, as exact arithmetic would give it from the ReLUs' results before it."""

    centre: Array
    radius: Array
    magnitude: Array  # The most that the absolute values of its terms add up to.

    @classmethod
    def between(cls, low: Array, high: Array) -> Self:
        return cls((low + high) / 2, (high - low) / 2, np.maximum(-low, high) + _UNDERFLOW)

    @classmethod
    def after(cls, layer: Affine, sources: list["Interval"]) -> Self:
        centre = layer.forward(*(each.centre[:, None] for each in sources))[:, 0]
        sizes = [np.stack([each.radius, each.magnitude], axis=1) for each in sources]
        radius, magnitude = layer.absolute(*sizes).T
        if isinstance(layer, Shift):
            magnitude = magnitude + np.abs(layer.offset)
        return cls(centre, radius, magnitude + _UNDERFLOW)

    @property
    def overflows(self) -> bool:
        return not self.magnitude.max() < _OVERFLOW

    def error(self, roundings: int) -> Array:
        """The most by which the served model's value differs from the exact one."""
        share = (roundings + _SPARE_ROUNDINGS) * _UNIT_ROUNDOFF
        return self.magnitude * (share / (1 - share) if share < 1 else np.inf)
