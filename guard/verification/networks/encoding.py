"""From the model's input to the network's, in which imputers and encoders are linear."""

from dataclasses import dataclass

import numpy as np

from guard.tensors import Array
from guard.verification.tolerances import same


@dataclass(frozen=True, eq=False)
class Encoding:
    """The network takes each feature's number, and then 0 or 1 for each level.

    A level is a gap in one column, or one of its categories. Images have none.
    """

    listed: Array  # For each feature: whether the model is known only at its levels.
    column: Array  # Of each level.
    value: Array  # Of each level, as the model takes it. NaN is a gap.
    answered: Array  # For each level: whether the model's arithmetic gets numbers there.

    @property
    def size(self) -> int:
        return len(self.listed) + len(self.column)

    def encode(self, row: Array) -> Array | None:
        """[size] for a flat row of the model's input. None if the network is unknown there."""
        held = same(row[self.column], self.value) & self.answered
        is_number = np.isfinite(row) & ~self.listed
        known = is_number.copy()
        known[self.column[held]] = True
        if not known.all():
            return None
        return np.concatenate([np.where(is_number, row, 0), held], dtype=np.float64)

    def level(self, column: int, value: float) -> int | None:
        """Its place in the network's input."""
        found = np.flatnonzero((self.column == column) & same(self.value, value) & self.answered)
        return len(self.listed) + int(found[0]) if len(found) else None
