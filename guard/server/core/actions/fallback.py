"""--on-brittle fallback: another model's outputs replace the first model's for the flagged rows.

The reply gains `guard_fallback`, which is true for each replaced row. The guard's other outputs,
`guard_prediction` among them, still describe the first model, and the guarantee says nothing of the
fallback's answer.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from guard.backends.onnx_runtime import runtime_errors
from guard.bundle.manifest import ModelSpec
from guard.errors import GuardError, UpstreamError, one_line, quote
from guard.metrics import ModelMetrics
from guard.protocol.infer_types import InferReply, InferRequest, Tensor
from guard.protocol.rest_v1 import records_at
from guard.server.core.failures import UnavailableError, status_code
from guard.server.core.runner import Answer
from guard.server.core.upstream import name_scores
from guard.tensors import TensorSpec

log = logging.getLogger(__name__)

Run: TypeAlias = Callable[[InferRequest], Awaitable[InferReply]]

FALLBACK = TensorSpec("guard_fallback", "BOOL", ())
"""Only with --on-brittle fallback. True if the fallback's outputs replaced the model's own for
the row. The guard's other outputs still describe the first model."""
_MAX_SECONDS = 5  # The longest wait under --fail-open, for a caller without a deadline.
_SHARE_OF_TIME = 0.8  # Of the time that a caller has left. The rest is for the reply to reach it.
_SPARE_SECONDS = 0.005


class Fallback:
    """The action that sends flagged rows to the model `name`, by calling `run`.

    If that model fails, is late or is stale, the request fails with UNAVAILABLE. Without
    `fail_closed`, the first model's flagged answer stands.
    """

    outputs: Sequence[TensorSpec] = (FALLBACK,)

    def __init__(
        self, name: str, run: Run, model: ModelSpec, metrics: ModelMetrics, fail_closed: bool
    ) -> None:
        self._name = name
        self._run = run
        self._model = model
        self._metrics = metrics
        self._fail_closed = fail_closed
        self._failures: tuple[type[Exception], ...] = (GuardError, TimeoutError, *runtime_errors())
        self._failing = False

    async def act(self, answer: Answer, rows: list[int]) -> None:
        replaced = np.zeros(answer.rows.stop - answer.rows.start, bool)
        if rows:
            outcome = await self._replace(answer, rows, len(replaced))
            self._metrics.fallback_rows[outcome] += len(rows)
            if outcome != "answered" and self._fail_closed:
                raise UnavailableError(
                    f"{len(rows)} rows are flagged as brittle, and the fallback "
                    + ("was late; allow more time" if outcome == "late" else "failed; retry")
                )
            replaced[rows] = outcome == "answered"
        answer.ours[FALLBACK.name] = Tensor.of(FALLBACK.name, replaced)

    async def _replace(self, answer: Answer, rows: list[int], total: int) -> str:
        """Put the fallback's outputs into the reply. Returns "answered", "late" or "failed"."""
        seconds = answer.request.seconds_left()
        if seconds is not None:
            seconds = _SHARE_OF_TIME * seconds - _SPARE_SECONDS
        elif not self._fail_closed:
            seconds = _MAX_SECONDS
        if seconds is not None and seconds <= 0:
            return "late"
        try:
            request = replace(
                await _only(answer.request, rows, total),
                model_name=self._name,
                model_version="",
                deadline=None if seconds is None else time.monotonic() + seconds,
                edited=True,
            )
            async with asyncio.timeout(seconds):
                reply = await self._run(request)
            if not answer.reply.outputs:
                raise GuardError("the first model's reply has no outputs that we can replace")
            name_scores(reply, self._model)
            theirs = {tensor.name: tensor for tensor in reply.outputs}
            known = [spec.name for spec in self._model.outputs]
            answer.reply.outputs = [
                _merged(tensor, theirs.get(tensor.name), rows, total, tensor.name in known)
                for tensor in answer.reply.outputs
            ]
        except self._failures as error:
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


async def _only(request: InferRequest, rows: list[int], total: int) -> InferRequest:
    """The request with only these `rows`. An input without a value for each row goes whole."""
    if len(rows) == total:
        return request
    inputs = [
        Tensor.of(tensor.name, tensor.array()[rows])._replace(parameters=tensor.parameters)
        if tensor.shape[:1] == (total,)
        else tensor
        for tensor in request.inputs
    ]
    return replace(request, inputs=inputs, source=await records_at(request, rows, total))


def _merged(
    first: Tensor, second: Tensor | None, rows: list[int], total: int, has_rows: bool
) -> Tensor:
    """The `first` model's output, with these `rows` from the `second`.

    An output that is not known to have rows, and shows none, stays unless all rows are replaced.
    """
    if len(rows) < total and first.shape[:1] != (total,):
        if has_rows:
            raise GuardError(
                f"expected the rows first in {quote(first.name)}, got shape {list(first.shape)}"
            )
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
