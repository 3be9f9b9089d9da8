"""The one unit in which a report gives every distance."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from calibration.data.dataset import Dataset

_LEVELS = 255
_ROUNDING = 0.005  # The most that three digits are off by.


@dataclass(frozen=True)
class Unit:
    """Data units, or the pixel levels in which an eps such as 2/255 is given."""

    divisor: int = 1

    @classmethod
    def of(cls, eps: float) -> Self:
        """The unit in which `eps` is a short number."""
        return cls(_LEVELS if eps < 1 and _is_short(eps * _LEVELS) and not _is_short(eps) else 1)

    @classmethod
    def for_data(cls, dataset: Dataset, norm: str) -> Self:
        """The unit for a distance that is yet to be chosen: pixel levels for 8-bit data in Linf."""
        return cls(_LEVELS if dataset.x.dtype == np.uint8 and norm == "linf" else 1)

    def rounded(self, distance: float) -> float:
        """A distance rounded to three digits in this unit, so that a report states it exactly."""
        return float(f"{distance * self.divisor:.3g}") / self.divisor

    def text(self, distance: float, digits: int = 3) -> str:
        number = np.format_float_positional(
            distance * self.divisor, digits, unique=False, fractional=False, trim="-"
        )
        return number if self.divisor == 1 else f"{number}/{self.divisor}"

    def span(self, low: float, high: float) -> str:
        """A range in words, rounded inward so that either end can be typed back."""
        return f"{self.text(low * (1 + _ROUNDING))} to {self.text(high * (1 - _ROUNDING))}"

    def axis(self, label: str) -> str:
        return label if self.divisor == 1 else f"{label}, in 1/{self.divisor}"


def eps_text(eps: float) -> str:
    return Unit.of(eps).text(eps, 6)


def _is_short(number: float) -> bool:
    return abs(float(f"{number:.4g}") - number) <= 1e-9 * number
