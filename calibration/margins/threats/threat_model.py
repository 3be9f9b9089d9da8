"""What a perturbation may change, and how its size is measured."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from guard.bundle.columns import Column
from guard.bundle.preprocessing import Bounds, FeatureRanges, Preprocessing, value_limits
from guard.tensors import Array

if TYPE_CHECKING:
    from calibration.margins.threats.norms import Norm


@dataclass(frozen=True)
class ThreatModel:
    """The norm, and what each feature may do, in data units.

    It holds plain values, so that it can be sent to a worker and be part of a task's key.
    """

    norm_name: str
    bounds: Bounds | None = None  # Of every feature.
    feature_bounds: FeatureRanges | None = None
    scale: tuple[float, ...] | None = None  # Each feature's unit in the norm. 0 freezes it.
    table: tuple[Column, ...] | None = None  # Set unless all features are continuous and present.
    origin: tuple[float, ...] | None = None

    @classmethod
    def of(cls, norm_name: str, preprocessing: Preprocessing) -> Self:
        table = (
            preprocessing.table
            if any(each != Column() for each in preprocessing.table or ())
            else None
        )
        return cls(
            norm_name,
            preprocessing.bounds,
            preprocessing.feature_bounds,
            preprocessing.scale,
            table,
            preprocessing.origin,
        )

    @property
    def norm(self) -> "Norm":
        """The norm's arithmetic on tensors, which loads torch."""
        from calibration.margins.threats.norms import NORMS

        return NORMS[self.norm_name]

    @property
    def is_bounded(self) -> bool:
        return bool(self.bounds or self.feature_bounds)

    def limits(self) -> tuple[Array, Array]:
        return value_limits(self.bounds, self.feature_bounds, self.origin)


def spread_features(features: int) -> int:
    """How many features the second, wider L1 step of `step_slopes` moves, out of `features`."""
    return math.isqrt(features)
