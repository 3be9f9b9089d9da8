"""ModelInfer: checking a request against a model, and writing the reply."""

from collections.abc import Mapping
from dataclasses import dataclass

from guard.bundle.manifest import ModelSpec
from guard.errors import GuardError, quote
from guard.parsing import parse_number
from guard.protocol.codec import decode_tensor, encode_tensor
from guard.protocol.messages import Message, ModelInferResponse
from guard.tensors import Array, TensorSpec
from guard.verdicts import GUARD_OUTPUTS, PREFIX

MODEL_VERSION = "1"
MAX_REQUEST_ROWS = 65_536
EPS_PARAMETER = f"{PREFIX}eps"

# Ignoring one of these would answer another question than the caller asked.
_REFUSED_PARAMETERS = ("classification", "shared_memory_", PREFIX)


@dataclass(frozen=True)
class Inference:
    """A request that cannot fail the batch it joins."""

    batch: Array
    outputs: list[str]
    eps: float | None


def read_request(request: Message, model: ModelSpec) -> Inference:
    for part in (request, *request.inputs, *request.outputs):
        for key in part.parameters:
            if key.startswith(_REFUSED_PARAMETERS) and (
                key != EPS_PARAMETER or part is not request
            ):
                raise GuardError(f"the parameter {quote(key)} is not supported; leave it out")
    batch = _read_input(request, model.input)
    return Inference(batch, _read_outputs(request, model), _read_eps(request))


def write_reply(request: Message, outputs: list[str], tensors: Mapping[str, Array]) -> Message:
    reply = ModelInferResponse(
        model_name=request.model_name, model_version=MODEL_VERSION, id=request.id
    )
    for name in outputs:
        encode_tensor(reply.outputs, reply.raw_output_contents, name, tensors[name])
    return reply


def _read_input(request: Message, spec: TensorSpec) -> Array:
    names = [tensor.name for tensor in request.inputs]
    if names != [spec.name]:
        raise GuardError(f"expected the one input {spec.name!r}, got {quote(names)}")
    tensor, raw = request.inputs[0], request.raw_input_contents
    if tensor.datatype != spec.datatype:
        raise GuardError(
            f"input {spec.name!r}: expected {spec.datatype}, got {quote(tensor.datatype)}"
        )
    spec.check_shape(tensor.shape)
    if tensor.shape[0] > MAX_REQUEST_ROWS:
        raise GuardError(
            f"input {spec.name!r}: expected at most {MAX_REQUEST_ROWS} rows, "
            f"got {tensor.shape[0]}; split the request"
        )
    if len(raw) > 1:
        raise GuardError(f"expected one entry in raw_input_contents, got {len(raw)}")
    batch = decode_tensor(tensor, raw[0] if raw else None)
    spec.check_finite(batch)
    return batch


def _read_eps(request: Message) -> float | None:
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


def _read_outputs(request: Message, model: ModelSpec) -> list[str]:
    offered = [spec.name for spec in (*model.outputs, *GUARD_OUTPUTS)]
    wanted = list(dict.fromkeys(output.name for output in request.outputs))
    for name in wanted:
        if name not in offered:
            raise GuardError(f"expected outputs among {offered}, got {quote(name)}")
    return wanted or offered
