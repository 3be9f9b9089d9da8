"""Where the classifier runs."""

from typing import Protocol

from guard.tensors import Array


class Backend(Protocol):
    def run(self, batch: Array, /) -> dict[str, Array]:
        """Every output by name, for any number of valid rows."""
