"""The seam for actions."""

from collections.abc import Sequence
from typing import Protocol

from guard.server.core.runner import Answer
from guard.tensors import TensorSpec


class Action(Protocol):
    """One for each served model. They run in turn, after the rows are counted."""

    outputs: Sequence[TensorSpec]  # Those that it adds to every reply.

    async def act(self, answer: Answer, rows: list[int]) -> None:
        """On every answer, with the numbers of its flagged `rows`. It may edit it, or raise."""
