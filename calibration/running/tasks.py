"""What is measured on a chunk of rows. A task holds plain values, which are part of its key.

Each task imports its attack when it runs, so that a job which needs none does not load torch.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from calibration.margins.attacks.efforts import EFFORTS
from calibration.margins.bounds.sampling import Sampling
from calibration.margins.threats.threat_model import ThreatModel
from calibration.models.classifier import Classifier
from guard.tensors import Array

_SEARCHED_TOGETHER = 4
_PGD_PASSES_A_CHUNK = 4  # Rows drop out at each stage, and the rest should still fill a pass.


class Result(NamedTuple):
    """What a task gives for one chunk of rows."""

    figures: Array  # Float32 [N, figures].
    examples: Array | None  # Float32 [N, features].


class Task(Protocol):
    """A measurement that can be run on any chunk of rows, in any process."""

    label: ClassVar[str]  # Of its progress bar.
    needs_torch: ClassVar[bool]

    def rows_per_chunk(self, rows_per_pass: int, /) -> int: ...

    def __call__(self, classifier: Classifier, x: Array) -> Result: ...


@dataclass(frozen=True)
class Attack:
    """Attack rows for their margins. The one figure is the margin, or NaN without an example."""

    threat: ThreatModel
    effort: str
    seed: int
    examples: bool
    label: ClassVar[str] = "Attacking"
    needs_torch: ClassVar[bool] = True

    def rows_per_chunk(self, rows_per_pass: int) -> int:
        # With many runs for each row, few rows fill a pass, and more cores get a share.
        return max(1, rows_per_pass // (3 if self.effort == "thorough" else 1))

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        from calibration.margins.attacks.confirm import confirmed_margins

        effort = EFFORTS[self.effort]
        margins, examples = confirmed_margins(classifier, x, self.threat, effort, self.seed)
        return Result(margins[:, None], examples if self.examples else None)


@dataclass(frozen=True)
class Search:
    """Search without gradients. The figures are the margin, and 1 for a row without a gradient.

    It repeats the attack to start from its example, which a reused margin does not come with.
    """

    attack: Attack
    anchors: Array
    label: ClassVar[str] = "Searching without gradients"
    needs_torch: ClassVar[bool] = True

    def rows_per_chunk(self, rows_per_pass: int) -> int:
        return min(_SEARCHED_TOGETHER, rows_per_pass)

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        from calibration.margins.attacks.confirm import searched_margins

        attack = self.attack
        margins, examples, flat = searched_margins(
            classifier, x, attack.threat, EFFORTS[attack.effort], attack.seed, self.anchors
        )
        return Result(np.stack([margins, flat], axis=1), examples if attack.examples else None)


@dataclass(frozen=True)
class AttackAtEps:
    """Attack rows at one eps. The figures are the fields of a `PgdResult`."""

    threat: ThreatModel
    eps: float
    cut: float
    slope_ratios: tuple[float, ...]
    label: ClassVar[str] = "Attacking at eps"
    needs_torch: ClassVar[bool] = True

    def rows_per_chunk(self, rows_per_pass: int) -> int:
        return _PGD_PASSES_A_CHUNK * rows_per_pass

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        from calibration.margins.attacks.pgd import attack_at_eps

        found = attack_at_eps(classifier, x, self.threat, self.eps, self.cut, self.slope_ratios)
        return Result(np.stack(found, axis=1), None)


@dataclass(frozen=True)
class Clever:
    """Score rows by CLEVER. The figures are the fields of a `Score`."""

    threat: ThreatModel
    sampling: Sampling
    label: ClassVar[str] = "CLEVER"
    needs_torch: ClassVar[bool] = True

    def rows_per_chunk(self, _: int) -> int:
        return 1

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        from calibration.margins.bounds.clever import clever

        scores = [clever(classifier, row, self.threat, self.sampling) for row in x]
        return Result(np.array(scores, np.float32), None)


@dataclass(frozen=True)
class Slopes:
    """Measure `rival_slopes`. There is a figure for each decision score."""

    threat: ThreatModel
    rivals: int
    label: ClassVar[str] = "Measuring slopes"
    needs_torch: ClassVar[bool] = True

    def rows_per_chunk(self, rows_per_pass: int) -> int:
        return rows_per_pass

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        from calibration.margins.slopes import rival_slopes

        return Result(rival_slopes(classifier, x, self.threat.norm, self.rivals), None)


@dataclass(frozen=True)
class StepSlopes:
    """Measure `step_slopes`. There is a figure for each rival, from the least gap up."""

    threat: ThreatModel
    eps: float
    rivals: int
    max_gap: float = math.inf
    label: ClassVar[str] = "Measuring slopes"
    needs_torch: ClassVar[bool] = True

    def rows_per_chunk(self, rows_per_pass: int) -> int:
        return rows_per_pass

    def __call__(self, classifier: Classifier, x: Array) -> Result:
        from calibration.margins.slopes import step_slopes

        slopes = step_slopes(classifier, x, self.threat, self.eps, self.rivals, self.max_gap)
        return Result(slopes, None)


class Runner(Protocol):
    """Runs a task on chunks. Each gets one thread, so the number of cores changes no result."""

    @property
    def workers(self) -> int | None:
        """The chunks that this process attacks at a time. None where others do."""

    def map(self, task: Task, chunks: Iterable[Array]) -> Iterator[tuple[int, Result]]:
        """Each chunk's number and result, as they finish. Only a few chunks are read ahead."""
