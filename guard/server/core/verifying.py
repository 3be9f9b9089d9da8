"""Proofs and examples for the requests that ask for them, on a thread of their own.

A request's rows go there a few at a time. So requests take turns, and one that is given up stops.
"""

import asyncio
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.rules import Rule
from guard.detection.verdicts import EXAMPLE, Verdicts
from guard.errors import GuardError, OverloadedError
from guard.metrics import ModelMetrics
from guard.protocol.values import InferRequest, Tensor
from guard.server.core.admission import Pace
from guard.server.core.batching import yield_to_requests
from guard.server.core.inputs import guess_rows
from guard.server.core.runner import Answer, ModelRunner, as_tensors, concatenate, take
from guard.tensors import Array

MAX_WAITING = 256  # So that these requests cannot take all of --max-in-flight.
_TURN_SECONDS = 0.05
_GROWTH = 4  # Of a turn's rows, at most: the next rows may be harder than the last.


class Verifying:
    def __init__(
        self, model: ModelSpec, runner: ModelRunner, metrics: ModelMetrics, allows_examples: bool
    ) -> None:
        self._model = model
        self._runner = runner
        self._metrics = metrics
        self._allows_examples = allows_examples
        self._thread = ThreadPoolExecutor(1, "verification", yield_to_requests)
        self._pace = Pace(serial=True)
        self._waiting = 0

    def check(self, outputs: Collection[str]) -> None:
        if EXAMPLE in outputs and not self._allows_examples:
            raise GuardError(
                f"{EXAMPLE} hands out adversarial examples, so it is off; leave it out, or start "
                "the server with --allow-examples"
            )
        self._runner.proofs.check(outputs)

    @contextmanager
    def admitting(self, request: InferRequest) -> Iterator[None]:
        """Around all of a request's work, so that one which is refused costs the model nothing."""
        if self._waiting >= MAX_WAITING:
            raise OverloadedError(
                f"{self._waiting} requests are waiting for proofs or examples; retry after a pause"
            )
        self._waiting += 1
        try:
            with self._pace.admitting(guess_rows(request), request.seconds_left()):
                yield
        finally:
            self._waiting -= 1

    async def outputs(
        self, answer: Answer, verdicts: Verdicts, rule: Rule, named: Collection[str]
    ) -> dict[str, Tensor]:
        """All of the guard's. `verdicts` are the request's own, at the rule's eps."""
        if answer.batch is None:
            return as_tensors(self._unsettled(verdicts))
        loop = asyncio.get_running_loop()
        parts = []
        rows = slice(0, 1)
        while rows.start < len(verdicts):
            work = (answer.batch[rows], take(verdicts, rows), rule, named)
            part, seconds = await loop.run_in_executor(self._thread, self._settle, *work)
            self._metrics.count_verified(part)
            parts.append(part)
            size = max(1, int(len(part) * min(_GROWTH, _TURN_SECONDS / max(seconds, 1e-6))))
            rows = slice(rows.stop, rows.stop + size)
        settled = concatenate(parts)
        if settled.example is not None:
            settled = replace(settled, example=self._as_sent(settled.example, answer.request))
        return as_tensors(settled)

    def _settle(
        self, batch: Array, verdicts: Verdicts, rule: Rule, named: Collection[str]
    ) -> tuple[Verdicts, float]:
        start = time.perf_counter()
        settled = self._runner.proofs.settled(batch, verdicts, rule, named)
        return settled, time.perf_counter() - start

    def _unsettled(self, verdicts: Verdicts) -> Verdicts:
        """For a request that only an upstream could read. It has no example's shape either."""
        nowhere = np.zeros(len(verdicts), bool)
        example = np.zeros((len(verdicts), 0), np.float32)
        return replace(verdicts, confirmed=nowhere, proven=nowhere, example=example)

    def _as_sent(self, example: Array, request: InferRequest) -> Array:
        """An upstream may take a wider type than the bundle's copy, or a row without its axis."""
        spec, input_map = self._model.input, self._model.input_map
        example = input_map.as_one(spec, example)
        if input_map.is_joined:
            return example
        (sent,) = (each for each in request.inputs if each.name == input_map.parts(spec)[0].name)
        own = sent.array()
        return example.astype(np.promote_types(own.dtype, example.dtype)).reshape(own.shape)
