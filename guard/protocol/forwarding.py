"""A sidecar's edits to ModelInfer: the least that lets it score the reply and add its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from guard.bundle.manifest import ModelSpec
from guard.detection.coverage import Reason
from guard.detection.verdicts import GUARD_OUTPUTS, OPTIONAL_OUTPUTS, PREFIX
from guard.errors import GuardError, ShapeError, UpstreamReplyError, quote
from guard.protocol.codec import decode_tensor, encode_tensor, encode_typed, typed_to_raw
from guard.protocol.inference import (
    OUR_PARAMETERS,
    check_parameters,
    find_batch,
    read_eps,
    read_extra_outputs,
)
from guard.protocol.messages import Message
from guard.tensors import Array

_USUAL = [spec.name for spec in GUARD_OUTPUTS]
_OURS = _USUAL + [spec.name for spec in OPTIONAL_OUTPUTS]


@dataclass(frozen=True)
class Forwarded:
    payload: bytes  # For the upstream.
    batch: Array | Reason  # The calibrated input, or why no row of it is covered.
    rows: int | None  # Unknown where the input has another shape.
    eps: float | None
    outputs: list[str]  # Those that the caller named.
    extra_outputs: tuple[str, ...]
    raw: bool  # How the caller sent its tensors.


def prepare_request(request: Message, payload: bytes, model: ModelSpec) -> Forwarded:
    """`request` is `payload`, parsed. It is edited in place."""
    check_parameters(request)
    batch, rows = _read_batch(request, model)
    extra = read_extra_outputs(request)

    eps, wanted = read_eps(request), [output.name for output in request.outputs]
    ours = [name for name in wanted if name.startswith(PREFIX)]
    if unknown := set(ours).difference(_OURS):
        raise GuardError(f"expected the guard's outputs among {_OURS}, got {quote(min(unknown))}")
    lacks_scores = wanted and model.scores_output not in wanted
    if eps is not None or extra or ours or lacks_scores:
        for key in OUR_PARAMETERS:
            request.parameters.pop(key, None)
        request.outputs.sort(key=lambda output: output.name in ours)
        del request.outputs[len(wanted) - len(ours) :]
        if lacks_scores:
            request.outputs.add(name=model.scores_output)
        payload = request.SerializeToString()
    outputs = list(dict.fromkeys(wanted))
    return Forwarded(payload, batch, rows, eps, outputs, extra, bool(request.raw_input_contents))


def _read_batch(request: Message, model: ModelSpec) -> tuple[Array | Reason, int | None]:
    try:
        batch, other_held_input = find_batch(request, model)
    except ShapeError:
        return Reason.SHAPE, None
    return Reason.HELD_INPUT if other_held_input else batch, len(batch)


def read_scores(reply: Message, name: str, rows: int | None) -> Array:
    """[rows, scores]. Without `rows`, the reply's own shape tells how many there are."""
    names, raw = [tensor.name for tensor in reply.outputs], reply.raw_output_contents
    try:
        if names.count(name) != 1:
            raise GuardError(f"expected the output {name!r} once, got {quote(names)}")
        if raw and len(raw) != len(names):
            raise GuardError(f"expected {len(names)} raw outputs, got {len(raw)}")
        place = names.index(name)
        scores = decode_tensor(reply.outputs[place], raw[place] if raw else None)
        if rows is None:
            rows = len(scores) if scores.ndim > 1 else 1
        if not scores.size or (rows > 1 and scores.shape[:1] != (rows,)):
            raise GuardError(f"expected {rows} rows in {name!r}, got shape {list(scores.shape)}")
    except GuardError as error:
        raise UpstreamReplyError(
            f"the upstream's reply cannot be scored: {error}; check that it serves the model "
            "that was calibrated"
        ) from error
    return scores.reshape(rows, -1)


def finish_reply(reply: Message, forwarded: Forwarded, ours: Mapping[str, Array]) -> bytes:
    """Add our outputs, and leave only those that were asked for.

    It stays typed only for a caller that sent typed contents: tritonclient reads no typed BOOL.
    """
    outputs, raw = reply.outputs, reply.raw_output_contents
    if forwarded.raw and not raw:
        try:
            raw.extend(map(typed_to_raw, outputs))
        except GuardError as error:
            raise UpstreamReplyError(f"the upstream's reply is malformed: {error}") from error
    theirs = {tensor.name: n for n, tensor in enumerate(outputs) if tensor.name not in ours}
    order = forwarded.outputs or [*theirs, *_USUAL]
    order = list(dict.fromkeys([*order, *forwarded.extra_outputs]))
    if order[: len(outputs)] == list(theirs) and len(theirs) == len(outputs):
        order, tensors, contents = order[len(outputs) :], [], []
    else:
        tensors, contents = list(outputs), list(raw)
        del outputs[:], raw[:]
    is_raw = bool(raw or contents)
    for name in order:
        if name in ours and is_raw:
            encode_tensor(outputs, raw, name, ours[name])
        elif name in ours:
            encode_typed(outputs, name, ours[name])
        elif name in theirs:
            outputs.append(tensors[theirs[name]])
            raw.extend(contents[theirs[name] : theirs[name] + 1])
    payload: bytes = reply.SerializeToString()
    return payload
