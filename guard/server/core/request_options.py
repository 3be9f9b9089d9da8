"""Reading what a request asks of the guard, and removing that before the model gets the request.

An unknown parameter or output whose name starts with `guard_` is refused. Other parameters are left
for the model.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from guard.detection.verdicts import OPTIONAL_OUTPUTS, PREFIX, optional_outputs
from guard.errors import GuardError, quote
from guard.parsing import parse_number
from guard.protocol.infer_types import EPS_PARAMETER, EXTRA_OUTPUTS_PARAMETER, InferRequest

TOP_CLASSES = "classification"  # Triton's parameter, which tritonclient calls class_count.
_OUR_PARAMETERS = (EPS_PARAMETER, EXTRA_OUTPUTS_PARAMETER)


class RequestOptions(NamedTuple):
    """A request's `guard_eps`, its outputs, its `guard_extra_outputs` and `classification`."""

    eps: float | None = None
    named: tuple[str, ...] = ()  # The outputs, the model's and ours. Empty for the usual ones.
    extra: tuple[str, ...] = ()
    top_classes: Mapping[str, int] = {}  # By output.


NO_OPTIONS = RequestOptions()


def read_options(request: InferRequest, ours: list[str]) -> RequestOptions:
    """A request's options, or `NO_OPTIONS` itself. `ours` are the guard's usual outputs."""
    for tensor in request.inputs:
        for key in tensor.parameters:
            _check_not_ours(key)
    if not request.parameters and not request.outputs:
        return NO_OPTIONS
    for key in request.parameters:
        if key not in _OUR_PARAMETERS:
            _check_not_ours(key)
    top_classes = {}
    for output in request.outputs:
        if output.name.startswith(PREFIX) and output.name not in (*ours, *OPTIONAL_OUTPUTS):
            offered = [*ours, *OPTIONAL_OUTPUTS]
            raise GuardError(
                f"expected the guard's outputs among {offered}, got {quote(output.name)}"
            )
        for key, value in output.parameters.items():
            _check_not_ours(key)
            if output.name.startswith(PREFIX) and key.startswith((TOP_CLASSES, "shared_memory_")):
                raise GuardError(f"{output.name} does not support {quote(key)}; leave it out")
            if key == TOP_CLASSES and value:
                if type(value) is not int or value < 0:
                    raise GuardError(f"{key}: expected a number of classes, got {quote(value)}")
                top_classes[output.name] = value
    named = tuple(dict.fromkeys(output.name for output in request.outputs))
    return RequestOptions(_read_eps(request), named, _read_extra(request), top_classes)


def without_ours(request: InferRequest) -> InferRequest:
    """The request without the guard's outputs and parameters.

    If the caller named only the guard's outputs, the result names none.
    """
    outputs = [output for output in request.outputs if not output.name.startswith(PREFIX)]
    parameters = {k: v for k, v in request.parameters.items() if k not in _OUR_PARAMETERS}
    if len(outputs) == len(request.outputs) and len(parameters) == len(request.parameters):
        return request
    return replace(request, outputs=outputs, parameters=parameters, edited=True)


def _check_not_ours(key: str) -> None:
    if key.startswith(PREFIX):
        raise GuardError(f"the parameter {quote(key)} is not supported; leave it out")


def _read_eps(request: InferRequest) -> float | None:
    if EPS_PARAMETER not in request.parameters:
        return None
    value = request.parameters[EPS_PARAMETER]
    eps = parse_number(str(value)) if isinstance(value, str | int | float) else None
    if eps is None:
        raise GuardError(
            f"parameter {EPS_PARAMETER!r}: expected a number, or a string such as '4/255', "
            f"got {quote(value)}"
        )
    return eps


def _read_extra(request: InferRequest) -> tuple[str, ...]:
    if EXTRA_OUTPUTS_PARAMETER not in request.parameters:
        return ()
    value = request.parameters[EXTRA_OUTPUTS_PARAMETER]
    names = value if isinstance(value, list) else str(value)
    return optional_outputs(names, f"parameter {EXTRA_OUTPUTS_PARAMETER!r}")
