"""The scorers that were fitted, any of which could be served."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from calibration.scorers.cascade import SlidingBand
from calibration.scorers.runner import Exposed
from guard.detection.scorers import ScorerGraphs
from guard.tensors import Array

if TYPE_CHECKING:
    from calibration.scorers.head import Head


@dataclass(frozen=True)
class Candidate:
    """A fitted scorer: its graphs, what it reads of the model, and how it did in validation."""

    name: str
    graphs: ScorerGraphs
    exposed: Exposed = Exposed()  # noqa: RUF009 (it is frozen)
    head: "Head | None" = None  # The network behind its free score, if that is learned.
    validated: Array | None = None  # Its cross-validated score of each fitting row.
    sliding: SlidingBand | None = None  # A cascade's. The band in `graphs` is only a first guess.
    probes: bool = False  # It follows each gradient with a probe.

    @property
    def reads_only_logits(self) -> bool:
        return self.graphs.gradient is None and self.exposed.features is None


@dataclass(frozen=True)
class Candidates:
    """All fitted scorers, the one to serve, and the best that reads only logits, for a sidecar."""

    by_name: dict[str, Candidate]
    served: Candidate
    logits_only: Candidate


@dataclass(frozen=True)
class FreeScore:
    """A free scorer, and what a costly one needs to build on it."""

    candidate: Candidate
    by_rival: bytes  # The graph that gives a margin for each rival.
    margins: Array  # The fitting rows' cross-validated margins [N, rivals].
