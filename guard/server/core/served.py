"""One bundle under one name: the same steps wherever its model runs, and on every transport."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Protocol

import numpy as np

from guard.bundle.manifest import Manifest, ModelSpec
from guard.detection.coverage import Reason
from guard.detection.rules import Rule
from guard.detection.verdicts import EXAMPLE, EXPLANATION, OF_EXAMPLES, Verdicts, guard_outputs
from guard.errors import GuardError
from guard.metrics import ModelMetrics
from guard.protocol.description import Description
from guard.protocol.infer_types import InferReply, InferRequest, Tensor
from guard.server.core.images import Decoders, ImageInput
from guard.server.core.memory import COPIES
from guard.server.core.request_options import NO_OPTIONS, RequestOptions, read_options, without_ours
from guard.server.core.runner import Answer, ModelRunner, as_tensors
from guard.server.core.top_classes import ranking_bytes
from guard.tensors import Array, TensorSpec

# The reasons for which --fail-open only flags a row.
_OF_THE_MODEL = [Reason.STALE_MODEL, Reason.UNPROBED_VERSION]


class Action(Protocol):
    """Something that is done about flagged rows. A model's actions run in turn, after counting."""

    outputs: Sequence[TensorSpec]  # Those that it adds to every reply.

    async def act(self, answer: Answer, rows: list[int]) -> None:
        """Edit the answer, or raise. It is called for every answer, with its flagged `rows`."""


class ServedModel:
    """A bundle's runner and actions. A reload makes a new one, and lets the old one finish."""

    def __init__(
        self,
        name: str,
        manifest: Manifest,
        metrics: ModelMetrics,
        runner: ModelRunner,
        actions: Sequence[Action],
        fail_closed: bool,
        allows_examples: bool,
        decoders: Decoders,
    ) -> None:
        self.images = ImageInput(manifest, decoders)
        self.name = name
        self.manifest = manifest
        self.metrics = metrics
        self.runner = runner
        self._actions = actions
        self._fail_closed = fail_closed
        self._requested_proofs = _RequestedProofs(manifest.model, runner, metrics, allows_examples)
        of_actions = (spec for action in actions for spec in action.outputs)
        ours = [*guard_outputs(manifest.model), *of_actions]
        self._usual = [spec.name for spec in ours]
        self._usual_of = itemgetter(*self._usual)
        self.description = Description(name, manifest, ours)

    async def infer(self, request: InferRequest) -> InferReply:
        """Decode any images, run and score the rows, act on them, and pick the outputs."""
        options = read_options(request, self._usual)
        if self.images.is_in(request):
            request = await self.images.as_tensor(request)
        usual = self._answer if self._actions else self.runner.answer
        answering = usual if options is NO_OPTIONS else self._answer_with_options
        answer = await answering(request, options)
        answer.reply.outputs = self._outputs(answer, options)
        return answer.reply

    async def _answer(self, request: InferRequest, options: RequestOptions) -> Answer:
        answer = await self.runner.answer(request, options)
        if self._actions:
            rows = self._rows_to_act_on(answer)
            for action in self._actions:
                await action.act(answer, rows)
        return answer

    async def _answer_with_options(self, request: InferRequest, options: RequestOptions) -> Answer:
        """Answer a request that names outputs or another eps.

        The metrics and the actions still see the verdicts at the calibrated eps, so that the counts
        stay comparable with the calibration's.
        """
        rule = self.runner.rules.at(options.eps)
        is_calibrated = rule is self.runner.rules.calibrated
        named = {*options.named, *options.extra}
        self._requested_proofs.check(named)
        verifies = self.runner.proofs.adds_to(named, is_calibrated)
        if verifies:  # Before any work, so that a refusal costs the model nothing.
            self.runner.scheduler.check(request.seconds_left())
        answer = await self._answer(without_ours(request), options)
        if verifies:
            verdicts = answer.verdicts() if is_calibrated else rule.applied_to(answer.verdicts())
            answer.ours |= await self._requested_proofs.outputs(answer, verdicts, rule, named)
        elif not is_calibrated:
            answer.ours |= as_tensors(rule.applied_to(answer.verdicts()))
        return answer

    def _rows_to_act_on(self, answer: Answer) -> list[int]:
        """The rows that are flagged at the calibrated eps, which no caller can change."""
        flagged = answer.shared.brittle[answer.rows]
        if answer.shared.why_uncovered is not None and not self._fail_closed:
            flagged = flagged & ~np.isin(answer.shared.why_uncovered[answer.rows], _OF_THE_MODEL)
        rows: list[int] = flagged.nonzero()[0].tolist()
        return rows

    def _outputs(self, answer: Answer, options: RequestOptions) -> list[Tensor]:
        """The outputs that the request named, or else the model's and then the guard's."""
        ours = answer.ours
        theirs = [tensor for tensor in answer.reply.outputs if tensor.name not in ours]
        if not options.named and not options.extra:
            return [*theirs, *self._usual_of(ours)]
        offered = {tensor.name: tensor for tensor in theirs}
        names = dict.fromkeys([*(options.named or [*offered, *self._usual]), *options.extra])
        for name in offered.keys() & options.top_classes.keys():
            count = options.top_classes[name]
            answer.request.reserve(ranking_bytes(offered[name], count))
            offered[name] = self.runner.top_classes(offered[name], count)
        offered |= ours
        return [offered[name] for name in names if name in offered]


class _RequestedProofs:
    """Proofs, examples and reasons for the requests that name them."""

    def __init__(
        self, model: ModelSpec, runner: ModelRunner, metrics: ModelMetrics, allows_examples: bool
    ) -> None:
        self._model = model
        self._runner = runner
        self._metrics = metrics
        self._allows_examples = allows_examples

    def check(self, outputs: Collection[str]) -> None:
        """Refuse the outputs that the server's flags forbid, or that the bundle cannot give."""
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
        """Verify a request's rows, and return all of the guard's outputs.

        `verdicts` are the request's own, at the rule's eps.
        """
        if answer.batch is None:
            return as_tensors(self._unverified(verdicts))
        if any(name in named for name in OF_EXAMPLES):
            answer.request.reserve(COPIES * answer.batch.nbytes)
        deadline = answer.request.deadline
        verified = await self._runner.scheduler.verify(
            answer.batch, verdicts, rule, named, deadline
        )
        self._metrics.count_verified(verified)
        if verified.example is not None:
            example = self._as_sent(verified.example, answer.own_request)
            verified = replace(verified, example=example)
        return as_tensors(verified)

    def _unverified(self, verdicts: Verdicts) -> Verdicts:
        """Verdicts with nothing proven or confirmed, for a request that we could not read."""
        nowhere = np.zeros(len(verdicts), bool)
        example = np.zeros((len(verdicts), 0), np.float32)
        empty = np.full(len(verdicts), "", object)
        verdicts = replace(verdicts, reasons=empty, explanation=empty)
        return replace(verdicts, confirmed=nowhere, proven=nowhere, example=example)

    def _as_sent(self, example: Array, request: InferRequest) -> Array:
        """Examples in the type and the shape of the request's own input.

        An upstream may take a wider type than the bundle's copy, or a row without its axis.
        """
        spec, input_map = self._model.input, self._model.input_map
        example = input_map.as_one(spec, example)
        if input_map.is_joined:
            return example
        (sent,) = (each for each in request.inputs if each.name == input_map.parts(spec)[0].name)
        own = sent.array()
        return example.astype(np.promote_types(own.dtype, example.dtype)).reshape(own.shape)
