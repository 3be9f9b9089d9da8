"""`guard review`: the inputs that a server kept, as a page or as a table. This needs no torch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibration.data.images import opened
from calibration.data.reading import as_name, text_array
from calibration.data.reviews import KeptInput
from calibration.progress import in_batches
from calibration.report.templates import TEMPLATES, image_url
from guard.bundle.preprocessing import AS_THEY_ARE, WHITE
from guard.bundle.resize_crop import ResizeCrop, channels_last
from guard.capture.review import Cell, Decision
from guard.errors import GuardError
from guard.tensors import Array

_LEAST_SIDE = 4
_SHOWN_VALUES = 40
_COMMON_PAIRS = 5


@dataclass(frozen=True)
class Card:
    """One input on the page. It has a picture, or cells, or the reason that it has neither."""

    kept: KeptInput
    picture: str | None = None  # A data URL.
    cells: Sequence[tuple[str, str]] = ()
    more_cells: int = 0
    fault: str | None = None


def by_brittleness(kept: Sequence[KeptInput]) -> list[KeptInput]:
    """The inputs by margin over eps, least first. Uncovered ones have none, and come last."""
    return sorted(
        kept, key=lambda each: (each.record.uncovered, each.record.margin / each.header.eps)
    )


def review_page(kept: Sequence[KeptInput], limit: int) -> str:
    """One self-contained HTML page that shows the first `limit` inputs."""
    parts = in_batches("Drawing", np.arange(min(limit, len(kept))), 1, shown=True)
    cards = [_card(kept[place]) for (place,) in parts]
    pairs = Counter(
        (in_words(each, each.record.class_name), in_words(each, each.record.rival))
        for each in kept
        if each.record.rival is not None
    )
    return TEMPLATES.get_template("review.html").render(
        kept=kept,
        cards=cards,
        models=sorted({as_name(each.header.model) for each in kept}),
        times=sorted(each.record.time[:16].replace("T", " ") for each in kept),
        pairs=[each for each in pairs.most_common(_COMMON_PAIRS) if each[1] > 1],
        uncovered=sum(each.record.uncovered for each in kept),
        in_words=in_words,
        as_name=as_name,
        listed=_listed,
    )


def review_table(kept: Sequence[KeptInput]) -> dict[str, Array]:
    """Columns for labelling and retraining: each file, its verdict, and a table's own cells."""
    records = [each.record for each in kept]
    columns = {"file": text_array(each.name for each in kept)}
    for name in ("time", "model", "id", "trace_id", "reason"):
        columns[name] = text_array(as_name(getattr(each, name) or "") for each in records)
    for name in ("row", "margin", "risk"):
        columns[name] = np.array([getattr(each, name) for each in records])
    for name, field in (("class", "class_name"), ("rival", "rival")):
        decisions = (getattr(each, field) for each in records)
        columns[name] = text_array("" if each is None else as_name(each) for each in decisions)
    if any(each.reasons is not None for each in records):
        columns["reasons"] = text_array(_listed(each.reasons) for each in records)
    features = dict.fromkeys(name for each in kept for name in each.cells)
    if features:  # A table's columns keep their names, whatever those are.
        columns = {f"guard_{name}": column for name, column in columns.items()}
    return columns | {
        name: text_array(_text(each.cells.get(name)) for each in kept) for name in features
    }


def in_words(kept: KeptInput, decision: str | Decision | None) -> str:
    """A decision's name, by the decision rule of the bundle that flagged `kept`."""
    if decision is None:
        return "unknown"
    return as_name(
        decision if isinstance(decision, str) else kept.header.decision.name(decision, None)
    )


def _listed(reasons: Sequence[str] | None) -> str:
    return ", ".join(map(as_name, reasons or ()))


def _card(kept: KeptInput) -> Card:
    try:
        if kept.is_image_file:
            return Card(kept, _photo(kept))
        if kept.record.cells is not None:
            cells = [(name, _text(cell) or "missing") for name, cell in kept.cells.items()]
            return Card(kept, None, cells[:_SHOWN_VALUES], len(cells[_SHOWN_VALUES:]))
        values = kept.values()
    except GuardError:
        return Card(kept, fault="Its file is damaged, or has been taken away.")
    if values.ndim in (2, 3):
        image = channels_last(values[None])[0]
        if image.shape[2] in (1, 3) and min(image.shape[:2]) >= _LEAST_SIDE:
            return Card(kept, image_url(_shades(image, kept), exact=False))
    first = values.ravel()[:_SHOWN_VALUES]
    cells = [(str(place), str(value)) for place, value in enumerate(first)]
    return Card(kept, None, cells, values.size - len(first))


def _photo(kept: KeptInput) -> str:
    """A data URL of the whole image, upright, although the model may have seen only a crop."""
    with opened(kept.path, 0, ResizeCrop()) as picture:
        pixels = ResizeCrop().apply(picture.decode(False), picture.name)
    return image_url(pixels if picture.white == WHITE else pixels / (picture.white or 1), False)


def _shades(image: Array, kept: KeptInput) -> Array:
    """An image scaled to [0, 1]: pixels as they are, and others by their bounds or their range."""
    preprocessing = kept.header.preprocessing
    if (preprocessing.white or 0) > AS_THEY_ARE:
        return image
    low, high = preprocessing.bounds or (image.min(), image.max())
    return np.asarray((image - low) / ((high - low) or 1))


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return np.format_float_positional(cell, trim="-") if not math.isnan(cell) else ""
    return "" if cell is None else as_name(cell)
