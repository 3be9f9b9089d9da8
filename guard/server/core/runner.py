"""The seam between a served model and where it runs: in this process, or in an upstream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Protocol, TypeAlias

import numpy as np

from guard.detection.proofs import Proofs
from guard.detection.rules import Rules
from guard.detection.verdicts import Verdicts
from guard.protocol.values import InferReply, InferRequest, Tensor
from guard.server.core.admission import Pace
from guard.server.core.asked import Asked
from guard.tensors import Array

# It is told of each batch that is scored. There is no batch where it could not be read.
Record: TypeAlias = Callable[[Array | None, Verdicts], None]

_COLUMNS = [field.name for field in fields(Verdicts) if field.name != "outputs"]


@dataclass(slots=True)
class Answer:
    """The model's reply to a request, and the verdicts on its rows at the calibrated eps."""

    request: InferRequest  # As the model got it.
    reply: InferReply
    ours: dict[str, Tensor]  # The verdicts, as outputs.
    shared: Verdicts  # Of the whole batch, in which the request has these `rows`.
    rows: slice
    batch: Array | None  # The request's own, where it could be read.

    def verdicts(self) -> Verdicts:
        """One request's verdicts, without the model's outputs."""
        return take(replace(self.shared, outputs={}), self.rows)


def take(verdicts: Verdicts, rows: slice) -> Verdicts:
    columns = {name: getattr(verdicts, name) for name in _COLUMNS}
    own = {name: array[rows] for name, array in columns.items() if array is not None}
    outputs = {name: array[rows] for name, array in verdicts.outputs.items()}
    return replace(verdicts, outputs=outputs, **own)


def concatenate(parts: Sequence[Verdicts]) -> Verdicts:
    if any(part.reasons is not None for part in parts):
        parts = [
            replace(part, reasons=np.zeros(len(part), np.uint8)) if part.reasons is None else part
            for part in parts
        ]
    first = parts[0]
    names = [name for name in _COLUMNS if getattr(first, name) is not None]
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    outputs = {name: np.concatenate([p.outputs[name] for p in parts]) for name in first.outputs}
    return replace(first, outputs=outputs, **columns)


def as_tensors(verdicts: Verdicts) -> dict[str, Tensor]:
    return {name: Tensor.of(name, array) for name, array in verdicts.tensors().items()}


class ModelRunner(Protocol):
    rules: Rules
    proofs: Proofs
    pace: Pace

    @property
    def ready(self) -> bool: ...

    @property
    def stale(self) -> bool: ...

    async def answer(self, request: InferRequest, asked: Asked) -> Answer:
        """Run the model and score its rows. `request` holds nothing of the guard's."""

    async def run(self, request: InferRequest) -> InferReply:
        """The model's outputs alone, as another model's fallback. Nothing is scored or counted."""

    def top_classes(self, output: Tensor, count: int) -> Tensor:
        """An output of `answer`, as a caller gets it who asked for that many classes."""

    async def check(self) -> None:
        """Send the probes, and set `stale` and `ready`."""

    def forget(self) -> None:
        """The model may be another by now."""

    async def close(self) -> None:
        """Let the requests that it has taken finish."""
