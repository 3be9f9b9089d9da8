"""Triton's classification extension: an output as its highest scores.

Each is the text "score:index", or "score:index:name" where the classes have names.
"""

import math
from collections.abc import Sequence

import numpy as np

from guard.bundle.manifest import Manifest
from guard.errors import GuardError, TooLargeError, quote
from guard.protocol.infer_types import BYTES_A_TEXT, Tensor
from guard.tensors import Array

PRINTING_ERROR = 5e-7  # Triton prints six decimals.
MAX_RANKED = 1 << 20
_BYTES_A_SCORE = 24  # Twice as float64, and as an index.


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


def ranking_bytes(tensor: Tensor, count: int) -> int:
    """The memory that `top_classes` takes. A ranking that would hold up the server is refused."""
    rows, *others = tensor.shape or (1,)
    texts = rows * min(count, math.prod(others))
    if texts > MAX_RANKED:
        raise TooLargeError(
            f"expected at most {MAX_RANKED:,} top classes in a reply, got {texts:,}; ask for "
            "fewer, or for the scores"
        )
    return _BYTES_A_SCORE * math.prod(tensor.shape) + 2 * BYTES_A_TEXT * texts


def top_classes(tensor: Tensor, count: int, names: Sequence[str] | None) -> Tensor:
    """Each row's `count` highest scores, as texts [rows, count]. `names` names the columns."""
    scores = tensor.array().reshape(tensor.shape[0], -1)
    order = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count]
    form = "{:f}:{}{}" if scores.dtype.kind == "f" else "{:d}:{}{}"
    top = zip(
        np.take_along_axis(scores, order, 1).ravel().tolist(), order.ravel().tolist(), strict=True
    )
    texts = [form.format(score, index, f":{names[index]}" if names else "") for score, index in top]
    return Tensor.of(tensor.name, np.array(texts, object).reshape(order.shape))


def first_classes(tensor: Tensor, count: int) -> Tensor:
    """The first `count` entries of each row, for a tensor that is a ranking already."""
    if not tensor.shape or tensor.shape[-1] <= count:
        return tensor
    return Tensor.of(tensor.name, tensor.array()[..., :count])._replace(
        parameters=tensor.parameters
    )


def read_all_classes(texts: Array) -> Array:
    """The scores [rows, classes], from a ranking of every class."""
    scores = np.full(texts.shape, np.nan, np.float32)
    try:
        for (row, _), text in np.ndenumerate(texts):
            score, index, *_ = text.split(":")
            scores[row, int(index)] = float(score)
    except (ValueError, IndexError) as error:
        raise GuardError(f"expected score:index for each class, got {quote(text)}") from error
    return scores
