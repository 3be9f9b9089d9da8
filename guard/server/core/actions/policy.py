"""From the flags of `guard serve` to each model's actions."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from guard.bundle.folder import Bundle
from guard.bundle.manifest import Manifest
from guard.detection.probes import StoredProbes
from guard.errors import GuardError, UpstreamError, quote
from guard.metrics import ModelMetrics
from guard.protocol.infer_types import Headers, InferReply, InferRequest
from guard.server.core.actions import fallback_checks
from guard.server.core.actions.fallback import Fallback
from guard.server.core.actions.reject import Reject
from guard.server.core.actions.review import Backlog, Review
from guard.server.core.actions.review_inputs import ReviewInputs
from guard.server.core.actions.review_log import ReviewLog
from guard.server.core.actions.review_reasons import ReasonFinder
from guard.server.core.failures import UnavailableError
from guard.server.core.probing import Prober
from guard.server.core.runner import ModelRunner
from guard.server.core.served import Action, ServedModel
from guard.server.core.upstream import Upstream

log = logging.getLogger(__name__)

_CHECK_SECONDS = 2.0


@dataclass(frozen=True)
class ActionSettings:
    """The flags of `guard serve` that say what happens to flagged rows.

    With `fail_closed`, actions also apply while a model is stale or unprobed, and a request fails
    if its fallback does. A client can bring about either, by naming new versions or by a short
    deadline, so failing open is only for trusted clients.
    """

    on_brittle: str = "flag"
    fallback: str | None = None
    review_log: Path | None = None
    fail_closed: bool = True
    review_inputs: Path | None = None
    review_mb: int = 1024

    def __post_init__(self) -> None:
        if self.on_brittle == "fallback" and self.fallback is None:
            raise GuardError("--on-brittle fallback needs a model; give --fallback NAME")
        if self.on_brittle != "fallback" and self.fallback is not None:
            raise GuardError("--fallback does nothing alone; give --on-brittle fallback too")


class Policy:
    """Builds each model's actions. `acts` says that flagged rows are rejected or replaced."""

    def __init__(
        self,
        settings: ActionSettings,
        names: Collection[str],
        upstream: Upstream | None,
        probe_headers: Headers,
    ) -> None:
        self._settings = settings
        self.fallback = settings.fallback
        self._upstream = upstream
        self._probe_headers = probe_headers
        self.acts = settings.on_brittle != "flag"
        self.fail_closed = settings.fail_closed
        self.backlogs: list[Backlog] = []
        finder = ReasonFinder()
        if settings.review_log is not None:
            self.backlogs.append(Backlog(ReviewLog(settings.review_log), finder))
        if settings.review_inputs is not None:
            inputs = ReviewInputs(settings.review_inputs, settings.review_mb)
            self.backlogs.append(Backlog(inputs, finder))
        self._fallback_is_served = self.fallback in names
        self._contracts: dict[str, fallback_checks.Contract] = {}
        if self.fallback is not None and list(names) == [self.fallback]:
            raise GuardError(f"--fallback is {quote(self.fallback)}, the only model; give another")
        if self.fallback is not None and not self._fallback_is_served and upstream is None:
            raise GuardError(
                f"--fallback is {quote(self.fallback)}, which is not among {list(names)}; serve "
                "its bundle too"
            )

    async def check(self, name: str, bundle: Bundle) -> None:
        """Refuse a bundle that is about to be served, if it does not fit the fallback."""
        if self.fallback is None:
            return
        if self._fallback_is_served:
            contract = await asyncio.to_thread(fallback_checks.Contract.of, bundle)
            contracts = self._contracts | {name: contract}
            if (theirs := contracts.get(self.fallback)) is not None:
                for other, ours in contracts.items():
                    fallback_checks.check_served(other, ours, self.fallback, theirs)
            self._contracts = contracts
        elif self._upstream is not None:
            await self._check_upstream(name, bundle, self._upstream, self.fallback)

    def actions(
        self,
        name: str,
        manifest: Manifest,
        calibration_id: str,
        metrics: ModelMetrics,
        runner: ModelRunner,
        served: Mapping[str, ServedModel],
    ) -> list[Action]:
        """One model's actions, in order. The review is first, so that it has rejected rows too."""

        async def run(request: InferRequest) -> InferReply:
            if self._upstream is not None and not self._fallback_is_served:
                return await self._upstream.infer(request)
            other = served[request.model_name].runner
            if other.stale:
                raise UnavailableError("it is not the model that its bundle holds")
            return await other.run(request)

        actions: list[Action] = []
        if self.backlogs:
            actions.append(Review(self.backlogs, name, manifest, calibration_id, metrics, runner))
        if self._settings.on_brittle == "reject":
            actions.append(Reject(metrics))
        if self.fallback is not None and name != self.fallback:
            actions.append(Fallback(self.fallback, run, manifest.model, metrics, self.fail_closed))
        return actions

    async def _check_upstream(
        self, name: str, bundle: Bundle, upstream: Upstream, other: str
    ) -> None:
        """Send one probe to a model and to its fallback, and compare the replies.

        A sidecar often starts before its upstream, so getting no answer is not an error.
        """
        prober = Prober(bundle.manifest, upstream, self._probe_headers)
        rows = StoredProbes(bundle).inputs
        first = None
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                first = await prober.reply(name, rows)
                second = await prober.reply(other, rows)
        except (UpstreamError, TimeoutError) as error:
            code = error.code if isinstance(error, UpstreamError) else "DEADLINE_EXCEEDED"
            if first is not None and code in ("INVALID_ARGUMENT", "NOT_FOUND"):
                raise fallback_checks.refusal(name, other, error) from error
            message = "the fallback does not answer yet, so its tensors are checked as it is used"
            log.warning(message, extra={"model": other, "cause": code})
            return
        fallback_checks.check_replies(name, first, other, second)
