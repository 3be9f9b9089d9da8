"""ModelInfer: the one path that every prediction takes, alone or on a stream."""

from time import perf_counter
from typing import Any

from guard.backends.upstream import Upstream
from guard.metrics import UNKNOWN_MODEL, Metrics
from guard.protocol.messages import MODEL_INFER, ModelInferRequest
from guard.server.core.admission import Limits
from guard.server.grpc.failures import fail, parse, status_code
from guard.server.models import Models


class Inference:
    def __init__(
        self, models: Models, metrics: Metrics, limits: Limits, upstream: Upstream | None
    ) -> None:
        self._models, self._limits, self._upstream = models, limits, upstream
        self._others = metrics.models[UNKNOWN_MODEL]

    async def model_infer(self, payload: bytes, context: Any) -> bytes:
        try:
            return await self.infer(payload, context, unary=True)
        except Exception as error:
            return fail(context, error)

    async def infer(self, payload: bytes, context: Any, unary: bool) -> bytes:
        """Admit, answer and count one request."""
        start, metrics, code = perf_counter(), self._others, "CANCELLED"
        try:
            request = parse(ModelInferRequest, payload)
            if (model := self._models.by_name.get(request.model_name)) is not None:
                metrics = model.metrics
            self._limits.enter(len(payload))
            try:
                if model is None and self._upstream is not None:
                    reply = await self._upstream.forward(MODEL_INFER, payload, context, unary)
                else:
                    model = model or self._models.find(request.model_name)
                    reply = await model.infer(request, payload, context, unary)
            finally:
                self._limits.leave(len(payload))
            code = "OK"
            return reply
        except Exception as error:
            code = status_code(error).name
            raise
        finally:
            metrics.count_request(code, perf_counter() - start)
