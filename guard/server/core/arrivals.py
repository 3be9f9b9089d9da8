"""Whether another request is on its way in, so that a batch may as well wait for it."""


class Arrivals:
    """Only the newest request counts, so one that stalls delays no later one."""

    def __init__(self) -> None:
        self._begun = 0
        self._read = 0

    @property
    def pending(self) -> bool:
        return self._begun > self._read

    def begin(self) -> int:
        """A ticket for `end`."""
        self._begun += 1
        return self._begun

    def end(self, ticket: int) -> None:
        """It has been read, or never will be."""
        self._read = max(self._read, ticket)


ARRIVALS = Arrivals()  # A process has one event loop, and every transport and model shares it.
