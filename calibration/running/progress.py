"""A progress bar with the time left, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress_bar(
    label: str, rows: int, done: int, *, shown: bool
) -> Iterator[Callable[[int], object]]:
    """Gives the function that moves it on by some rows."""
    with tqdm(
        total=rows,
        initial=done,
        desc=label,
        bar_format="{desc}: {percentage:3.0f}%|{bar:24}| {n}/{total} rows, {remaining} left",
        mininterval=0.2 if sys.stderr.isatty() else 5,  # A log keeps every redraw.
        disable=not shown,
    ) as bar:
        yield bar.update
