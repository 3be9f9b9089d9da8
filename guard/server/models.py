"""The served models, and the limit on the work that may wait for them. No gRPC in here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from guard.bundle.manifest import Manifest
from guard.errors import OverloadedError, UnknownModelError, quote
from guard.metrics import Metrics
from guard.predictor import Predictor
from guard.protocol.inference import MODEL_VERSION
from guard.rules import Rules
from guard.server.batching import Batcher, Tensors
from guard.tensors import Array
from guard.verdicts import Verdicts

MAX_BYTES_IN_FLIGHT = 2 << 30


@dataclass(frozen=True)
class ServedModel:
    manifest: Manifest
    rules: Rules
    batcher: Batcher


class Models:
    """Used from the event loop only, so its counts need no lock."""

    def __init__(
        self, predictors: Mapping[str, Predictor], metrics: Metrics, max_in_flight: int
    ) -> None:
        self._models: dict[str, ServedModel] = {}
        for name, predictor in predictors.items():
            metrics.add_model(name, predictor.manifest)
            batcher = Batcher(partial(_predict_and_count, name, predictor, metrics))
            self._models[name] = ServedModel(predictor.manifest, predictor.rules, batcher)
        self._max_in_flight = max_in_flight
        self._in_flight = 0
        self._bytes_in_flight = 0

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def find(self, name: str, version: str) -> ServedModel:
        if name not in self._models:
            raise UnknownModelError(f"expected a model among {self.names}, got {quote(name)}")
        if version not in ("", MODEL_VERSION):
            raise UnknownModelError(
                f"model {name!r}: expected version {MODEL_VERSION!r} or none, got {quote(version)}"
            )
        return self._models[name]

    async def infer(self, model: ServedModel, batch: Array, eps: float | None) -> Tensors:
        """Rows are batched and counted at the calibrated eps, whichever a caller asks for."""
        rule = model.rules.at(eps)
        tensors = await self._admit(model, batch)
        if rule is model.rules.calibrated:
            return tensors
        verdicts = Verdicts.from_tensors(tensors)
        margin = verdicts.margin
        return replace(verdicts, brittle=rule.brittle(margin), risk=rule.risk(margin)).tensors()

    async def _admit(self, model: ServedModel, batch: Array) -> Tensors:
        if (
            self._in_flight >= self._max_in_flight
            or self._bytes_in_flight + batch.nbytes > MAX_BYTES_IN_FLIGHT
        ):
            raise OverloadedError(
                f"the server is full, with {self._in_flight} requests of {self._bytes_in_flight} "
                "bytes in flight; retry after a pause"
            )
        self._in_flight += 1
        self._bytes_in_flight += batch.nbytes
        try:
            return await model.batcher.submit(batch)
        finally:
            self._in_flight -= 1
            self._bytes_in_flight -= batch.nbytes

    async def close(self) -> None:
        for model in self._models.values():
            await model.batcher.close()


def _predict_and_count(name: str, predictor: Predictor, metrics: Metrics, batch: Array) -> Tensors:
    verdicts = predictor.predict(batch)
    metrics.count_rows(name, verdicts, predictor.manifest.eps)
    return verdicts.tensors()
