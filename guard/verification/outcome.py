"""What verification finds out about each row."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from guard.tensors import Array


class UnsupportedError(Exception):
    """A model cannot be bounded. The message completes "there are no proofs, since ..."."""


@dataclass(frozen=True)
class Outcome:
    """The result for a batch. A row that is neither proven nor confirmed is undecided."""

    proven: Array  # No change within eps alters the decision in a way that counts.
    confirmed: Array  # Such a change was found, and the model itself confirms it.
    example: Array  # That changed row, as the model takes it. Elsewhere the row itself.

    @classmethod
    def undecided(cls, batch: Array) -> Self:
        """An outcome for a search to fill in, with every row undecided.

        A search writes only what is final, so it may be stopped anywhere.
        """
        return cls(np.zeros(len(batch), bool), np.zeros(len(batch), bool), batch.copy())
