"""Triton's classification extension: an output as its highest scores.

Each is the text "score:index", or "score:index:name" where the classes have names.
"""

import math
from collections.abc import Sequence

import numpy as np

from guard.bundle.manifest import Manifest
from guard.errors import GuardError, quote
from guard.protocol.values import Tensor
from guard.tensors import Array

PRINTING_ERROR = 5e-7  # Triton prints six decimals.


def column_names(manifest: Manifest) -> dict[str, Sequence[str]]:
    """The user's class names, for each output that is known to have one column for each class."""
    model, names = manifest.model, manifest.class_names
    if names is None or len(names) != model.classes:  # They name the bands between cut-offs.
        return {}
    by_class = {model.logits_tensor, model.scores_output}
    if model.activation == "one_vs_one":  # Three classes also make three pairs.
        by_class.remove(model.scores_output)
    return {
        output.name: names
        for output in model.outputs
        if output.name in by_class and math.prod(output.row_shape) == len(names)
    }


def top_classes(tensor: Tensor, count: int, names: Sequence[str] | None) -> Tensor:
    """[rows, count], from a tensor of numbers with a row axis. `names` are those of its columns."""
    scores = tensor.array().reshape(tensor.shape[0], -1)
    order = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count]
    form = "{:f}:{}{}" if scores.dtype.kind == "f" else "{:d}:{}{}"
    texts = [
        [form.format(row[index], index, f":{names[index]}" if names else "") for index in indices]
        for row, indices in zip(scores.tolist(), order.tolist(), strict=True)
    ]
    return Tensor.of(tensor.name, np.array(texts, object))


def first_classes(tensor: Tensor, count: int) -> Tensor:
    """Of a tensor that is in that form already."""
    if not tensor.shape or tensor.shape[-1] <= count:
        return tensor
    return Tensor.of(tensor.name, tensor.array()[..., :count])._replace(
        parameters=tensor.parameters
    )


def read_all_classes(texts: Array) -> Array:
    """The scores [rows, classes], from such texts for every class."""
    scores = np.full(texts.shape, np.nan, np.float32)
    try:
        for (row, _), text in np.ndenumerate(texts):
            score, index, *_ = text.split(":")
            scores[row, int(index)] = float(score)
    except (ValueError, IndexError) as error:
        raise GuardError(f"expected score:index for each class, got {quote(text)}") from error
    return scores
