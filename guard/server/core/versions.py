"""Tracking which of an upstream's versions are the calibrated model.

Each version is probed on its own, whether a request names it or a reply states it, as a canary's
does. Its rows are uncovered until it has passed. All probes are sent at the start, after each new
connection, and after each load or unload. Every --probe-seconds some are sent again, in turns.

A client's row whose reply differs from the copy's is replayed, without the client's parameters and
headers, and moved just off any split that it sits on. If the answer still differs, the version is
stale. That one row is kept in memory as a counterexample, and the version must agree on it and on
the probes to pass again. So a model that differs on few rows stays stale.

Only the answer to a request of our own passes or fails a version, so no client can do either. A
call that fails is tried again, and undoes no pass.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from guard.detection.agreement import rounding_error
from guard.detection.coverage import Reason
from guard.detection.model_copy import ModelCopy, Reference
from guard.detection.probes import describe_mismatch
from guard.errors import GuardError, UpstreamError, one_line
from guard.protocol.infer_types import InferRequest
from guard.server.core.probing import (
    ABSENT,
    CALL_SECONDS,
    TRANSIENT,
    Answers,
    Prober,
    Target,
    UnscorableError,
)
from guard.server.core.runner import Staleness
from guard.tensors import Array

log = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.8  # Of a caller's, which it may spend waiting for probes.
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 1.0
_MAX_VERSIONS = 64
# The calls after a round's first, by whether the version last passed. A new one gets all, and so
# does one that failed, once it agrees on its counterexample.
_MORE_CALLS = {None: None, True: 16, False: 0}
_MAX_REPLAYS = 4  # At once.
_ROWS_REPLAYED = {False: 1, True: 4}  # Of one reply, by whether the copy is cheap.


@dataclass
class _Version:
    """What is known of one version of the upstream's model."""

    passed: bool | None = None  # None until its probes have come back.
    due: float = 0  # When a request may have it probed again.
    has_answered: bool = True  # Whether it has answered a client since the last check.
    error: float = 0  # How far its rounding may move a score.
    counterexample: Reference | None = None  # A row on which it must agree to pass again.
    probing: asyncio.Task[None] | None = None


class Versions:
    """The versions of one model of the upstream.

    The default route, which names no version, decides `ready` and `staleness`. A timer probes it
    until it passes.
    """

    def __init__(self, name: str, copy: ModelCopy, prober: Prober, acts: bool) -> None:
        self._name = name
        self._copy = copy
        self._prober = prober
        self._acts = acts
        self.ready = False
        self._found = False
        self.staleness = Staleness(name)
        self._versions: dict[str, _Version] = {}
        self._default: str | None = None  # The version that last answered on the default route.
        self._probing: asyncio.Task[None] | None = None  # The probing of that route.
        self._one_at_a_time = asyncio.Lock()  # Clients can name any number of other versions.
        self._replays: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._silent = self._closed = False

    def reason(self, version: str) -> Reason | None:
        """Why the replies of that version are uncovered, or None if it has passed."""
        known = self._versions.get(version)
        if known is None or known.passed is None:
            return Reason.UNPROBED_VERSION
        return None if known.passed else Reason.STALE_MODEL

    def error(self, version: str) -> float:
        """How far that version's rounding may move a score."""
        return self._versions[version].error if version in self._versions else 0

    async def found(self) -> bool:
        """Whether the upstream answers under this name. It waits for the first probes."""
        if not self._found and not self._silent and self._probing is not None:
            await asyncio.wait([self._probing], timeout=CALL_SECONDS)
        return self._found

    async def ensure_probed(self, version: str, request: InferRequest) -> None:
        """Probe a version that has answered `request`, if that is due, and wait if it is new."""
        known = self._versions.get(version)
        if known is not None and known.passed and known.due == math.inf:
            known.has_answered = True
            return
        end = _end_of_wait(request)
        while (task := self._needed_for(version, request.model_version)) is not None:
            is_own = task is not self._probing
            await _wait([task], end)
            if not task.done() or (is_own and not task.cancelled()):
                return

    async def replay(self, version: str, request: InferRequest, rows: Array) -> None:
        """Send `rows` again, on which a version's reply to `request` differed from the copy's.

        The client's parameters, headers or other rows may have caused that, so they are left out.
        """
        if version in self._versions and len(self._replays) < _MAX_REPLAYS:
            rows = rows[: _ROWS_REPLAYED[self._copy.is_cheap]].copy()
            task = asyncio.create_task(self._replay(version, request.model_version, rows))
            self._replays.add(task)
            task.add_done_callback(self._replays.discard)
        await _wait(self._replays, _end_of_wait(request))

    async def check(self) -> None:
        """Probe the default route.

        Other versions are probed again when they next answer, and dropped if they have not answered
        since the last check.
        """
        for version, known in list(self._versions.items()):
            if version == self._default or _is_running(known.probing):
                continue
            if not known.has_answered and known.counterexample is None:
                del self._versions[version]
            known.due, known.has_answered = 0, False
        await asyncio.wait([self._start_default()])

    def forget(self) -> None:
        """Undo every pass and probe again, since the upstream may have changed."""
        self._stop()
        self._found = False
        for known in self._versions.values():
            known.passed, known.due = None, 0
        self._start_default()

    def close(self) -> None:
        """Stop the timers for good. Requests in flight may still have a version probed."""
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        others = (known.probing for known in self._versions.values())
        for task in filter(None, [self._probing, self._retry, *self._replays, *others]):
            task.cancel()
        self._probing = self._retry = None
        for known in self._versions.values():
            known.probing = None

    def _needed_for(self, version: str, requested: str) -> asyncio.Task[None] | None:
        """Start a version's probes if they are due. Returns those that its reply must wait for."""
        known = self._versions.get(version)
        is_new = known is None or known.passed is None
        if is_new and _is_running(self._probing) and not self._silent:
            return self._probing  # It may well be the default one.
        if known is None:
            if not self._make_room():
                return None
            known = self._versions[version] = _Version()
        known.has_answered = True
        if known.due <= time.monotonic() and not _is_running(known.probing):
            known.probing = asyncio.create_task(self._probe_other(version, requested, known))
        # Probes that have gone unanswered may do so again. Only an action is worth that wait.
        waits = is_new and _is_running(known.probing) and (self._acts or not known.due)
        return known.probing if waits else None

    def _make_room(self) -> bool:
        """Drop the oldest version that can be spared, so that made-up ones keep no real one out."""
        if len(self._versions) < _MAX_VERSIONS:
            return True
        for version, known in self._versions.items():
            if version != self._default and not _is_running(known.probing):
                del self._versions[version]
                return True
        return False

    def _start_default(self) -> asyncio.Task[None]:
        """The task that probes the default route. Callers that come meanwhile share it."""
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe_default())
        return self._probing

    async def _probe_default(self) -> None:
        known = self._versions.get(self._default or "")
        try:
            self._default, cause = await self._probe_if_loaded(known)
        except UpstreamError as error:
            self._unanswered(error)
            return
        if self._silent:
            log.info("the upstream answers", extra={"model": self._name})
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._silent, self.ready, self._found = False, True, True
        self._set(self._default, cause)

    async def _probe_if_loaded(self, known: _Version | None) -> tuple[str, str | None]:
        """Probe the default route, and raise UNAVAILABLE while the model is still loading.

        MLServer opens its ports first, and refuses a model that is loading with the status of a
        malformed request. So after a refusal, the upstream is asked whether the model is ready.
        """
        try:
            return await self._probe(Target(self._name), known)
        except UpstreamError as error:
            if error.code in TRANSIENT:
                raise
            if await self._prober.is_loading(self._name):
                raise UpstreamError("UNAVAILABLE", f"the model is not ready: {error}") from error
            if self.ready and self._silent:
                raise
        return await self._probe(Target(self._name), known)  # It may have loaded just now.

    async def _probe_other(self, version: str, requested: str, known: _Version) -> None:
        async with self._one_at_a_time:
            for target in self._targets(version, requested):
                with contextlib.suppress(GuardError):
                    self._set(*await self._probe(target, known))
                    return
        known.due = time.monotonic() + _LAST_RETRY_SECONDS

    def _targets(self, version: str, requested: str) -> list[Target]:
        """The ways to reach a version: by its own name, or on the route where it answered."""
        return [Target(self._name, each, version) for each in dict.fromkeys([version, requested])]

    async def _probe(self, target: Target, last: _Version | None) -> tuple[str, str | None]:
        """The version that answers, and why it is not the calibrated model, if it is not."""
        most_calls = _MORE_CALLS[None if last is None else last.passed]
        try:
            answers = await self._prober.probe(target, self._copy.probes, most_calls)
            known = self._versions.setdefault(answers.version, _Version())
            target = target._replace(version=answers.version)
            own = self._copy.probe_outputs.scores[answers.rows]
            error = rounding_error(answers.scores, own)
            if (cause := await self._still_differs(target, known, error)) is not None:
                return answers.version, cause
            if most_calls is not None and not known.passed:
                return await self._probe(target, None)
        except UnscorableError as failure:
            return failure.version, str(failure)
        known.error = error
        if (found := await asyncio.to_thread(self._first_difference, answers, error)) is not None:
            known.counterexample, difference = found
            return answers.version, describe_mismatch(difference, self._copy.tolerance)
        # A replay may have found one meanwhile.
        return answers.version, await self._still_differs(target, known, error)

    async def _still_differs(self, target: Target, known: _Version, error: float) -> str | None:
        """Why a version cannot pass whatever it gives the probes, or None."""
        if self._copy.fault is not None:
            return f"the bundle's own copy computes otherwise here: {self._copy.fault}"
        while (reference := known.counterexample) is not None:
            try:
                if (cause := await self._differs(target, reference, error)) is not None:
                    return cause
            except UpstreamError as failure:
                if failure.code != "INVALID_ARGUMENT":  # A row that it refuses is never served.
                    raise
            if known.counterexample is reference:
                known.counterexample = None
        return None

    async def _differs(self, target: Target, reference: Reference, error: float) -> str | None:
        replied = await self._prober.replay(target, reference.row)
        difference, most = self._copy.difference(replied, reference, error), self._copy.tolerance
        return describe_mismatch(difference, most) if difference > most else None

    def _first_difference(self, answers: Answers, error: float) -> tuple[Reference, float] | None:
        """The probe that differs most, among those where the rounding of inputs cannot be why."""
        copy = self._copy
        own = copy.probe_outputs.take(answers.rows)
        differences = copy.agreement.difference(answers.scores, own, error)
        for row in (-differences).argsort()[: (differences > copy.tolerance).sum()]:
            reference = copy.reference(copy.probes[answers.rows[row]][None])
            if copy.difference(answers.scores[row][None], reference, error) > copy.tolerance:
                return reference, differences[row]
        return None

    async def _replay(self, version: str, requested: str, rows: Array) -> None:
        for row in np.split(rows, len(rows)):
            reference = await asyncio.to_thread(self._copy.reference_near, row)
            known = self._versions.get(version)
            if reference is None or known is None or not known.passed:
                continue
            for target in self._targets(version, requested):
                with contextlib.suppress(GuardError):
                    if (cause := await self._differs(target, reference, known.error)) is not None:
                        known.counterexample = reference
                        self._set(version, cause)
                    break

    def _set(self, version: str, cause: str | None) -> None:
        """Record that a version has passed, or the `cause` for which it has failed."""
        known = self._versions.setdefault(version, _Version())
        if version == self._default:
            self.staleness.set(cause)
            if cause is not None:
                self._retry_in(_LAST_RETRY_SECONDS)
        elif cause is not None and known.passed is not False:
            fields = {"model": self._name, "version": version[:100], "cause": cause}
            log.warning("this version is not the calibrated one, so it is flagged", extra=fields)
        known.passed = cause is None
        needs_no_retry = known.passed or version == self._default
        known.due = math.inf if needs_no_retry else time.monotonic() + _LAST_RETRY_SECONDS

    def _unanswered(self, error: UpstreamError) -> None:
        """Handle probes of the default route that got an error, and set a time to retry."""
        cause = f"the probes got {error.code}: {one_line(error)[:500]}"
        if not self._silent:
            log.warning("the upstream does not answer", extra={"model": self._name, "cause": cause})
        self._silent = True
        if error.code in ABSENT:
            self.ready = False
        elif error.code not in TRANSIENT:  # It is there, and may well answer other requests.
            self.ready = True
            if not any(known.passed for known in self._versions.values()):
                self.staleness.set(cause)
        self._retry_in(self._retry_seconds)
        self._retry_seconds = min(_LAST_RETRY_SECONDS, 2 * self._retry_seconds)

    def _retry_in(self, seconds: float) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if not self._closed:
            self._retry = asyncio.get_running_loop().call_later(seconds, self._start_default)


def _is_running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()


def _end_of_wait(request: InferRequest) -> float:
    """The time until which a request waits for our own calls, by `time.monotonic`."""
    left = request.seconds_left()
    return time.monotonic() + (CALL_SECONDS if left is None else _SHARE_OF_TIME * left)


async def _wait(tasks: Collection[asyncio.Task[None]], end: float) -> None:
    """Wait for tasks until the `end`. They go on if the caller gives up."""
    if tasks:
        await asyncio.wait(tasks, timeout=max(0, end - time.monotonic()))
