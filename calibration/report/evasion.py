"""The result of the adaptive attack, apart from the attack so that reports need no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Evasion:
    """The adaptive attack's counts, over brittle rows: no others can be flipped within eps."""

    rows: int
    flipped_rows: int
    evaded_rows: int  # Flipped, and not flagged.
