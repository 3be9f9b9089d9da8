"""What every served model has, wherever it runs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from guard.bundle.folder import PROBES, Bundle
from guard.bundle.manifest import Activation
from guard.detection.probes import probe_difference
from guard.metrics import ModelMetrics
from guard.protocol.messages import Message
from guard.tensors import Array

log = logging.getLogger(__name__)


class ServedModel(ABC):
    """One bundle under one name. A reload makes a new one, and lets the old one finish."""

    ready: bool

    def __init__(self, name: str, bundle: Bundle, metrics: ModelMetrics, tolerance: float) -> None:
        self.name, self.manifest, self.metrics = name, bundle.manifest, metrics
        self.stale = False
        self.capture: Callable[[Array], None] | None = None  # It is offered each scored batch.
        self._probes, self._tolerance = bundle.arrays(PROBES), tolerance

    @abstractmethod
    async def infer(self, request: Message, payload: bytes, context: Any, unary: bool) -> bytes:
        """The reply. `request` is `payload`, parsed, and `context` is its call's or stream's."""

    @abstractmethod
    async def check(self) -> None:
        """Send the probes, and set `stale` and `ready`."""

    @abstractmethod
    async def close(self) -> None:
        """Let the requests that it has taken finish."""

    def _mismatch(self, scores: Array, activation: Activation) -> str | None:
        """Why these outputs on the probes are not the calibrated model's, if they are not."""
        half = self.manifest.model.input.datatype == "FP16"
        difference = probe_difference(scores, self._probes["logits"], activation, half)
        if difference <= self._tolerance:
            return None
        return f"its logits differ by {difference:.2g}, over --probe-tolerance {self._tolerance:g}"

    def _set_stale(self, cause: str | None) -> None:
        if cause is not None and not self.stale:
            message = "the calibration is stale, so every row is flagged; calibrate this model"
            log.error(message, extra={"model": self.name, "cause": cause})
        elif cause is None and self.stale:
            log.info("the model passes its probes again", extra={"model": self.name})
        self.stale = cause is not None
