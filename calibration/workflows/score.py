"""`guard score`: a flag for each row of data of any size, from a `Guard` or a `Client`.

Nothing here needs torch.
"""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from operator import call
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibration.bulk.judge import Judge, Judged, wanted_outputs
from calibration.bulk.writers import Columns, check_output, print_csv, print_json, write_file
from calibration.config import ScoreSettings
from calibration.data.result_files import HEADER, flattened
from calibration.data.stream import Chunk, FaultCounts, Rows, Stream, open_stream
from calibration.memory import naming_lack_of_memory
from calibration.progress import progress_bar
from calibration.running.on_ray import RayRunner, connected
from calibration.running.processes import allowed_cores, map_in_processes
from guard.errors import quote
from guard.predictor import Guard

if TYPE_CHECKING:
    from guard.client import Client

log = logging.getLogger(__name__)

SECONDS_FOR_A_WORKER = 0.5  # The work that makes up for starting one.
_COUNTS = ("rows", "flagged_rows", "uncovered_rows", "confirmed_rows", "proven_rows")
_KEPT_PREFIX = "data_"


@dataclass(frozen=True, kw_only=True)
class Job:
    """What is written, and where the work is done."""

    out: Path | None = None  # Without it, the rows go to standard output.
    as_json: bool = False
    keep_columns: tuple[str, ...] = ()
    with_scores: bool = True
    with_reasons: bool | None = None  # By default, where the bundle can give them.
    explain: bool = False
    verify: bool = False
    workers: int | None = None  # By default, as many as the cores and the work are worth.
    ray: str | None = None
    progress: bool = False


@dataclass
class Totals:
    """The counts of rows so far, for the summary of a job."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))
    reasons: Counter[str] = field(default_factory=Counter)  # Of the uncovered rows.
    at_fault: Counter[tuple[str, str]] = field(default_factory=Counter)  # By reason and column.

    def add(self, columns: Columns) -> None:
        self.counts["rows"] += len(columns["brittle"])
        flags = ("brittle", "uncovered", "confirmed", "proven")
        for key, name in zip(_COUNTS[1:], flags, strict=True):
            self.counts[key] += int(columns[name].sum())
        self.reasons.update(columns["reason"][columns["uncovered"]].tolist())


@naming_lack_of_memory()
def score(model: "Guard | Client", data: Path, settings: ScoreSettings, job: Job) -> Totals:
    """Write a result for each row, in their order. A row that cannot be judged is uncovered."""
    if job.out is not None:
        check_output(job.out, data)
    reading = settings.reading.for_bundle(model._reader.schema)
    stream = open_stream(data, settings.limit, replace(reading, keep_columns=job.keep_columns))
    outputs = wanted_outputs(model._capabilities, job.with_reasons, job.explain, job.verify)
    build = partial(Judge, model, reading.resize_crop, settings.eps, outputs, job.with_scores)
    totals, faults = Totals(), FaultCounts(stream.rows)
    pandas_types: dict[str, Any] = {}  # Of the kept columns, by their names in the output.

    def scored() -> Generator[Columns, None, None]:
        names = None
        with ExitStack() as stack:
            advance = stack.enter_context(progress_bar("Scoring", stream.rows, shown=job.progress))
            for chunk, judged in _judged(stack, build, stream, job):
                faults.add(judged.faults)
                ours = {**judged.first, **chunk.identifiers, **judged.last}
                if names is None:
                    names = _kept_names(chunk.kept, ours, job)
                    noted = names.keys() & stream.pandas_types.keys()
                    pandas_types.update({names[each]: stream.pandas_types[each] for each in noted})
                totals.add(ours)
                totals.at_fault.update(judged.at_fault)
                advance(len(chunk.rows))
                yield {names[name]: column for name, column in chunk.kept.items()} | ours

    with closing(scored()) as chunks:
        if job.out is not None:
            write_file(job.out, chunks, pandas_types)
        elif job.as_json:
            print_json(chunks, totals.counts)
        else:
            print_csv(chunks)
    faults.warn()
    return totals


def _judged(
    stack: ExitStack, build: Callable[[], Judge], stream: Stream, job: Job
) -> Iterator[tuple[Chunk, Judged]]:
    """Each chunk with its result, in order. The `stack` ends any workers."""
    chunks, workers = stream.chunks, job.workers
    first = next(chunks)
    later_chunks = math.ceil(stream.rows / len(first.rows)) - 1
    if job.ray is None and workers in (None, 1):
        judge, start = build(), time.process_time()
        judged = judge(first.rows)
        worth = int((time.process_time() - start) * later_chunks / SECONDS_FOR_A_WORKER)
        yield first, judged
        if (workers := workers or min(allowed_cores(), worth, later_chunks)) <= 1:
            yield from ((chunk, judge(chunk.rows)) for chunk in chunks)
            return
    else:
        chunks = chain([first], chunks)

    waiting: deque[Chunk] = deque()  # Those that workers have. Only their rows are sent.

    def sent() -> Iterator[Rows]:
        for chunk in chunks:
            waiting.append(chunk)
            yield chunk.rows if job.ray is None else chunk.rows.without_paths()

    results: Iterator[Judged]
    if job.ray is None:
        started = map_in_processes(build, call, sent(), min(workers or 1, later_chunks + 1))
        results = stack.enter_context(closing(started))
    else:
        stack.enter_context(connected(job.ray))
        runner = RayRunner(build, "cpu", "cpu,data,ray")
        results = (result for _, result in runner.map(call, sent(), in_order=True))
    for result in results:
        yield waiting.popleft(), result


def _kept_names(kept: Collection[str], ours: Columns, job: Job) -> dict[str, str]:
    """Each kept column's name in the output: its own, unless a score file needs that."""
    reserved = {HEADER, *ours, *flattened(ours), *(_COUNTS if job.as_json and not job.out else ())}
    taken, names = {*reserved, *kept}, {name: name for name in kept}
    for name in (name for name in kept if name in reserved):
        while names[name] in taken:
            names[name] = _KEPT_PREFIX + names[name]
        taken.add(names[name])
        message = "The column %s is kept as %s, since a score file has one of that name."
        log.warning(message, quote(name), quote(names[name]))
    return names
