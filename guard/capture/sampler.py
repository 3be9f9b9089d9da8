"""Choosing rows, in memory. This is all that a request ever waits for."""

import heapq
import threading

import numpy as np

from guard.capture.layout import KEYS, Header
from guard.tensors import Array


class Sampler:
    """One day's, for rows of one form. At most `room` rows wait for the disk.

    Past that it lowers its cut, so a slow disk makes the sample smaller, and no less uniform.
    """

    def __init__(
        self, header: Header, folder_name: str, room: int, rng: np.random.Generator
    ) -> None:
        self.header, self.folder_name = header, folder_name
        self._room, self._rng = room, rng
        self._cut = 1.0  # As a share of all keys.
        self._waiting: list[tuple[float, bytes]] = []  # A heap, with the highest key on top.
        self._lock = threading.Lock()

    def offer(self, batch: Array) -> None:
        keys = self._rng.random(len(batch)).tolist()
        if min(keys) >= self._cut:
            return
        with self._lock:
            for number, key in enumerate(keys):
                if key < self._cut:
                    heapq.heappush(self._waiting, (-key, batch[number].tobytes()))
                    if len(self._waiting) > self._room:
                        self._cut = min(self._cut, -heapq.heappop(self._waiting)[0])

    def take(self) -> tuple[dict[int, bytes], int]:
        """The waiting rows by their keys, and the cut."""
        with self._lock:
            waiting, self._waiting, cut = self._waiting, [], self._cut
        return {int(-key * KEYS): row for key, row in waiting}, int(cut * KEYS)

    def lower_cut(self, cut: int) -> None:
        """To what the disk has, which other replicas write to as well."""
        with self._lock:
            self._cut = min(self._cut, cut / KEYS)
