"""A progress bar with the time left, on standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from guard.tensors import Array

_BRIEF_SECONDS = 1


@contextmanager
def progress_bar(
    label: str, total: int, done: int = 0, *, shown: bool, unit: str = "rows", at_once: bool = False
) -> Iterator[Callable[[int], object]]:
    """Yield the function that advances a bar. A brief step shows no bar, unless `at_once`."""
    if find_spec("tqdm") is None:  # `guard score` runs on arrays without the data extra.
        yield int
        return
    from tqdm import tqdm

    with tqdm(
        total=total,
        initial=done,
        desc=label,
        unit=unit,
        bar_format="{desc}: {percentage:3.0f}%|{bar:24}| {n}/{total} {unit}, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else 5,  # A log keeps every redraw.
        delay=0 if at_once else _BRIEF_SECONDS,
        disable=not shown,
    ) as bar:
        yield bar.update


def counted(label: str, parts: Iterable[Array], rows: int, *, shown: bool) -> Iterator[Array]:
    """Yield the parts, and advance a bar by each one's rows once the caller is done with it."""
    with progress_bar(label, rows, shown=shown) as advance:
        for part in parts:
            yield part
            advance(len(part))


def in_batches(label: str, index: Array, size: int, *, shown: bool) -> Iterator[Array]:
    """Yield `index` in batches of `size`, with a progress bar."""
    parts = (index[start : start + size] for start in range(0, len(index), size))
    return counted(label, parts, len(index), shown=shown)
