"""Finding the class scores in an upstream's reply."""

from guard.bundle.manifest import ModelSpec
from guard.detection.activations import scores_width
from guard.errors import GuardError, quote
from guard.protocol.rest_v1 import PREDICTIONS
from guard.protocol.values import InferReply
from guard.server.core.top_classes import PRINTING_ERROR, read_all_classes
from guard.tensors import TEXT, Array


def name_scores(reply: InferReply, model: ModelSpec) -> None:
    """A v1 reply gives its one output no name."""
    if len(reply.outputs) == 1 and reply.outputs[0].name == PREDICTIONS:
        is_own_name = any(output.name == PREDICTIONS for output in model.outputs)
        if not is_own_name:
            reply.outputs[0] = reply.outputs[0]._replace(name=model.scores_output)


def read_scores(reply: InferReply, model: ModelSpec, rows: int | None) -> Array:
    """[rows, scores]. Without `rows`, the reply's own shape tells how many there are."""
    found = [tensor for tensor in reply.outputs if tensor.name == model.scores_output]
    if len(found) != 1:
        names = [tensor.name for tensor in reply.outputs]
        raise GuardError(f"expected the output {model.scores_output!r} once, got {quote(names)}")
    scores = found[0].array()
    if rows is None:
        is_one_row = scores.ndim == 0 or (scores.ndim == 1 and scores_width(model) > 1)
        rows = 1 if is_one_row else len(scores)
    if not scores.size or (rows > 1 and scores.shape[:1] != (rows,)):
        raise GuardError(
            f"expected {rows} rows in {model.scores_output!r}, got shape {list(scores.shape)}"
        )
    scores = scores.reshape(rows, -1)
    return read_all_classes(scores) if found[0].datatype == TEXT else scores


def scores_error(reply: InferReply, model: ModelSpec) -> float:
    """How far the reply's form may have moved each score."""
    printed = (each.name for each in reply.outputs if each.datatype == TEXT)
    return PRINTING_ERROR if model.scores_output in printed else 0
