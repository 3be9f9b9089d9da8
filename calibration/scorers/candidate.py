"""A scorer that could be served."""

from dataclasses import dataclass

from calibration.scorers.cascade import SlidingBand
from calibration.scorers.head import Head
from calibration.scorers.observer import Exposed
from guard.detection.scorers import ScorerGraphs
from guard.tensors import Array


@dataclass(frozen=True)
class Candidate:
    name: str
    graphs: ScorerGraphs
    exposed: Exposed = Exposed()  # noqa: RUF009 (it is frozen)
    head: Head | None = None  # Of its free score, if that is learned.
    validated: Array | None = None  # Its score of each fitting row, as if that had been held out.
    sliding: SlidingBand | None = None  # A cascade's. The band in `graphs` is only a first guess.
    probes: bool = False

    @property
    def reads_only_logits(self) -> bool:
        return self.graphs.gradient is None and self.exposed.features is None


@dataclass(frozen=True)
class Candidates:
    by_name: dict[str, Candidate]
    served: Candidate
    logits_only: Candidate
