"""What is known of each row's margin. Brittleness is defined here."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array


@dataclass(frozen=True)
class MarginBounds:
    """One value a row in each array. Distances are in data units.

    A row without an adversarial example is *unbroken* if the attacks could search around it, as
    where the threat model leaves it no way to another class. Otherwise it is *in doubt*.
    """

    lower: Array  # 0 where nothing is known. CLEVER's is an estimate, and no proof.
    upper: Array  # The distance to an adversarial example, and infinite without one.
    searched: Array  # An attack could search, so `upper` is the margin as far as it can tell.
    flat: Array  # The model has gradients, but none at this row.
    # For a row that was only settled at one eps: a margin on the same side of it. NaN for others.
    estimate: Array | None = None
    has_margins: bool = True  # False where only each row's side of one eps was found out.

    @classmethod
    def from_attack(cls, margin: Array, flat: Array) -> Self:
        """From a margin file's column: infinite for an unbroken row, and NaN for one in doubt."""
        searched = ~np.isnan(margin)
        return cls(np.zeros_like(margin), np.where(searched, margin, np.inf), searched, flat)

    @classmethod
    def from_lower(cls, lower: Array) -> Self:
        """NaN is a row that has none."""
        nowhere = np.zeros(len(lower), bool)
        return cls(np.nan_to_num(lower), np.full_like(lower, np.inf), nowhere, nowhere)

    @property
    def margin(self) -> Array:
        """The least eps at which each row counts as brittle: 0 in doubt, infinite if unbroken."""
        measured = np.where(self.searched, self.upper, self.lower)
        return (
            measured if self.estimate is None else np.where(self.estimated, self.estimate, measured)
        )

    @property
    def estimated(self) -> Array:
        return np.zeros_like(self.flat) if self.estimate is None else ~np.isnan(self.estimate)

    @property
    def found(self) -> Array:
        """The margin by an example, or its estimate where there is one. Infinite without either."""
        return np.where(self.has_example | self.estimated, self.margin, np.inf)

    @property
    def exact(self) -> Array:
        """Proven up to the example's own distance. That is infinite if nothing flips the row."""
        exact: Array = self.searched & (self.lower == self.upper)
        return exact

    def brittle(self, eps: float) -> Array:
        brittle: Array = self.margin <= eps
        return brittle

    @property
    def has_example(self) -> Array:
        found: Array = np.isfinite(self.upper)
        return found

    @property
    def unbroken(self) -> Array:
        unbroken: Array = self.searched & ~self.has_example & ~self.estimated
        return unbroken

    @property
    def in_doubt(self) -> Array:
        in_doubt: Array = ~self.searched & (self.lower == 0)
        return in_doubt

    @property
    def median(self) -> float | None:
        """Of the rows that have an example or an estimate."""
        found = self.found[np.isfinite(self.found)]
        return float(np.median(found)) if len(found) and self.has_margins else None
