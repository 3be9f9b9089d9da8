"""Rows that cannot be read. A few are marked, and many show that the data is wrong as a whole."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from guard.errors import GuardError, one_line
from guard.tensors import Array

log = logging.getLogger(__name__)

_MOST_WARNINGS = 5


class Fault(NamedTuple):
    """Rows of one chunk that cannot be judged, for one cause."""

    reason: str  # As a score file gives it.
    rows: Array
    message: str  # The cause and the remedy, for the first of them.
    tolerated: float = 0.5  # The share of all rows that may have it.
    cause: Hashable = None  # It tells apart the faults that have one reason.


class FaultCounts:
    """The faults so far, in a run on that many `rows`."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._counts = Counter[Hashable]()
        self._messages: dict[Hashable, str] = {}

    def add(self, faults: Iterable[Fault]) -> None:
        """Stop once a fault is in more rows than it may be. A single row never stops a run."""
        for fault in faults:
            key = fault.reason, fault.cause
            message = self._messages.setdefault(key, fault.message)
            self._counts[key] += len(fault.rows)
            if (count := self._counts[key]) > max(1, fault.tolerated * self._rows):
                raise GuardError(f"{message} (at least {count:,} of {self._rows:,} rows are so)")

    def warn(self) -> None:
        """Say where each of the commonest faults first is."""
        for key, count in self._counts.most_common(_MOST_WARNINGS):
            rows = "1 row is" if count == 1 else f"{count:,} rows are"
            log.warning("%s uncovered for this: %s.", rows, one_line(self._messages[key]))
