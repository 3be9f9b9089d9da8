"""--on-brittle reject"""

from collections.abc import Sequence

from guard.errors import RejectedError
from guard.metrics import ModelMetrics
from guard.server.core.runner import Answer
from guard.tensors import TensorSpec

_NAMED_ROWS = 100  # A gRPC status has to fit in a header.


class Reject:
    outputs: Sequence[TensorSpec] = ()

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics

    async def act(self, answer: Answer, rows: list[int]) -> None:
        if not rows:
            return
        self._metrics.rejected_requests += 1
        more = f" and {len(rows) - _NAMED_ROWS} more" if len(rows) > _NAMED_ROWS else ""
        raise RejectedError(
            f"rows {rows[:_NAMED_ROWS]}{more} are flagged as brittle, and this server rejects "
            "those; send the others alone, and decide these in another way"
        )
