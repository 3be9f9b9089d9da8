"""ModelInfer: checking a request against a model, and writing the reply."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.verdicts import GUARD_OUTPUTS, OPTIONAL_OUTPUTS, PREFIX
from guard.errors import GuardError, UnknownModelError, quote
from guard.parsing import parse_number
from guard.protocol.codec import RawTexts, decode_tensor
from guard.protocol.messages import Message, ModelInferResponse
from guard.tensors import TEXT, Array, TensorSpec

Raw: TypeAlias = Mapping[str, bytes | RawTexts]  # A batch's outputs, as they go on the wire.

MODEL_VERSION = "1"
MAX_REQUEST_ROWS = 65_536
EPS_PARAMETER = f"{PREFIX}eps"
EXTRA_OUTPUTS_PARAMETER = f"{PREFIX}extra_outputs"  # Optional ones, on top of the usual.
OUR_PARAMETERS = (EPS_PARAMETER, EXTRA_OUTPUTS_PARAMETER)

# Ignoring one of these would answer another question than the caller asked. Forwarding one of the
# first two would carry a prediction past the guard.
_REFUSED_PARAMETERS = ("classification", "shared_memory_", PREFIX)


class Inference(NamedTuple):
    """A request that cannot fail the batch it joins."""

    batch: Array
    outputs: tuple[str, ...]  # Empty for all.
    eps: float | None


def read_request(request: Message, model: ModelSpec) -> Inference:
    inputs, raw, spec = request.inputs, request.raw_input_contents, model.input
    check_parameters(request)
    if model.input_map.columns or model.input_map.held:
        return Inference(
            _read_mapped(request, model), _read_outputs(request, model), read_eps(request)
        )
    if len(inputs) != 1 or (tensor := inputs[0]).name != spec.name:
        names = [tensor.name for tensor in inputs]
        raise GuardError(f"expected the one input {spec.name!r}, got {quote(names)}")
    if len(raw) > 1:
        raise GuardError(f"expected one entry in raw_input_contents, got {len(raw)}")
    batch = read_tensor(tensor, raw[0] if raw else None, spec)
    return Inference(batch, _read_outputs(request, model), read_eps(request))


def find_batch(request: Message, model: ModelSpec) -> tuple[Array, str | None]:
    """The rows, from among any inputs; and why the calibration does not cover them, if so."""
    names, raw = [tensor.name for tensor in request.inputs], request.raw_input_contents
    if raw and len(raw) != len(names):
        raise GuardError(f"expected {len(names)} entries in raw_input_contents, got {len(raw)}")
    sent = {
        tensor.name: (tensor, raw[n] if raw else None) for n, tensor in enumerate(request.inputs)
    }
    counts, parts = Counter(names), []
    for spec in model.input_map.parts(model.input):
        if counts[spec.name] != 1:
            raise GuardError(f"expected the input {spec.name!r} once, got {quote(names)}")
        parts.append(read_tensor(*sent[spec.name], spec))
    if len(sizes := {len(part) for part in parts}) > 1:
        raise GuardError(f"expected as many rows in each input, got {quote(sorted(sizes))}")
    batch = parts[0] if len(parts) == 1 else np.hstack(parts)
    for held in model.input_map.held:
        if counts[held.name] > 1:
            raise GuardError(f"expected the input {held.name!r} once, got {quote(names)}")
        if held.value is not None and held.name in sent:
            values = decode_tensor(*sent[held.name])
            if (values != held.filled(1).flat[0]).any():
                return batch, f"input {held.name!r}: expected {held.value:g}, as in calibration"
    return batch, None


def _read_mapped(request: Message, model: ModelSpec) -> Array:
    """The bundle's graph has the held values built in, so it cannot answer for others."""
    taken = [
        *(model.input_map.columns or [model.input.name]),
        *(h.name for h in model.input_map.held),
    ]
    known = set(taken)
    if unknown := [tensor.name for tensor in request.inputs if tensor.name not in known]:
        raise GuardError(f"expected inputs among {quote(taken)}, got {quote(unknown)}")
    batch, uncovered = find_batch(request, model)
    if uncovered is not None:
        raise GuardError(f"{uncovered}; send that, or calibrate with another --hold")
    return batch


def to_raw(tensors: Mapping[str, Array]) -> Raw:
    return {name: RawTexts(a) if a.dtype.hasobject else a.tobytes() for name, a in tensors.items()}


class ReplyWriter:
    """Serialised messages merge when they are joined, so the part that repeats is made once."""

    def __init__(self, name: str, model: ModelSpec) -> None:
        self._name = name
        self._usual = _usual_outputs(model)
        self._specs = {s.name: s for s in (*model.outputs, *GUARD_OUTPUTS, *OPTIONAL_OUTPUTS)}
        self._layout = lru_cache(256)(self._make_layout)

    def write(self, id_: str, outputs: tuple[str, ...], raw: Raw, start: int, rows: int) -> bytes:
        """For these rows of a batch, whose outputs are `raw`."""
        head, row_sizes = self._layout(outputs, rows)
        contents = [raw[name][start * size : (start + rows) * size] for name, size in row_sizes]
        tail: bytes = ModelInferResponse(id=id_, raw_output_contents=contents).SerializeToString()
        return head + tail

    def _make_layout(
        self, outputs: tuple[str, ...], rows: int
    ) -> tuple[bytes, list[tuple[str, int]]]:
        specs = [self._specs[name] for name in outputs or self._usual]
        head = ModelInferResponse(model_name=self._name, model_version=MODEL_VERSION)
        for spec in specs:
            head.outputs.add(name=spec.name, datatype=spec.datatype, shape=[rows, *spec.row_shape])
        sizes = [
            (s.name, 1 if s.datatype == TEXT else s.dtype.itemsize * math.prod(s.row_shape))
            for s in specs
        ]
        return head.SerializeToString(), sizes


def check_version(name: str, version: str) -> None:
    if version and version != MODEL_VERSION:
        raise UnknownModelError(
            f"model {name!r}: expected version {MODEL_VERSION!r} or none, got {quote(version)}"
        )


def check_parameters(request: Message) -> None:
    for part in (request, *request.inputs[:], *request.outputs[:]):
        for key in part.parameters or ():
            if key.startswith(_REFUSED_PARAMETERS) and (
                key not in OUR_PARAMETERS or part is not request
            ):
                raise GuardError(f"the parameter {quote(key)} is not supported; leave it out")


def read_tensor(tensor: Message, raw: bytes | None, spec: TensorSpec) -> Array:
    """The model's input, checked."""
    if tensor.datatype != spec.datatype:
        raise GuardError(
            f"input {spec.name!r}: expected {spec.datatype}, got {quote(tensor.datatype)}"
        )
    spec.check_shape(shape := tensor.shape[:])
    if shape[0] > MAX_REQUEST_ROWS:
        raise GuardError(
            f"input {spec.name!r}: expected at most {MAX_REQUEST_ROWS} rows, "
            f"got {shape[0]}; split the request"
        )
    return decode_tensor(tensor, raw)


def read_eps(request: Message) -> float | None:
    if EPS_PARAMETER not in request.parameters:
        return None
    parameter = request.parameters[EPS_PARAMETER]
    kind = parameter.WhichOneof("parameter_choice")
    value = getattr(parameter, kind) if kind else None
    eps = parse_number(str(value))
    if eps is None:
        raise GuardError(
            f"parameter {EPS_PARAMETER!r}: expected a number, or a string such as '4/255', "
            f"got {quote(value)}"
        )
    return eps


def read_extra_outputs(request: Message) -> tuple[str, ...]:
    if EXTRA_OUTPUTS_PARAMETER not in request.parameters:
        return ()
    names = tuple(request.parameters[EXTRA_OUTPUTS_PARAMETER].string_param.split(","))
    offered = [spec.name for spec in OPTIONAL_OUTPUTS]
    if not set(names).issubset(offered):
        raise GuardError(
            f"parameter {EXTRA_OUTPUTS_PARAMETER!r}: expected names among {offered}, "
            f"got {quote(list(names))}"
        )
    return names


def _usual_outputs(model: ModelSpec) -> list[str]:
    return [spec.name for spec in (*model.outputs, *GUARD_OUTPUTS)]


def _read_outputs(request: Message, model: ModelSpec) -> tuple[str, ...]:
    extra = read_extra_outputs(request)
    if not request.outputs and not extra:
        return ()
    usual = _usual_outputs(model)
    offered = usual + [spec.name for spec in OPTIONAL_OUTPUTS]
    named = [output.name for output in request.outputs]
    for name in named:
        if name not in offered:
            raise GuardError(f"expected outputs among {offered}, got {quote(name)}")
    return tuple(dict.fromkeys([*(named or usual), *extra]))
