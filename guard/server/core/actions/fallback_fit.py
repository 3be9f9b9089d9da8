"""Refusing a fallback that would misread a model's rows, or whose answers mean something else."""

import numpy as np

from guard.bundle.manifest import Manifest, ModelSpec
from guard.bundle.preprocessing import Preprocessing
from guard.errors import GuardError, one_line, quote
from guard.protocol.values import InferReply


def check_served(name: str, first: Manifest, fallback_name: str, fallback: Manifest) -> None:
    """Compare two bundles."""
    cause = (
        _other_tensors(first.model, fallback.model)
        or _other_units(first.preprocessing, fallback.preprocessing, first.model)
        or _other_classes(first, fallback)
    )
    if cause is not None:
        raise _mismatch(name, fallback_name, cause)


def check_replies(name: str, first: InferReply, fallback_name: str, second: InferReply) -> None:
    """For an upstream's model without a bundle, compare the two replies to one request."""
    theirs = {tensor[:3] for tensor in second.outputs}
    for tensor in first.outputs:
        if tensor[:3] not in theirs:
            spec = f"output {quote(tensor.name)} of {quote(tensor.datatype)} {list(tensor.shape)}"
            raise _mismatch(name, fallback_name, f"its reply has no {spec}")


def refusal(name: str, fallback_name: str, error: Exception) -> GuardError:
    return _mismatch(name, fallback_name, f"it refuses the same input ({one_line(error)[:300]})")


def _other_tensors(first: ModelSpec, fallback: ModelSpec) -> str | None:
    def inputs(model: ModelSpec) -> set[object]:
        return {*model.input_map.parts(model.input), *model.input_map.held}

    if inputs(first) != inputs(fallback):
        return "it takes other inputs"
    for spec in first.outputs:
        if spec not in fallback.outputs:
            return f"it has no output {spec.name!r} of {spec.datatype} {['N', *spec.row_shape]}"
    return None


def _other_units(first: Preprocessing, fallback: Preprocessing, model: ModelSpec) -> str | None:
    """Rows are not converted: other settings may only mean that its data was stored otherwise."""
    for setting in ("mean", "std"):
        ours, theirs = getattr(first, setting), getattr(fallback, setting)
        if not np.allclose(first.broadcast(ours), fallback.broadcast(theirs), atol=0):
            return f"it takes other units, with --{setting} {quote(theirs)} for {quote(ours)}"
    if first.bounds and fallback.bounds and first.bounds != fallback.bounds:
        return f"it takes other units, with --bounds {fallback.bounds} for {first.bounds}"
    are_named = first.columns and fallback.columns and not model.input_map.is_joined
    if are_named and first.columns != fallback.columns:
        return f"its columns are {quote(fallback.columns)}, not {quote(first.columns)}"
    return None


def _other_classes(first: Manifest, fallback: Manifest) -> str | None:
    ours, theirs = first.class_names, fallback.class_names
    if ours and theirs and ours != theirs:
        return f"its classes are {quote(theirs)}, not {quote(ours)}"
    kinds = [_kind_of_scores(each.model) for each in (first, fallback)]
    return None if kinds[0] == kinds[1] else f"its scores are {kinds[1]}, not {kinds[0]}"


def _kind_of_scores(model: ModelSpec) -> str:
    if model.activation in ("softmax", "sigmoid", "sigmoid_pair", "probability", "pair"):
        return "probabilities"
    return "logits" if model.activation == "none" else f"of the kind {model.activation!r}"


def _mismatch(name: str, fallback_name: str, cause: str) -> GuardError:
    return GuardError(
        f"{quote(fallback_name)} cannot be the fallback of {name!r}: {cause}; give --fallback a "
        "model with the same tensors, units and classes"
    )
