"""Proofs, examples and reasons for the requests that ask for them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.rules import Rule
from guard.detection.verdicts import EXAMPLE, EXPLANATION, OF_EXAMPLES, Verdicts
from guard.errors import GuardError
from guard.metrics import ModelMetrics
from guard.protocol.values import InferRequest, Tensor
from guard.server.core.memory import COPIES
from guard.server.core.runner import Answer, ModelRunner, as_tensors
from guard.tensors import Array


class Verifying:
    def __init__(
        self, model: ModelSpec, runner: ModelRunner, metrics: ModelMetrics, allows_examples: bool
    ) -> None:
        self._model = model
        self._runner = runner
        self._metrics = metrics
        self._allows_examples = allows_examples

    def check(self, outputs: Collection[str]) -> None:
        for name in (EXAMPLE, EXPLANATION):
            if name in outputs and not self._allows_examples:
                raise GuardError(
                    f"{name} hands out adversarial examples, so it is off; leave it out, or start "
                    "the server with --allow-examples"
                )
        self._runner.proofs.check(outputs)

    async def outputs(
        self, answer: Answer, verdicts: Verdicts, rule: Rule, named: Collection[str]
    ) -> dict[str, Tensor]:
        """All of the guard's. `verdicts` are the request's own, at the rule's eps."""
        if answer.batch is None:
            return as_tensors(self._unsettled(verdicts))
        if any(name in named for name in OF_EXAMPLES):
            answer.request.reserve(COPIES * answer.batch.nbytes)
        deadline = answer.request.deadline
        settled = await self._runner.proving.settled(answer.batch, verdicts, rule, named, deadline)
        self._metrics.count_verified(settled)
        if settled.example is not None:
            settled = replace(settled, example=self._as_sent(settled.example, answer.own_request))
        return as_tensors(settled)

    def _unsettled(self, verdicts: Verdicts) -> Verdicts:
        """For a request that only an upstream could read. It has no example's shape either."""
        nowhere = np.zeros(len(verdicts), bool)
        example = np.zeros((len(verdicts), 0), np.float32)
        empty = np.full(len(verdicts), "", object)
        verdicts = replace(verdicts, reasons=empty, explanation=empty)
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
