"""From an estimated margin to the flag and the risk, at any eps that calibration supports.

A bundle's rules.npz has one array for each of `RULE_COLUMNS`, sorted by `eps`. Each row holds from
its eps up to the next row's. Format version 1 and the verified scorer have no such file, and under
`--only-eps` it is empty.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar, overload

import numpy as np

from guard.bundle.decision import EXEMPT
from guard.bundle.manifest import Manifest, RiskCurve
from guard.detection.verdicts import Verdicts
from guard.errors import GuardError
from guard.tensors import Array, as_float32

RULE_COLUMNS = ("eps", "threshold", "risk_slope", "risk_intercept", "risk_linear")
_RELATIVE_LIMIT = 1e6  # Either way. It keeps the risk curve's terms finite.
_LARGEST_EXPONENT = 700.0  # Float64 overflows past 709.
_Margin = TypeVar("_Margin", float, Array)


def _clip(value: float, least: float, most: float) -> float:
    return least if value < least else most if value > most else value


# What the risk is made of: for an array, and for a lone row's plain float.
_ON_ARRAYS: tuple[Any, ...] = np.ndarray.clip, np.log, np.exp
_ON_FLOATS: tuple[Any, ...] = _clip, math.log, math.exp


@dataclass(frozen=True)
class Rule:
    """The threshold and the risk curve at one eps."""

    eps: float
    threshold: float
    curve: RiskCurve

    @overload
    def brittle(self, margin: Array) -> Array: ...
    @overload
    def brittle(self, margin: float) -> bool: ...
    def brittle(self, margin: Array | float) -> Array | bool:
        """The flag, for an array of margins or for a lone row's float32 as a plain float."""
        return margin <= (self._as_float32 if type(margin) is float else self.threshold)

    @overload
    def risk(self, margin: Array) -> Array: ...
    @overload
    def risk(self, margin: float) -> float: ...
    def risk(self, margin: Any) -> Any:
        """The risk for an array of margins, or for a lone row's as a plain float.

        A margin of 0, which a row without an estimate gets too, has a risk of 1. An exempt row's is
        0. The arithmetic is float64, so that a plain float gets what it would get in an array.
        """
        curve, is_float = self.curve, type(margin) is float
        clip, log, exp = _ON_FLOATS if is_float else _ON_ARRAYS
        relative = relative_margin(margin if is_float else margin.astype(float), self.eps, clip)
        against = curve.linear * (1 - relative) - curve.intercept - curve.slope * log(relative)
        odds = exp(clip(against, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
        risk = (margin < EXEMPT) / (1 + (margin != 0) * odds)
        return risk if is_float else risk.astype(margin.dtype)

    @cached_property
    def _as_float32(self) -> float:
        """The threshold, as numpy rounds it beside an array of float32."""
        return as_float32(self.threshold)

    def applied_to(self, verdicts: Verdicts) -> Verdicts:
        margin = verdicts.margin
        return replace(verdicts, brittle=self.brittle(margin), risk=self.risk(margin))


class Rules:
    """A bundle's `Rule` for each eps. `table` has the arrays of its rules.npz, if it has one."""

    def __init__(self, manifest: Manifest, table: Mapping[str, Array] | None) -> None:
        self.calibrated = Rule(manifest.eps, manifest.threshold, manifest.risk)
        self._table = table
        self._is_proven = manifest.guarantee.proven
        self._only_eps = manifest.only_eps

    def at(self, eps: float | None) -> Rule:
        if eps is None or eps == self.calibrated.eps:
            return self.calibrated
        if self._is_proven:
            if not 0 < as_float32(eps) < EXEMPT:
                raise GuardError(f"eps is {eps:g}; give a positive distance within float32's range")
            return Rule(eps, as_float32(eps), self.calibrated.curve)
        if self._only_eps:
            raise GuardError(
                f"this bundle was calibrated with --only-eps, and holds only eps "
                f"{self.calibrated.eps:g}; calibrate without that flag to ask for another"
            )
        if self._table is None:
            raise GuardError(
                f"this bundle is in format version 1, which holds only eps "
                f"{self.calibrated.eps:g}; calibrate again to ask for another"
            )
        steps = self._table["eps"]
        # Margins are float32, and calibration compares an eps with them as one.
        usable = 0 < eps <= steps[-1].item()
        row = steps.searchsorted(np.float32(eps), side="right") - 1 if usable else -1
        if row < 0:
            low, high = supported_range(steps)
            raise GuardError(
                f"eps {eps:g} is outside the range that this calibration supports; "
                f"give one from {low:g} to {high:g}, or calibrate on more rows"
            )
        threshold, *curve = (self._table[name][row].item() for name in RULE_COLUMNS[1:])
        return Rule(eps, threshold, RiskCurve(*curve))


def supported_range(steps: Array) -> tuple[float, float]:
    """The first and last eps of a table, rounded inward so that they can be typed back."""

    def rounded(value: float, upward: bool) -> float:
        unit = 10.0 ** (math.floor(math.log10(value)) - 3)
        return float(f"{(math.ceil if upward else math.floor)(value / unit) * unit:.4g}")

    return rounded(steps[0].item(), upward=True), rounded(steps[-1].item(), upward=False)


def relative_margin(margin: _Margin, eps: float, clip: Callable[..., Any] = np.clip) -> _Margin:
    relative: _Margin = clip(margin, eps / _RELATIVE_LIMIT, eps * _RELATIVE_LIMIT) / eps
    return relative
