"""The result of the adaptive attack, apart from the attack so that reports need no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Evasion:
    """Counts over brittle rows, since no others can be given a wrong class within eps."""

    rows: int
    flipped_rows: int
    evaded_rows: int  # Flipped, and not flagged.
