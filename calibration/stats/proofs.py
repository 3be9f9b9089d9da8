"""The shares of rows that are confirmed, proven and undecided, and what they say of the recall."""

from dataclasses import dataclass
from typing import Self

from calibration.stats.evaluation import share_interval
from guard.tensors import Array


@dataclass(frozen=True)
class ProofFigures:
    """The shares of some rows that are confirmed, proven and undecided, with 95% intervals.

    A confirmed row has an adversarial example within eps, and a proven one is known to have none.
    """

    rows: int
    confirmed_ratio: float
    confirmed_interval: tuple[float, float]
    proven_ratio: float
    proven_interval: tuple[float, float]
    undecided_ratio: float
    undecided_interval: tuple[float, float]
    # As if each undecided row were brittle if it is unflagged, and robust if it is flagged. None
    # where no row is then brittle.
    recall_against_any_attack: float | None
    recall_against_any_attack_interval: tuple[float, float]

    @classmethod
    def of(cls, confirmed: Array, proven: Array, flagged: Array) -> Self:
        """The figures from three masks of one or more rows. An example outweighs a proof."""
        proven = proven & ~confirmed
        caught = int((flagged & confirmed).sum())
        at_worst = caught + int((~flagged & ~proven).sum())
        recall = _share(caught, at_worst) if at_worst else (None, (0.0, 1.0))
        rows = len(flagged)
        return cls(
            rows,
            *_share(int(confirmed.sum()), rows),
            *_share(int(proven.sum()), rows),
            *_share(int((~confirmed & ~proven).sum()), rows),
            *recall,
        )

    def __str__(self) -> str:
        shares = (
            f"Of {self.rows:,} rows, {self.confirmed_ratio:.1%} are confirmed brittle by an "
            f"example, {self.proven_ratio:.1%} are proven robust, and {self.undecided_ratio:.1%} "
            "are undecided (95% interval {:.1%} to {:.1%}).".format(*self.undecided_interval)
        )
        if self.recall_against_any_attack is None:
            return f"{shares} Every unflagged row is proven."
        low, high = self.recall_against_any_attack_interval
        return (
            f"{shares} On these rows, recall against any attack is at least "
            f"{self.recall_against_any_attack:.1%} (95% interval {low:.1%} to {high:.1%})."
        )


def _share(count: int, rows: int) -> tuple[float, tuple[float, float]]:
    return count / rows, share_interval(count, rows)
