"""Which rows an attack at one eps may skip, and what the full attack says of that choice.

A row is skipped, and taken to be robust, if its estimated margin is past a cut, which is a multiple
of eps. `calibration.running.triage` runs the attacks, and widens a cut that fails its check.

A small check proves little: no brittle row in a sample of 100 still allows 3.6% of the skipped rows
to be brittle, at 95%. The report says how many that is.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from calibration.stats.evaluation import is_measured, share_interval
from guard.tensors import Array

_WIDENING = 2  # A cut that fails its check moves this many times as far beyond eps.
_USUAL = 0.75  # The cut must cover the estimates' error on this share of the rows.
_LEAST_SLOPE_RATIOS = (2.5, 1.5, 1.25)  # For the second rival and on, however few rows show it.
_RATIO_STEP = 0.25  # So that a few more rows seldom change it, and their results are reused.


def slope_ratios(slopes: Array) -> tuple[float, ...]:
    """For each rival but the first: how much steeper it, or any after it, is than all before it.

    `slopes` is [rows, rivals], from the highest rival down. The factor is the most on any row.
    """
    before = np.maximum.accumulate(slopes, axis=1)[:, :-1]
    after = np.maximum.accumulate(slopes[:, ::-1], axis=1)[:, ::-1][:, 1:]
    factors = np.divide(after, before, out=np.ones_like(after), where=before > 0).max(axis=0)
    least = np.append(_LEAST_SLOPE_RATIOS, np.ones(len(factors)))[: len(factors)]
    rounded = np.ceil(np.maximum(factors, least) / _RATIO_STEP) * _RATIO_STEP
    return tuple(rounded.tolist())


@dataclass(frozen=True)
class CutCheck:
    """The full attack on a random sample of the rows that one cut skipped, and on its nearest."""

    cut: float  # In multiples of eps.
    skipped_rows: int  # The rows that the sample was drawn from.
    sampled_rows: int
    brittle_rows: int  # Of the sample.
    brittle_ratio_interval: tuple[float, float]  # At 95%, for all that it was drawn from.
    nearest_rows: int
    nearest_brittle_rows: int
    overestimate: float  # The upper quartile of the sample's estimates over its margins.

    @classmethod
    def of(
        cls, cut: float, skipped_rows: int, estimate: Array, sample: Array, nearest: Array
    ) -> Self:
        """The check from three arrays, all in multiples of eps.

        `estimate` and `sample` are the sampled rows' estimated and attacked margins. `nearest` has
        the attacked margins of the skipped rows that lie nearest to the cut.
        """
        brittle_rows = int(np.sum(sample <= 1))
        known = is_measured(sample) & np.isfinite(estimate)
        errors = estimate[known] / sample[known]
        return cls(
            cut=cut,
            skipped_rows=skipped_rows,
            sampled_rows=len(sample),
            brittle_rows=brittle_rows,
            brittle_ratio_interval=share_interval(brittle_rows, len(sample)),
            nearest_rows=len(nearest),
            nearest_brittle_rows=int(np.sum(nearest <= 1)),
            overestimate=float(np.quantile(errors, _USUAL)) if len(errors) else 1.0,
        )

    @property
    def passed(self) -> bool:
        found = self.brittle_rows + self.nearest_brittle_rows
        return not found and self.overestimate <= self.cut

    @property
    def wider_cut(self) -> float:
        return 1 + _WIDENING * (max(self.cut, self.overestimate) - 1)


@dataclass(frozen=True)
class Triage:
    """How many distinct rows a short PGD broke, the full attack took, and both skipped."""

    effort: str  # Of the full attack.
    confirmed_rows: int  # PGD found an example within eps.
    attacked_rows: int  # In full.
    skipped_rows: int  # Taken to be robust.
    checks: list[CutCheck]  # One for each cut that was tried.

    def __str__(self) -> str:
        if not self.skipped_rows:
            rest = f"and the other {self.attacked_rows:,} got the {self.effort} attack"
            return (
                f"A short PGD at eps broke {self.confirmed_rows:,} rows, {rest}.{self._widened()}"
            )
        last = self.checks[-1]
        low, high = last.brittle_ratio_interval
        return (
            f"Brittle here means brittle to a short PGD at eps, which broke "
            f"{self.confirmed_rows:,} rows. The {self.effort} attack ran on {self.attacked_rows:,} "
            f"others, and {self.skipped_rows:,} were skipped as too far from the boundary, at a "
            f"cut of {last.cut:.3g} times eps.{self._widened()} As a check, it found "
            f"{last.brittle_rows} brittle in a random sample of {last.sampled_rows:,} rows past "
            f"that cut (95% interval {low:.0%} to {high:.1%}), which still allows up to "
            f"{math.ceil(high * self.skipped_rows):,} among those skipped."
        )

    def _widened(self) -> str:
        failed = [check for check in self.checks if not check.passed]
        if not failed:
            return ""
        found = sum(check.brittle_rows + check.nearest_brittle_rows for check in failed)
        checked = sum(check.sampled_rows + check.nearest_rows for check in failed)
        cause = (
            f"{found} of {checked} rows past a narrower one were brittle"
            if found
            else "PGD overestimates this model's margins"
        )
        return f" The cut was widened, since {cause}."
