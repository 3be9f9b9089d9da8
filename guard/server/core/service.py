"""The one path that every prediction takes, on every transport."""

import asyncio
import time
from typing import Protocol, TypeVar

from guard.metrics import UNKNOWN_MODEL, Metrics
from guard.protocol.values import InferReply, InferRequest
from guard.server.core.admission import Limits
from guard.server.core.arrivals import ARRIVALS
from guard.server.core.failures import status_code
from guard.server.core.memory import Claim, Memory
from guard.server.core.models import Models
from guard.server.core.upstream import Upstream

_Written_co = TypeVar("_Written_co", covariant=True)

# A caller's deadline passes before ours does, by the time in transit and by gRPC's rounding.
_EARLY_SECONDS = 0.02
_EARLY_SHARE = 0.02


class Exchange(Protocol[_Written_co]):
    """A transport's side of one request."""

    # As far as they are known before the request is read.
    model_name: str
    deadline: float | None

    async def read(self, claim: Claim) -> InferRequest:
        """It claims the request's memory as early as it can tell how much."""

    def write(self, request: InferRequest, reply: InferReply) -> _Written_co: ...


class Service:
    def __init__(
        self,
        models: Models,
        metrics: Metrics,
        limits: Limits,
        memory: Memory,
        upstream: Upstream | None,
    ) -> None:
        self.models = models
        self.memory = memory
        self.upstream = upstream
        self._metrics = metrics.models
        self._limits = limits

    async def infer(self, exchange: Exchange[_Written_co], claim: Claim) -> _Written_co:
        """Admit, answer and count one request. It ends with one reply, or one exception.

        The transport releases the `claim`, once the reply has left the process.
        """
        start = time.monotonic()
        name = exchange.model_name
        deadline = exchange.deadline
        code = "INTERNAL"
        ticket = ARRIVALS.begin()
        try:
            if deadline is not None and (model := self.models.by_name.get(name)) is not None:
                model.runner.pace.check(deadline - start)
            request = await exchange.read(claim)
            request.reserve = claim.add
            ARRIVALS.end(ticket)
            name = request.model_name
            deadline = request.deadline
            self._limits.enter()
            try:
                reply = await self._answer(request)
            finally:
                self._limits.leave()
            written = exchange.write(request, reply)
            code = "OK"
            return written
        except asyncio.CancelledError:
            code = "DEADLINE_EXCEEDED" if _has_passed(start, deadline) else "CANCELLED"
            raise
        except Exception as error:
            code = status_code(error)
            raise
        finally:
            ARRIVALS.end(ticket)
            metrics = self._metrics.get(name) or self._metrics[UNKNOWN_MODEL]
            metrics.count_request(code, time.monotonic() - start)

    async def _answer(self, request: InferRequest) -> InferReply:
        if self.upstream is None:
            return await self.models.find(request.model_name).infer(request)
        model = await self.models.guarding(request.model_name, request.model_version)
        return await (self.upstream if model is None else model).infer(request)


def _has_passed(start: float, deadline: float | None) -> bool:
    if deadline is None:
        return False
    return deadline - time.monotonic() < _EARLY_SECONDS + _EARLY_SHARE * (deadline - start)
