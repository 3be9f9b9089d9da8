"""The preflight check that the first rows, which --limit keeps, can stand for all of the data."""

import contextlib
from collections.abc import Callable, Collection
from functools import cache

import numpy as np

from calibration.checks import Alarm, enforce
from calibration.data.dataset import Cut, Dataset
from calibration.data.labels import is_lopsided
from calibration.data.stored import StoredRows
from guard.bundle.folder import Bundle
from guard.errors import GuardError
from guard.tensors import Array

_FEWEST_ROWS = 50
_MOST_ROWS = 500


def sorted_limit(
    dataset: Dataset, decide: Callable[[StoredRows], Array], rows: int = _MOST_ROWS
) -> Alarm | None:
    """An alarm if the data looks sorted by class. `decide` is run on at most twice `rows` rows."""
    if dataset.cut is None or not _is_sorted(dataset, dataset.cut, decide, rows):
        return None
    return Alarm(
        "sorted",
        f"--limit {len(dataset)} takes the first rows, and the data looks sorted by class, so the "
        f"result would not hold for the classes that come later; give --sample {len(dataset)}",
    )


def check_limit(bundle: Bundle, dataset: Dataset, accept: Collection[str]) -> None:
    """Stop where `sorted_limit` raises an alarm for a bundle's decisions."""
    from guard.predictor import Guard, Predictor  # `sorted_limit` alone needs none of it.

    load = cache(lambda: Guard(Predictor(bundle)))  # Labels often decide it without the model.

    def decide(rows: StoredRows) -> Array:
        guard = load()
        batches = (guard._reader.prepare(x, dataset.is_resized) for x in rows.chunks())
        return np.concatenate([guard.predict(batch).prediction for batch in batches])

    enforce([sorted_limit(dataset, decide, min(_MOST_ROWS, len(dataset)))], accept)


def _is_sorted(
    dataset: Dataset, cut: Cut, decide: Callable[[StoredRows], Array], rows: int
) -> bool:
    """Whether the kept rows' classes come in runs, or differ from those of the later rows."""
    if cut.lopsided is not None:
        return cut.lopsided
    if len(dataset) < _FEWEST_ROWS:
        return False
    index = dataset.spread(min(rows, len(dataset)))
    has_labels = cut.sample is None and dataset.labels is not None
    first = decide(dataset.x.take(index)) if not has_labels else np.asarray(dataset.labels)[index]
    later = None
    with contextlib.suppress(GuardError):  # Rows past the limit need not be sound.
        later = None if cut.sample is None else decide(cut.sample(rows))
    both = first if later is None else np.concatenate([first, later])
    classes = np.unique(both, axis=0, return_inverse=True)[1]
    kept = classes[: len(first)]
    by_chance = 1 - np.square(np.bincount(kept) / len(kept)).sum()
    if np.mean(kept[1:] != kept[:-1]) < by_chance / 2 - 0.05:  # The classes come in runs.
        return True
    return bool(by_chance == 0) if later is None else is_lopsided(classes, len(kept))
