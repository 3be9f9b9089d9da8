"""--on-brittle fallback: flagged rows get another model's outputs."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.errors import GuardError, UpstreamError, one_line, quote
from guard.metrics import ModelMetrics
from guard.protocol.values import InferReply, InferRequest, Tensor
from guard.server.core.failures import status_code
from guard.server.core.runner import Answer
from guard.server.core.scores import name_scores
from guard.tensors import TensorSpec

log = logging.getLogger(__name__)

Run: TypeAlias = Callable[[InferRequest], Awaitable[InferReply]]

FALLBACK = TensorSpec("guard_fallback", "BOOL", ())
_MAX_SECONDS = 5  # For a caller without a deadline.
# Of the time that a caller has left. The rest is for the first model's answer to reach it.
_SHARE_OF_TIME = 0.8
_SPARE_SECONDS = 0.005


class Fallback:
    """If the other model fails or is late, the first one's flagged answer stands."""

    outputs: Sequence[TensorSpec] = (FALLBACK,)

    def __init__(self, name: str, run: Run, model: ModelSpec, metrics: ModelMetrics) -> None:
        self._name = name
        self._run = run
        self._model = model
        self._metrics = metrics
        self._failing = False

    async def act(self, answer: Answer, rows: list[int]) -> None:
        replaced = np.zeros(answer.rows.stop - answer.rows.start, bool)
        if rows:
            outcome = await self._replace(answer, rows, len(replaced))
            self._metrics.fallback_rows[outcome] += len(rows)
            replaced[rows] = outcome == "answered"
        answer.ours[FALLBACK.name] = Tensor.of(FALLBACK.name, replaced)

    async def _replace(self, answer: Answer, rows: list[int], total: int) -> str:
        left = answer.request.seconds_left()
        seconds = _MAX_SECONDS if left is None else _SHARE_OF_TIME * left - _SPARE_SECONDS
        if seconds <= 0:
            return "late"
        try:
            request = replace(
                _only(answer.request, rows, total),
                model_name=self._name,
                model_version="",
                deadline=time.monotonic() + seconds,
                edited=True,
            )
            async with asyncio.timeout(seconds):
                reply = await self._run(request)
            name_scores(reply, self._model)
            theirs = {tensor.name: tensor for tensor in reply.outputs}
            answer.reply.outputs = [
                _merged(tensor, theirs.get(tensor.name), rows, total)
                for tensor in answer.reply.outputs
            ]
        except Exception as error:
            if isinstance(error, TimeoutError) or status_code(error) == "DEADLINE_EXCEEDED":
                return "late"
            if not self._failing:
                # An upstream's text, or an exception's, could quote the input.
                is_ours = isinstance(error, GuardError) and not isinstance(error, UpstreamError)
                cause = one_line(error) if is_ours else status_code(error)
                log.error("the fallback fails", extra={"model": self._name, "cause": cause})
            self._failing = True
            return "failed"
        self._failing = False
        return "answered"


def _only(request: InferRequest, rows: list[int], total: int) -> InferRequest:
    """An input without a value for each row goes whole."""
    if len(rows) == total:
        return request
    inputs = [
        Tensor.of(tensor.name, tensor.array()[rows])._replace(parameters=tensor.parameters)
        if tensor.shape[:1] == (total,)
        else tensor
        for tensor in request.inputs
    ]
    return replace(request, inputs=inputs, source=None)


def _merged(first: Tensor, second: Tensor | None, rows: list[int], total: int) -> Tensor:
    """An output without a value for each row stays the first model's, unless all are replaced."""
    if len(rows) < total and first.shape[:1] != (total,):
        return first
    shape = first.shape if len(rows) == total else (len(rows), *first.shape[1:])
    if second is None or (second.datatype, second.shape) != (first.datatype, shape):
        came = "none" if second is None else f"{quote(second.datatype)} {list(second.shape)}"
        raise GuardError(
            f"expected {quote(first.name)} as {first.datatype} {list(shape)}, got {came}"
        )
    array = second.array()
    if len(rows) < total:
        array = first.array().copy()
        array[rows] = second.array()
    return Tensor.of(first.name, array)._replace(parameters=first.parameters)


def check_served(name: str, model: ModelSpec, fallback_name: str, fallback: ModelSpec) -> None:
    """Refuse a bundle as the fallback of one whose tensors it does not have."""

    def inputs(spec: ModelSpec) -> set[object]:
        return {*spec.input_map.parts(spec.input), *spec.input_map.held}

    if inputs(model) != inputs(fallback):
        raise _mismatch(name, fallback_name, "it takes other inputs")
    for spec in model.outputs:
        if spec not in fallback.outputs:
            raise _mismatch(name, fallback_name, f"it has no {_described(spec)}")


def check_replies(name: str, first: InferReply, fallback_name: str, second: InferReply) -> None:
    """Likewise for an upstream's model, by the two replies to one request."""
    theirs = {tensor[:3] for tensor in second.outputs}
    for tensor in first.outputs:
        if tensor[:3] not in theirs:
            spec = f"output {quote(tensor.name)} of {quote(tensor.datatype)} {list(tensor.shape)}"
            raise _mismatch(name, fallback_name, f"its reply has no {spec}")


def refusal(name: str, fallback_name: str, error: UpstreamError) -> GuardError:
    return _mismatch(name, fallback_name, f"it refuses the same input ({one_line(error)[:300]})")


def _described(spec: TensorSpec) -> str:
    return f"output {spec.name!r} of {spec.datatype} {['N', *spec.row_shape]}"


def _mismatch(name: str, fallback_name: str, cause: str) -> GuardError:
    return GuardError(
        f"{quote(fallback_name)} cannot be the fallback of {name!r}: {cause}; give --fallback a "
        "model with the same tensors"
    )
