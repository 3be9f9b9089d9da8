"""A model of transformers as MODEL: the settings that its files state, and their parity check."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np
from PIL import Image

from calibration.config import ProblemSettings
from calibration.data.dataset import Dataset
from calibration.data.images import read_listed
from calibration.data.reading import Reading
from calibration.data.stored import StoredRows
from calibration.graph.batching import BatchedModel
from calibration.graph.precision import agree
from calibration.inputs.base_config import BaseConfig
from calibration.sources.hugging_face import OUTPUT, Pretrained
from calibration.sources.image_processor import cannot_reproduce
from guard.bundle.preprocessing import WHITE, Preprocessing
from guard.detection.verdicts import as_logits
from guard.errors import GuardError
from guard.rows.images import ImageSource
from guard.tensors import Array

_Settings = TypeVar("_Settings", bound=ProblemSettings)

_IN_ITS_FILES = ("mean", "std", "channels", "resize", "crop", "interpolation", "input", "hold")
_CHECKED_TENSORS, _CHECKED_LOGITS = 256, 16
_MOST_LEVELS = 0.02  # Between our tensor and theirs. Rounding is far below it.
# Heights and widths that clients may send and the data may lack. Their crops round both ways.
_OTHER_SIZES = ((333, 500), (641, 427), (301, 303), (47, 35))


def with_pretrained_settings(
    model: Pretrained, settings: _Settings, base: BaseConfig | None
) -> _Settings:
    """The settings that the model's own files state, which override any from --like.

    A flag may rename the classes, but may not change how the input is made.
    """
    for name in (name for name in _IN_ITS_FILES if getattr(settings, name)):
        raise GuardError(
            f"{settings.declared()[name].flag} cannot go with {model.name}, whose own files say "
            "how its input is made; leave it out"
        )
    processor = model.processor
    names = settings.class_names
    if names is None or (base is not None and names == base.manifest.class_names):
        names = model.class_names or names
    has_rule = settings.top_k is not None or settings.min_confidence is not None
    return replace(
        settings,
        mean=processor.mean,
        std=processor.std,
        channels=processor.channels,
        bounds=(0.0, 1.0) if isinstance(settings.bounds, str) else settings.bounds,
        class_names=names,
        multi_label=settings.multi_label or (model.is_multi_label and not has_rule),
    )


def check_parity(
    model: Pretrained, dataset: Dataset, preprocessing: Preprocessing, served: BatchedModel
) -> None:
    """Stop unless our tensors and logits match transformers', on the photos and at other sizes."""
    resize_crop = model.processor.resize_crop
    if dataset.x.source is not None:
        index = np.unique(dataset.spread(_CHECKED_TENSORS))
        names = [f"row {number}" for number in dataset.numbers[index]]
        _compare(model, dataset.x.take(index), names, preprocessing, served)
    if resize_crop.resize is not None:
        rng = np.random.default_rng(0)
        noise = [rng.integers(WHITE + 1, size=(*size, 3), dtype=np.uint8) for size in _OTHER_SIZES]
        others = read_listed(list(map(Image.fromarray, noise)), Reading(resize_crop=resize_crop))
        names = [f"an image of {width}x{height} pixels" for height, width in _OTHER_SIZES]
        _compare(model, others.take(np.arange(len(noise))).x, names, preprocessing, served)


def _compare(
    model: Pretrained,
    rows: StoredRows,
    names: list[str],
    preprocessing: Preprocessing,
    served: BatchedModel,
) -> None:
    in_levels = WHITE * preprocessing.broadcast(preprocessing.std)
    source = cast(Callable[[int], ImageSource], rows.source)
    step = -(-len(rows) // _CHECKED_LOGITS)
    for row, name in enumerate(names):
        ours = preprocessing.prepare(rows[row : row + 1])
        with warnings.catch_warnings(action="ignore"):
            theirs = model.processor.tensor(source(row))[None]
        if ours.shape != theirs.shape:
            shapes = f"{list(theirs.shape[1:])}, and ours {list(ours.shape[1:])}"
            raise cannot_reproduce(model.name, f"on {name} its tensor has the shape {shapes}")
        if not (levels := (np.abs(ours - theirs) * in_levels).max()) <= _MOST_LEVELS:
            cause = f"on {name} its tensor differs from ours by {levels:.3g} of {WHITE} levels"
            raise cannot_reproduce(model.name, cause)
        if row % step == 0 and not agree(served.logits(ours), _logits(model, theirs), "FP32"):
            raise GuardError(
                f"on {name}, the ONNX export of {model.name} gives other logits than transformers "
                "does; export it to ONNX yourself, and give that file"
            )


def _logits(model: Pretrained, batch: Array) -> Array:
    import torch

    with torch.no_grad():
        logits: Array = model.module(torch.tensor(batch, dtype=torch.float32))[OUTPUT].numpy()
    return as_logits(logits)
