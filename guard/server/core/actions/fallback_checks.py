"""Refusing a fallback that would misread a model's rows, or whose answers mean something else.

The fallback gets the rows as the client sent them, so two bundles must agree in their tensors,
their units and their classes. An upstream's model without a bundle shows only its tensors.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from guard.bundle.folder import Bundle
from guard.bundle.manifest import Manifest, ModelSpec
from guard.bundle.preprocessing import AS_THEY_ARE, Preprocessing
from guard.detection.model_copy import ModelCopy
from guard.detection.verdicts import logit_margin
from guard.errors import GuardError, one_line, quote
from guard.protocol.infer_types import InferReply


class Contract(NamedTuple):
    """What a bundle's model takes, and what its answers mean."""

    manifest: Manifest
    labels: Mapping[tuple[str, int], object]  # What each label output calls each class.

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """The contract of a bundle. Labels come from running the surest probe of each class."""
        model = bundle.manifest.model
        names = [
            spec.name
            for spec in model.outputs
            if spec.dtype.kind in "iO" and spec.row_shape in ((), (1,))
        ]
        # Under a cut-off, even the surest probe of one class may be labelled as the other.
        if not names or model.decision.cutoffs:
            return cls(bundle.manifest, {})
        copy = ModelCopy(bundle)
        is_finite = np.isfinite(copy.probe_outputs.logits).all(axis=1)
        probes, logits = copy.probes[is_finite], copy.probe_outputs.logits[is_finite]
        outputs = copy.graph.run(probes) if len(probes) else {}
        by_margin = (-logit_margin(logits)).argsort()
        classes, firsts = np.unique(logits[by_margin].argmax(axis=1), return_index=True)
        labels = {
            (name, number): outputs[name].item(row)
            for number, row in zip(classes.tolist(), by_margin[firsts], strict=True)
            for name in names
            if len(np.unique(outputs[name])) <= model.classes  # Or else it is a score.
        }
        return cls(bundle.manifest, labels)


def check_served(name: str, first: Contract, fallback_name: str, fallback: Contract) -> None:
    """Raise `GuardError` unless the bundle `fallback` can answer in place of the `first`."""
    ours, theirs = first.manifest, fallback.manifest
    cause = (
        _other_tensors(ours.model, theirs.model)
        or _other_units(ours.preprocessing, theirs.preprocessing, ours.model)
        or _other_labels(first, fallback)
        or _other_classes(ours, theirs)
    )
    if cause is not None:
        raise _mismatch(name, fallback_name, cause)


def check_replies(name: str, first: InferReply, fallback_name: str, second: InferReply) -> None:
    """Raise `GuardError` unless the fallback's reply has each output of the `first` reply.

    Both are replies to one request. This is for an upstream's model without a bundle.
    """
    theirs = {tensor[:3] for tensor in second.outputs}
    for tensor in first.outputs:
        if tensor[:3] not in theirs:
            spec = f"output {quote(tensor.name)} of {quote(tensor.datatype)} {list(tensor.shape)}"
            raise _mismatch(name, fallback_name, f"its reply has no {spec}")


def refusal(name: str, fallback_name: str, error: Exception) -> GuardError:
    """The error for a fallback that refuses a request which the first model answers."""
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
    """How two bundles' units differ, or None.

    Rows are never converted, since other settings may only mean that the fallback's data was stored
    in another way.
    """
    for setting in ("mean", "std"):
        ours, theirs = getattr(first, setting), getattr(fallback, setting)
        if not np.allclose(first.broadcast(ours), fallback.broadcast(theirs), atol=0):
            return f"it takes other units, with --{setting} {quote(theirs)} for {quote(ours)}"
    if first.bounds and fallback.bounds and first.bounds != fallback.bounds:
        return f"it takes other units, with --bounds {fallback.bounds} for {first.bounds}"
    whites = first.white or 0, fallback.white or 0
    if AS_THEY_ARE in whites and max(whites) > AS_THEY_ARE:
        return (
            "it takes other units, since only one of the two was calibrated on pixels from 0 to 1"
        )
    if (first.channels == "bgr") != (fallback.channels == "bgr"):
        return (
            f"it takes its colours as {fallback.channels or 'rgb'}, not {first.channels or 'rgb'}"
        )
    are_named = first.columns and fallback.columns and not model.input_map.is_joined
    if are_named and first.columns != fallback.columns:
        return f"its columns are {quote(fallback.columns)}, not {quote(first.columns)}"
    return None


def _other_classes(first: Manifest, fallback: Manifest) -> str | None:
    ours, theirs = (each.class_names or each.label_names for each in (first, fallback))
    if ours and theirs and ours != theirs:
        return f"its classes are {quote(theirs)}, not {quote(ours)}"
    kinds = [_kind_of_scores(each.model) for each in (first, fallback)]
    return None if kinds[0] == kinds[1] else f"its scores are {kinds[1]}, not {kinds[0]}"


def _other_labels(first: Contract, fallback: Contract) -> str | None:
    for (output, number), ours in first.labels.items():
        theirs = fallback.labels.get((output, number), ours)
        if theirs != ours:
            return f"its {output!r} calls class {number} {quote(theirs)}, not {quote(ours)}"
    return None


def _kind_of_scores(model: ModelSpec) -> str:
    if model.activation in ("softmax", "sigmoid", "sigmoid_pair", "probability", "pair"):
        return "probabilities"
    return "logits" if model.activation == "none" else f"of the kind {model.activation!r}"


def _mismatch(name: str, fallback_name: str, cause: str) -> GuardError:
    return GuardError(
        f"{quote(fallback_name)} cannot be the fallback of {name!r}: {cause}; give --fallback a "
        "model with the same tensors, units and classes"
    )
