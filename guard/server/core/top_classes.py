"""Triton's classification extension: an output as its highest scores, each as "score:index"."""

import numpy as np

from guard.errors import GuardError, quote
from guard.protocol.values import Tensor
from guard.tensors import Array

PRINTING_ERROR = 5e-7  # Triton prints six decimals.


def top_classes(tensor: Tensor, count: int) -> Tensor:
    """[rows, count], from a tensor of numbers with a row axis."""
    scores = tensor.array().reshape(tensor.shape[0], -1)
    order = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count]
    form = "{:f}:{}" if scores.dtype.kind == "f" else "{:d}:{}"
    texts = [
        [form.format(row[index], index) for index in indices]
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
