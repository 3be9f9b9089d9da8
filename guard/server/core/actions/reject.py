"""--on-brittle reject: a request with a flagged row fails whole."""

from collections.abc import Sequence

from guard.detection.coverage import Reason
from guard.errors import RejectedError
from guard.metrics import ModelMetrics
from guard.server.core.runner import Answer
from guard.tensors import TensorSpec

_NAMED_ROWS = 100  # A gRPC status has to fit in a header.


class Reject:
    """The action that raises `RejectedError`, with the flagged rows and why any are uncovered.

    A rejection tells an attacker that an input is near the boundary, just as the flag does.
    """

    outputs: Sequence[TensorSpec] = ()

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics

    async def act(self, answer: Answer, rows: list[int]) -> None:
        if not rows:
            return
        self._metrics.rejected_requests += 1
        more = f" and {len(rows) - _NAMED_ROWS} more" if len(rows) > _NAMED_ROWS else ""
        reasons = answer.verdicts().why_uncovered
        labels = [] if reasons is None else [each.label for each in Reason if each in reasons]
        uncovered = f" (uncovered: {', '.join(labels)})" if labels else ""
        raise RejectedError(
            f"rows {rows[:_NAMED_ROWS]}{more} are flagged as brittle{uncovered}, and this server "
            "rejects those; send the others alone, and decide these in another way"
        )
