"""A progress bar with the time left, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from guard.tensors import Array

_BRIEF_SECONDS = 1


@contextmanager
def progress_bar(
    label: str, total: int, done: int = 0, *, shown: bool, unit: str = "rows", at_once: bool = False
) -> Iterator[Callable[[int], object]]:
    """Gives the function that moves it on. Unless `at_once`, a brief step gets none."""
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


def in_batches(label: str, index: Array, size: int, *, shown: bool) -> Iterator[Array]:
    """Parts of `index`, with a bar that moves on as each is done with."""
    with progress_bar(label, len(index), shown=shown) as advance:
        for start in range(0, len(index), size):
            yield (part := index[start : start + size])
            advance(len(part))
