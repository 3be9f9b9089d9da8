"""Handing chunks to workers only a little ahead of their results, so that memory stays bounded."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

_Chunk = TypeVar("_Chunk")
_Job = TypeVar("_Job", bound=Hashable)


def run_ahead(
    start: Callable[[_Chunk], _Job],
    chunks: Iterable[_Chunk],
    most: Callable[[], int],
    finished: Callable[[list[_Job]], _Job] | None = None,
) -> Iterator[tuple[int, _Job]]:
    """Each chunk's number and job, with at most `most()` started that have not been given yet.

    `finished` waits for one of the jobs and returns it. Without it, they come in their order.
    """
    waiting = enumerate(chunks)
    running: dict[_Job, int] = {}
    while True:
        for number, chunk in islice(waiting, max(0, most() - len(running))):
            running[start(chunk)] = number
        if not running:
            return
        job = next(iter(running)) if finished is None else finished(list(running))
        yield running.pop(job), job
