"""Running tasks on a problem's rows, without computing any result twice."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibration.inputs.problem import Problem
from calibration.models.building import build_classifier
from calibration.progress import progress_bar
from calibration.running.journal import Journal, open_journal
from calibration.running.local import LocalRunner, classifier_on_one_thread
from calibration.running.on_ray import RayRunner, connected, import_ray
from calibration.running.proof_tasks import Exact, Verify
from calibration.running.provenance import Provenance, row_digests
from calibration.running.tasks import Runner, Search, Task
from guard.backends.devices import check_device
from guard.backends.heap import trim_heap
from guard.tensors import Array

log = logging.getLogger(__name__)

# A GPU takes this many times the rows that a core does. Its passes are sized to its own memory.
_GPU_CHUNK_FACTOR = 32


@dataclass(frozen=True)
class ComputeTarget:
    """The device, and any Ray address, on which the work is done.

    Make it first in a job, so that a missing GPU or extra is refused at once.
    """

    device: str = "cpu"
    ray: str | None = None

    def __post_init__(self) -> None:
        check_device(self.device)
        if self.ray in (None, "local") and self.device != "cpu":
            from calibration.models.devices import find_device

            find_device(self.device)
        if self.ray is not None:
            import_ray(self.ray)


@dataclass(frozen=True)
class Work:
    """A problem, with the runner that computes on its rows and the journal of what is done."""

    problem: Problem
    digests: list[bytes]  # One for each row.
    provenance: Provenance
    runner: Runner
    journal: Journal
    rows_per_pass: int
    progress: bool

    def run(self, task: Task, index: Array) -> Array:
        """The task's figures [rows, figures] on the rows at `index`, computing only what is new."""
        key = self.provenance.key(task)
        rows = self._digests(index)
        # Whole chunks are journalled, so after a kill the rest are cut as they would have been.
        todo = self.pending(task, index)
        size = task.rows_per_chunk(self.rows_per_pass)
        chunks = [todo[start : start + size] for start in range(0, len(todo), size)]
        problem, ties = self.problem, 0
        is_native = problem.original.library is not None
        asked = _with_examples(task) if is_native else task
        if not chunks:
            return self.journal.read(key, rows)
        trim_heap()
        done = len(rows) - len(todo)
        with progress_bar(
            task.label, len(rows), done, shown=self.progress, at_once=True
        ) as advance:
            for number, (figures, examples) in self.runner.map(asked, map(problem.rows, chunks)):
                if is_native and examples is not None:
                    ties += _check_examples(problem, chunks[number], examples)
                kept = examples if asked is task else None
                self.journal.add(key, self._digests(chunks[number]), figures, kept)
                advance(len(chunks[number]))
        if ties:
            log.warning(
                "%d of the examples lie within rounding of the boundary, where the model's own "
                "library keeps its decision. Their rows count as brittle.",
                ties,
            )
        return self.journal.read(key, rows)

    def pending(self, task: Task, index: Array) -> Array:
        """The distinct rows at `index` that the task has yet to run on."""
        done = self.journal.rows(self.provenance.key(task))
        pairs = zip(self._digests(index), index, strict=True)
        return np.fromiter({row: number for row, number in pairs if row not in done}.values(), int)

    def examples(self, task: Task, index: Array) -> Array:
        """The task's examples [rows, features] for the rows at `index`, which it has run on."""
        return self.journal.read(self.provenance.key(task), self._digests(index), "example")

    def remember(self, task: Task, digests: Sequence[bytes], figures: Array) -> None:
        """Take figures that an earlier run measured."""
        self.journal.add(self.provenance.key(task), digests, figures)

    def subsample(self, index: Array, count: int) -> Array:
        """A random but repeatable sample of distinct rows at `index`: those of lowest digest."""
        distinct = {self.digests[number]: number for number in index[::-1]}
        return np.array([distinct[row] for row in sorted(distinct)[:count]], int)

    def first_copies(self) -> Array:
        """The number of the first row that equals each row."""
        first: dict[bytes, int] = {}
        return np.array([first.setdefault(row, number) for number, row in enumerate(self.digests)])

    def _digests(self, index: Array) -> list[bytes]:
        return [self.digests[number] for number in index]


def _with_examples(task: Any) -> Any:
    """A copy of the task that returns any examples that it finds."""
    if isinstance(task, Search):
        return task if task.attack.examples else replace(task, attack=_with_examples(task.attack))
    if getattr(task, "examples", True):
        return task
    if isinstance(task, Verify | Exact):  # The library needs no pruned example to check.
        return replace(task, examples=True, prunes=False)
    return replace(task, examples=True)


def _check_examples(problem: Problem, index: Array, examples: Array) -> int:
    """Check a native model's examples in its own library, and count those that do not flip it.

    Such examples differ from the library only by rounding, since any more stops the run.
    """
    found = ~np.isnan(examples).all(axis=1)
    if (library := problem.original.library) is None or not found.any():
        return 0
    spec, batch = problem.imported.spec, problem.imported.tensor(examples[found])
    decisions = library.check(spec, batch, problem.model.outputs, "adversarial examples")
    own = problem.rule.decide(problem.logits[index[found]])
    return int((~problem.rule.flipped(own, decisions)).sum())


@contextmanager
def working(
    problem: Problem,
    compute: ComputeTarget | None = None,
    *,
    out: Path | None = None,
    progress: bool = False,
) -> Iterator[Work]:
    """Open a `Work`. With `out`, a run that does not reach the end of the block can be resumed."""
    compute = compute or ComputeTarget()
    digests = row_digests(problem.dataset, problem.preprocessing)
    rows = problem.classifier.rows_per_pass * (_GPU_CHUNK_FACTOR if compute.device == "cuda" else 1)
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(out))
        runner: Runner
        if compute.ray is not None:
            stack.enter_context(connected(compute.ray))
            build = partial(classifier_on_one_thread, problem.imported, compute.device)
            runner = RayRunner(build, compute.device, "cpu,calibrate,ray")
        elif compute.device == "cpu":
            runner = LocalRunner(problem.classifier)
        else:
            runner = LocalRunner(build_classifier(problem.imported, compute.device))
        yield Work(problem, digests, Provenance(problem.imported), runner, journal, rows, progress)
