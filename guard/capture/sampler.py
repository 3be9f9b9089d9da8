"""Choosing the rows of a capture, in memory. This is the only part that a request waits for."""

import heapq
import random
import threading

import numpy as np

from guard.capture.layout import KEYS, Header
from guard.tensors import Array

_ROOM_IN_USE = 8  # A flush is due once one part in this many of the room is in use.


class Sampler:
    """A bottom-k sample of one day's rows of one form, while they wait for the disk.

    At most `room` rows wait. Past that the sampler lowers its cut, so a slow disk makes the sample
    smaller, and no less uniform.
    """

    def __init__(
        self, header: Header, folder_name: str, room: int, rng: np.random.Generator
    ) -> None:
        self.header, self.folder_name = header, folder_name
        self._room = room
        # For a lone row, Python's own generator is several times cheaper than a call to numpy.
        self._draw = random.Random(rng.bytes(16)).random  # noqa: S311 (it keeps no secret)
        self._cut = 1.0  # As a share of all keys.
        self._waiting: list[tuple[float, bytes]] = []  # A heap, with the highest key on top.
        self._lock = threading.Lock()

    def offer(self, batch: Array) -> None:
        """Draw a key for each row, and keep a copy of the rows whose keys are below the cut."""
        for number in range(len(batch)):
            if (key := self._draw()) < self._cut:
                with self._lock:
                    heapq.heappush(self._waiting, (-key, batch[number].tobytes()))
                    if len(self._waiting) > self._room:
                        self._cut = min(self._cut, -heapq.heappop(self._waiting)[0])

    def holds(self, rows: int) -> bool:
        """Whether that many rows wait, or so many that the room may soon run out."""
        return len(self._waiting) >= max(1, min(rows, self._room // _ROOM_IN_USE))

    def take(self) -> tuple[dict[int, bytes], int]:
        """Remove the waiting rows, and return them by their keys, with the cut."""
        with self._lock:
            waiting, self._waiting, cut = self._waiting, [], self._cut
        return {int(-key * KEYS): row for key, row in waiting}, int(cut * KEYS)

    def lower_cut(self, cut: int) -> None:
        """Adopt the cut that the disk has, which other replicas may have lowered."""
        with self._lock:
            self._cut = min(self._cut, cut / KEYS)
