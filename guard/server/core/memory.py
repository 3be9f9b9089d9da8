"""Keeping the process under a limit on its resident memory, by what requests may hold at once."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from guard.backends.heap import reuse_blocks_up_to, trim_heap
from guard.errors import GuardError, OverloadedError, TooLargeError

# A request's bytes are held this many times at the worst: by the transport, as a message, as a
# tensor, and twice more on the way to an upstream.
COPIES = 5
_ROOM_WITHOUT_A_LIMIT = COPIES * (2 << 30)
_USABLE_SHARE = 0.85  # The rest is for the model's activations, replies and the allocator's slack.
_LEAST_ROOM = 16 << 20
# Large requests leave this share to small ones, so that no slow upload can shut those out.
_SMALL_SHARE = 0.1
_SMALL = COPIES << 20
_MAX_WAITING = 1024
_MEASURE_SECONDS = 1.0
_OWN_MAPPING_BYTES = 4 << 20


def container_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """In bytes, under either version of control groups."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # No such controller, or the limit "max".
            limit = int((cgroup / name).read_text())
            return limit if limit < 1 << 60 else None
    return None


@cache
def _statm() -> int:
    """A descriptor that stays open, since there may be none to spare later."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_bytes() -> int:
    """Where there is no /proc, the peak so far."""
    if sys.platform == "linux":
        return int(os.pread(_statm(), 64, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Memory:
    """Used from the event loop only. Sizes are in bytes of memory, copies included."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.room = _ROOM_WITHOUT_A_LIMIT
        self.held = 0
        self.claims = 0
        self._own = 0
        self._unclaimed = 0  # Such as the arena of a busy model, which has no size beforehand.
        self._waiting: list[asyncio.Future[None]] = []
        if limit is not None:
            reuse_blocks_up_to(_OWN_MAPPING_BYTES)

    def measure(self) -> None:
        """Count what is resident and no request's: as the server's own, if it is idle."""
        if self.limit is None:
            return
        if resident_bytes() > self._own + self.held + _LEAST_ROOM:
            self.trim()
        if not self.claims:
            self._own = resident_bytes()
            self.room = max(_LEAST_ROOM, int(_USABLE_SHARE * self.limit) - self._own)
        self._unclaimed = max(0, resident_bytes() - self._own - self.held)
        self.give_back(0)

    async def keep_measuring(self, is_loading: Callable[[], bool]) -> None:
        while self.limit is not None:
            await asyncio.sleep(_MEASURE_SECONDS)
            if not is_loading():
                self.measure()

    def trim(self) -> None:
        if self.limit is not None:
            trim_heap()

    def check_start(self) -> None:
        if self.limit is not None and (own := resident_bytes()) + _LEAST_ROOM > self.limit:
            raise GuardError(
                f"the server takes {own >> 20} MiB before any request, which leaves no room "
                f"under --max-memory-mb {self.limit >> 20}; raise it"
            )

    def is_tight(self) -> bool:
        """Whether what is resident, and what admitted requests may yet copy, nears the limit."""
        if self.limit is None:
            return False
        return resident_bytes() + self.held // 2 > _USABLE_SHARE * self.limit

    def largest_request(self) -> int:
        """In bytes on the wire."""
        return int(self.room * (1 - _SMALL_SHARE)) // COPIES

    def take(self, size: int, instead_of: int = 0) -> None:
        if not self._fits(size, instead_of):
            self._check_ever_fits(size)
            raise OverloadedError(
                f"the server's memory is full, with {self.held >> 20} MiB of requests in flight; "
                "retry after a pause"
            )
        self.held += size - instead_of

    async def wait_for(self, size: int, seconds: float) -> None:
        """`take`, after waiting that long at most for it to fit."""
        if not self._fits(size, 0) and len(self._waiting) < _MAX_WAITING:
            self._check_ever_fits(size)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not self._fits(size, 0):
                        self._waiting.append(freed := asyncio.get_running_loop().create_future())
                        await freed
        self.take(size)

    def give_back(self, size: int) -> None:
        self.held -= size
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            for freed in waiting:
                if not freed.done():
                    freed.set_result(None)

    def _fits(self, size: int, instead_of: int) -> bool:
        room = self.room
        if size > _SMALL:
            room -= int(_SMALL_SHARE * room) + self._unclaimed
        return self.held + size - instead_of <= room

    def _check_ever_fits(self, size: int) -> None:
        if size > max(_SMALL, self.room * (1 - _SMALL_SHARE)):
            raise TooLargeError(
                f"the request needs about {size >> 20} MiB of memory, and the server has "
                f"{self.room >> 20} for all requests; split it, or raise --max-memory-mb"
            )


class Claim:
    """The memory of one request."""

    __slots__ = ("_memory", "size")

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.size = 0
        memory.claims += 1

    async def wait_for(self, size: int, seconds: float) -> None:
        """Before anything is read."""
        await self._memory.wait_for(size, seconds)
        self.size = size

    def grow_to(self, size: int) -> None:
        if size > self.size:
            self._memory.take(size, instead_of=self.size)
            self.size = size

    def add(self, size: int) -> None:
        self._memory.take(self.size + size, self.size)
        self.size += size

    def keep_only(self, size: int) -> None:
        """The request is answered, and a reply of this size waits for its caller to read it."""
        self._memory.give_back(self.size - size)
        self.size = size

    def release(self) -> None:
        self._memory.claims -= 1
        self._memory.give_back(self.size)
