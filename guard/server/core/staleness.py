"""Whether a model still passes its bundle's probes, with a line in the log at each change."""

import logging

log = logging.getLogger(__name__)


class Staleness:
    def __init__(self, model: str) -> None:
        self._model = model
        self.stale = False

    def set(self, cause: str | None) -> None:
        if cause is not None and not self.stale:
            message = "the calibration is stale, so every row is flagged"
            log.error(message, extra={"model": self._model, "cause": cause})
        elif cause is None and self.stale:
            log.info("the model passes its probes again", extra={"model": self._model})
        self.stale = cause is not None
