"""One bundle under one name: the same steps wherever its model runs, and on every transport."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from guard.bundle.manifest import Manifest
from guard.detection.coverage import Reason
from guard.detection.verdicts import guard_outputs
from guard.metrics import ModelMetrics
from guard.protocol.description import Description
from guard.protocol.values import InferReply, InferRequest, Tensor
from guard.server.core.actions.action import Action
from guard.server.core.asked import USUAL, Asked, read_asked, without_ours
from guard.server.core.images import Decoders, ImageInput
from guard.server.core.runner import Answer, ModelRunner, as_tensors
from guard.server.core.top_classes import ranking_bytes
from guard.server.core.verifying import Verifying

_OF_THE_MODEL = [Reason.STALE_MODEL, Reason.UNPROBED_VERSION]


class ServedModel:
    """A reload makes a new one, and lets the old one finish."""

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
        self._verifying = Verifying(manifest.model, runner, metrics, allows_examples)
        of_actions = (spec for action in actions for spec in action.outputs)
        ours = [*guard_outputs(manifest.model), *of_actions]
        self._usual = [spec.name for spec in ours]
        self._usual_of = itemgetter(*self._usual)
        self.description = Description(name, manifest, ours)

    async def infer(self, request: InferRequest) -> InferReply:
        asked = read_asked(request, self._usual)
        if self.images.is_in(request):
            request = await self.images.as_tensor(request)
        usual = self._answer if self._actions else self.runner.answer
        answer = await (usual if asked is USUAL else self._special)(request, asked)
        answer.reply.outputs = self._outputs(answer, asked)
        return answer.reply

    async def _answer(self, request: InferRequest, asked: Asked) -> Answer:
        answer = await self.runner.answer(request, asked)
        if self._actions:
            rows = self._rows_to_act_on(answer)
            for action in self._actions:
                await action.act(answer, rows)
        return answer

    async def _special(self, request: InferRequest, asked: Asked) -> Answer:
        """For a request that names outputs, or another eps."""
        rule = self.runner.rules.at(asked.eps)
        is_calibrated = rule is self.runner.rules.calibrated
        named = {*asked.named, *asked.extra}
        verifying = self._verifying
        verifying.check(named)
        verifies = self.runner.proofs.adds_to(named, is_calibrated)
        if verifies:  # Before any work, so that a refusal costs the model nothing.
            self.runner.proving.check(request.seconds_left())
        answer = await self._answer(without_ours(request), asked)
        if verifies:
            verdicts = answer.verdicts() if is_calibrated else rule.applied_to(answer.verdicts())
            answer.ours |= await verifying.outputs(answer, verdicts, rule, named)
        elif not is_calibrated:
            answer.ours |= as_tensors(rule.applied_to(answer.verdicts()))
        return answer

    def _rows_to_act_on(self, answer: Answer) -> list[int]:
        """At the calibrated eps, so that no caller can dodge an action."""
        flagged = answer.shared.brittle[answer.rows]
        if answer.shared.why_uncovered is not None and not self._fail_closed:
            flagged = flagged & ~np.isin(answer.shared.why_uncovered[answer.rows], _OF_THE_MODEL)
        rows: list[int] = flagged.nonzero()[0].tolist()
        return rows

    def _outputs(self, answer: Answer, asked: Asked) -> list[Tensor]:
        ours = answer.ours
        theirs = [tensor for tensor in answer.reply.outputs if tensor.name not in ours]
        if not asked.named and not asked.extra:
            return [*theirs, *self._usual_of(ours)]
        offered = {tensor.name: tensor for tensor in theirs}
        names = dict.fromkeys([*(asked.named or [*offered, *self._usual]), *asked.extra])
        for name in offered.keys() & asked.top_classes.keys():
            count = asked.top_classes[name]
            answer.request.reserve(ranking_bytes(offered[name], count))
            offered[name] = self.runner.top_classes(offered[name], count)
        offered |= ours
        return [offered[name] for name in names if name in offered]
