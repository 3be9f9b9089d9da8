"""Finding the other names under which an upstream runs a guarded model, so none skips an action.

An upstream may ignore case, serve an alias, or call the guarded model from an ensemble. So under
`reject` or `fallback`, each other name that a client calls is asked for its configuration, and gets
a few of each guarded model's probes, once every --probe-seconds. Its requests then:

- are guarded as a model's own, if it answers the probes as that model does;
- are guarded too if it has the tensors of a model that is stale or absent, since it may be an
  alias;
- get PERMISSION_DENIED, if it is a Triton ensemble with a guarded model among its steps;
- pass through, otherwise.

Until the upstream has answered for a guarded model, they get UNAVAILABLE.

A model whose own code calls the guarded one, and which takes other inputs, looks like any other
model. The operator must keep such a model off the upstream.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import numpy as np

from guard.detection.agreement import rounding_error
from guard.errors import UpstreamError, quote
from guard.protocol.infer_types import Headers
from guard.server.core.failures import ForbiddenError, UnavailableError
from guard.server.core.probing import CALL_SECONDS, TRANSIENT, Prober, Target, UnscorableError
from guard.server.core.sidecar import SidecarRunner
from guard.server.core.upstream import Lookup, Upstream

_PROBES = 16
_SHARE_THAT_AGREES = 0.75  # A probe may sit on a split.
_MAX_NAMES = 256
_MAX_STEPS = 64  # Of an ensemble and those inside it.
_DENIED = ("UNAUTHENTICATED", "PERMISSION_DENIED")


class Aliases:
    """Tells which guarded model, if any, answers under another name.

    The owner keeps `guarded` up to date. The `fallback` always passes, as the operator chose it.
    """

    def __init__(
        self,
        guarded: Mapping[str, SidecarRunner],
        fallback: str | None,
        upstream: Upstream,
        headers: Headers,
    ) -> None:
        self._guarded = guarded
        self._fallback = fallback
        self._upstream = upstream
        self._headers = headers
        # For each name and version: the guarded models that it resembles, and whether it is each.
        self._matches: dict[Target, asyncio.Task[dict[str, bool]]] = {}

    async def resolve(self, name: str, version: str) -> str | None:
        """The guarded model that answers under this name, or None if the request may pass."""
        found = {each: await runner.found() for each, runner in list(self._guarded.items())}
        if not any(found.values()):
            raise UnavailableError(
                f"the upstream has not answered for {quote(list(self._guarded))} yet, and until "
                "it does, --on-brittle lets no other model pass; retry, or give --name the "
                "model's name on the upstream"
            )
        if name == self._fallback:
            return None
        target = Target(name, version)
        if (task := self._matches.get(target)) is None or _has_failed(task):
            if len(self._matches) >= _MAX_NAMES:
                del self._matches[next(iter(self._matches))]
            task = self._matches[target] = asyncio.create_task(self._compare(target))
            task.add_done_callback(_has_failed)  # Or asyncio would log what nobody waited for.
        for own_name, is_same in (await asyncio.shield(task)).items():
            # While the guarded model is not the copy, its alias would not be either.
            if is_same or self._guarded[own_name].stale or not found[own_name]:
                return own_name
        return None

    def forget(self) -> None:
        self._matches.clear()

    async def _compare(self, target: Target) -> dict[str, bool]:
        """The guarded models whose tensors the target has, each with whether the scores agree."""
        await self._refuse_ensemble(target)
        matches = {}
        for name, runner in list(self._guarded.items()):
            copy = runner.copy
            prober = Prober(runner.manifest, self._upstream, self._headers)
            try:
                answers = await prober.probe(target, copy.probes[:_PROBES])
            except UnscorableError:
                continue
            except UpstreamError as error:
                _raise_unless_refusal(target, error)
                continue
            own = copy.probe_outputs.take(answers.rows)
            rounding = rounding_error(answers.scores, own.scores)
            differences = copy.agreement.difference(answers.scores, own, rounding)
            if np.isfinite(differences).any():
                agreeing = float(np.mean(differences <= copy.tolerance))
                matches[name] = agreeing >= _SHARE_THAT_AGREES
        return dict(sorted(matches.items(), key=lambda pair: not pair[1]))

    async def _refuse_ensemble(self, target: Target) -> None:
        """Raise `ForbiddenError` if the target's configuration has a guarded model as a step."""
        names = [target.name]
        for name in names:
            if name in self._guarded or len(names) > _MAX_STEPS:
                raise ForbiddenError(
                    f"the ensemble {quote(target.name)} calls {quote(name)} inside the upstream, "
                    "where --on-brittle cannot act; call its steps one by one, or guard the "
                    "ensemble itself"
                )
            lookup = Lookup("ModelConfig", name, "", CALL_SECONDS, self._headers)
            try:
                names += _steps(await self._upstream.look_up(lookup)).difference(names)
            except UpstreamError as error:
                if error.code != "NOT_FOUND":  # The probes will tell.
                    _raise_unless_refusal(target, error)


def _steps(fields: Any) -> set[str]:
    try:
        return {str(step["model_name"]) for step in fields["config"]["ensemble_scheduling"]["step"]}
    except (KeyError, TypeError):
        return set()


def _raise_unless_refusal(target: Target, error: UpstreamError) -> None:
    """Raise unless the error shows that the target is another model.

    A model that refuses a guarded model's inputs is another one. Other failures show nothing.
    """
    if error.code in _DENIED:
        raise UnavailableError(
            f"the upstream denies our probes of {quote(target.name)}, so it may be a guarded "
            "model; give --upstream-probe-header"
        ) from error
    if error.code in TRANSIENT:
        raise UpstreamError(error.code, str(error), http=error.http)  # Without the probes' headers.


def _has_failed(task: asyncio.Task[Any]) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)
