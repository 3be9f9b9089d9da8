"""The one path that every prediction takes, on every transport."""

import asyncio
import time
from typing import Protocol, TypeVar

from guard.metrics import UNKNOWN_MODEL, Metrics
from guard.protocol.infer_types import InferReply, InferRequest
from guard.server.core.admission import InFlightLimit
from guard.server.core.failures import OVERLOADED, status_code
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
        """Read the request, and claim its memory as soon as its size is known."""

    def write(self, request: InferRequest, reply: InferReply) -> _Written_co: ...


class Service:
    """Admits, routes and counts inference requests. `reviews` says that flagged rows are kept."""

    def __init__(
        self,
        models: Models,
        metrics: Metrics,
        in_flight: InFlightLimit,
        memory: Memory,
        upstream: Upstream | None,
        reviews: bool = False,
    ) -> None:
        self.reads_headers = reviews or upstream is not None
        self.models = models
        self.memory = memory
        self.upstream = upstream
        self._metrics = metrics.models
        self._in_flight = in_flight

    async def infer(self, exchange: Exchange[_Written_co], claim: Claim) -> _Written_co:
        """Admit, answer and count one request. It ends with one reply, or one exception.

        The transport releases the `claim`, once the reply has left the process.
        """
        start = time.monotonic()
        name = exchange.model_name
        deadline = exchange.deadline
        code = "INTERNAL"
        try:
            if deadline is not None and (model := self.models.by_name.get(name)) is not None:
                model.runner.queue_delay.check(deadline - start)
            request = await exchange.read(claim)
            request.reserve = claim.add
            name = request.model_name
            deadline = request.deadline
            self._in_flight.enter()
            try:
                reply = await (
                    self.models.find(name).infer(request)
                    if self.upstream is None
                    else self._through(self.upstream, request)
                )
            finally:
                self._in_flight.leave()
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
            metrics = self._metrics.get(name) or self._metrics[UNKNOWN_MODEL]
            metrics.count_request(code, time.monotonic() - start)

    def shed(self, name: str | None, seconds_left: float) -> str | None:
        """Why a request that is not read yet should be refused, or None. A refusal is counted.

        Refusing costs least before the request is read. Over gRPC the model's name is inside the
        message, so without a `name`, every model must be that busy.
        """
        models, refusal = self.models.by_name, None
        if name is not None:
            if name in models:
                refusal = models[name].runner.queue_delay.refusal(seconds_left)
        elif self.upstream is None:  # An upstream may have any number of other models.
            for model in models.values():
                if (refusal := model.runner.queue_delay.refusal(seconds_left)) is None:
                    break
        if refusal is not None:
            self.count_unread(OVERLOADED, 0, name)
        return refusal

    def count_unread(self, code: str, seconds: float, name: str | None = None) -> None:
        """Count a request that was never read. Without a `name`, it is the only model's, if any."""
        names = self.models.by_name
        if name is None:
            name = next(iter(names)) if len(names) == 1 and self.upstream is None else UNKNOWN_MODEL
        self._metrics[name].count_request(code, seconds)

    async def _through(self, upstream: Upstream, request: InferRequest) -> InferReply:
        model = await self.models.guarding(request.model_name, request.model_version)
        return await (upstream if model is None else model).infer(request)


def _has_passed(start: float, deadline: float | None) -> bool:
    """Whether a cancellation came so near the deadline that the deadline caused it."""
    if deadline is None:
        return False
    return deadline - time.monotonic() < _EARLY_SECONDS + _EARLY_SHARE * (deadline - start)
