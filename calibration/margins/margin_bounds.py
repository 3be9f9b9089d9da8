"""What is known of each row's margin. Brittleness is defined here."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array


@dataclass(frozen=True)
class MarginBounds:
    """Lower and upper bounds on margins, in data units, with one value a row in each array.

    A row without an adversarial example is *unbroken* if the attacks could search around it, as
    where the threat model leaves it no way to another class. Otherwise it is *in doubt*.

    An unbroken row does not count as brittle, though it is not proven robust. A row in doubt counts
    as brittle. Either nothing could search around it, because it has no gradient and the data has
    no row of another class, or ONNX Runtime did not confirm its example.
    """

    lower: Array  # 0 where nothing is known. CLEVER's is an estimate, and no proof.
    upper: Array  # The distance to an adversarial example, and infinite without one.
    searched: Array  # An attack could search, so `upper` is the margin as far as it can tell.
    flat: Array  # The model has gradients, but none at this row.
    # For a row that was only examined at one eps: a margin on the same side of it. NaN for others.
    estimate: Array | None = None
    has_margins: bool = True  # False where only each row's side of one eps was found out.
    sample: Array | None = None  # Set if only these random rows got their whole margins.

    @classmethod
    def from_attack(cls, margin: Array, flat: Array) -> Self:
        """Make bounds from an attack's margins: infinite if unbroken, and NaN if in doubt."""
        searched = ~np.isnan(margin)
        return cls(np.zeros_like(margin), np.where(searched, margin, np.inf), searched, flat)

    @classmethod
    def from_lower(cls, lower: Array) -> Self:
        """Make bounds from lower ones alone, with NaN for a row that has none."""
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
        """Which rows are proven up to their example's distance, or have no example at all."""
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
    def measured(self) -> Array:
        """The rows from which to describe the margins: the `sample`, or else all."""
        return np.ones_like(self.flat) if self.sample is None else self.sample

    @property
    def median(self) -> float | None:
        """The median margin of the `measured` rows with an example or an estimate, if any."""
        found = self.found[np.isfinite(self.found) & self.measured]
        return float(np.median(found)) if len(found) and self.has_margins else None
