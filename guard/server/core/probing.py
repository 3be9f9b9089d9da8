"""Which of an upstream's versions are the calibrated model.

A reply says which version gave it, or else is from the one that its request named. Only an answer
to the probes passes or fails a version: a call that fails is tried again, and undoes no pass.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from guard.bundle.manifest import ModelSpec
from guard.detection.coverage import Reason
from guard.detection.probes import Probes
from guard.errors import GuardError, UpstreamError, one_line
from guard.protocol.values import Headers, InferReply, InferRequest, Tensor
from guard.server.core.scores import name_scores, read_scores
from guard.server.core.staleness import Staleness
from guard.server.core.upstream import Upstream
from guard.tensors import Array

log = logging.getLogger(__name__)

_PROBE_ID = "guard-probe"
_PROBE_SECONDS = 10
_PATIENCE_SECONDS = 2
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 1.0
_MAX_VERSIONS = 64
_TRIES_TO_MEET_A_VERSION = 64  # Where a router picks the version for each call.
_ABSENT = ("UNAVAILABLE", "NOT_FOUND")
# These say nothing of the request or of the model, only that it cannot answer now.
_PASSING = (*_ABSENT, "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "CANCELLED")


class _Form(NamedTuple):
    typed: bool
    bare: bool  # A single row, without its batch axis.


class Prober:
    """Sends a bundle's probes, in whichever form the upstream takes."""

    def __init__(
        self, name: str, model: ModelSpec, probes: Probes, upstream: Upstream, headers: Headers
    ) -> None:
        self._name = name
        self._model = model
        self._probes = probes
        self._upstream = upstream
        self._headers = headers
        self._form = _Form(False, False)  # The last that was answered.

    async def probe(self, route: str, version: str | None) -> tuple[str, str | None]:
        """The version that answers, or that `version`; and why it is not our model, if it is not.

        The requests name the version `route`. Raises `UpstreamError`.
        """
        inputs = self._probes.inputs
        size = self._model.fixed_batch or 1  # The model is sure to take that many.
        batches = np.resize(inputs, (-(-len(inputs) // size), size, *inputs.shape[1:]))
        parts: list[Array] = []
        for _ in range(_TRIES_TO_MEET_A_VERSION + len(batches)):
            reply = await self.ask(self._name, route, batches[len(parts)])
            stated = reply.model_version or route
            version = stated if version is None else version
            if stated != version:
                continue
            try:
                parts.append(read_scores(reply, self._model, size))
            except GuardError as error:
                return version, f"its reply cannot be scored: {error}"
            if parts[-1].shape != parts[0].shape:
                return version, "its replies to the probes differ in shape"
            if len(parts) == len(batches):
                scores = np.concatenate(parts)[: len(inputs)]
                return version, self._probes.mismatch(scores, self._model.activation)
        raise UpstreamError("NOT_FOUND", "other versions answered the probes")

    async def ask(self, name: str, route: str, batch: Array) -> InferReply:
        """The first form's failure is raised, if every form fails."""
        failures = []
        for form in self._forms(batch):
            arrays = self._model.input_map.inputs(self._model.input, batch)
            inputs = [
                Tensor.of(each, array[0] if form.bare and array.ndim > 1 else array)
                for each, array in arrays.items()
            ]
            request = InferRequest(name, inputs, (), route, _PROBE_ID, headers=self._headers)
            request.deadline = time.monotonic() + _PROBE_SECONDS
            try:
                reply = await self._upstream.infer(request, typed=form.typed)
            except UpstreamError as error:
                if error.code in _PASSING:
                    raise
                failures.append(error)
                continue
            self._form = form
            name_scores(reply, self._model)
            return reply
        raise failures[0]

    def _forms(self, batch: Array) -> Iterator[_Form]:
        yield self._form
        for bare in (False, True)[: 1 + (len(batch) == 1)]:
            for typed in (False, True)[: 1 + (batch.dtype != np.float16)]:
                if _Form(typed, bare) != self._form:
                    yield _Form(typed, bare)


class Versions:
    """The default route decides `ready` and `stale`. Its failed probes are repeated by a timer."""

    def __init__(self, name: str, prober: Prober) -> None:
        self._name = name
        self._prober = prober
        self.ready = False
        self.staleness = Staleness(name)
        self._passed: dict[str, bool] = {}
        self._due: dict[str, float] = {}  # When a request may have each probed again.
        self._probing: dict[str | None, asyncio.Task[None]] = {}  # None is the default route.
        self._default: str | None = None  # The version that last answered there.
        self._retry: asyncio.TimerHandle | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._silent = False

    async def reason(self, request: InferRequest, reply: InferReply) -> Reason | None:
        """Why that reply is uncovered, if it is for its model."""
        version = reply.model_version or request.model_version
        has_room = version in self._due or len(self._due) < _MAX_VERSIONS
        if has_room and self._due.get(version, 0) <= time.monotonic():
            is_new = version not in self._passed and version not in self._due
            task = self._start(version, request.model_version)
            if is_new:  # It is better to flag a reply than to make it late.
                patience = min(_PATIENCE_SECONDS, (request.seconds_left() or math.inf) / 2)
                await asyncio.wait([task], timeout=patience)
                self._due.setdefault(version, 0)
        if version not in self._passed:
            return Reason.UNPROBED_VERSION
        return None if self._passed[version] else Reason.STALE_MODEL

    async def check(self) -> None:
        """Other versions are probed again when they next answer, and dropped if they did not."""
        answered = {version for version, due in self._due.items() if due}
        self._passed = {v: passed for v, passed in self._passed.items() if v in answered}
        self._due = {v: math.inf if v == self._default else 0 for v in self._passed}
        await asyncio.wait([self._start(None, "")])

    def forget(self) -> None:
        self.stop()
        self._passed.clear()
        self._due.clear()
        self._start(None, "")

    def stop(self) -> None:
        for task in self._probing.values():
            task.cancel()
        self._probing.clear()
        if self._retry is not None:
            self._retry.cancel()

    def _start(self, version: str | None, requested: str) -> asyncio.Task[None]:
        """Callers that come meanwhile share it."""
        if version not in self._probing or self._probing[version].done():
            self._probing = {v: task for v, task in self._probing.items() if not task.done()}
            work = self._probe_default() if version is None else self._probe(version, requested)
            self._probing[version] = asyncio.create_task(work)
        return self._probing[version]

    async def _probe(self, version: str, requested: str) -> None:
        """By its own name, or else on the route by which it was met."""
        for route in dict.fromkeys([version, requested]):
            try:
                _, cause = await self._prober.probe(route, version)
            except UpstreamError:
                continue
            if cause is not None and self._passed.get(version, True):
                fields = {"model": self._name, "version": version[:100], "cause": cause}
                log.warning(
                    "this version is not the calibrated one, so it is flagged", extra=fields
                )
            self._set(version, cause is None)
            return
        self._due[version] = time.monotonic() + _LAST_RETRY_SECONDS

    async def _probe_default(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        try:
            self._default, cause = await self._prober.probe("", None)
        except UpstreamError as error:
            self._failed(error)
            return
        self._set(self._default, cause is None)
        self._retry_seconds = _FIRST_RETRY_SECONDS
        if self._silent:
            log.info("the upstream answers", extra={"model": self._name})
        self._silent = False
        self.ready = True
        self.staleness.set(cause)

    def _failed(self, error: UpstreamError) -> None:
        cause = f"the probes got {error.code}: {one_line(error)[:500]}"
        if not self._silent:
            log.warning("the upstream does not answer", extra={"model": self._name, "cause": cause})
        self._silent = True
        if error.code in _ABSENT:
            self.ready = False
        elif error.code not in _PASSING:  # It is there, and may well answer other requests.
            self.ready = True
            if not any(self._passed.values()):
                self.staleness.set(cause)
        loop = asyncio.get_running_loop()
        self._retry = loop.call_later(self._retry_seconds, self._start, None, "")
        self._retry_seconds = min(_LAST_RETRY_SECONDS, 2 * self._retry_seconds)

    def _set(self, version: str, passed: bool) -> None:
        self._passed[version] = passed
        self._due[version] = math.inf
