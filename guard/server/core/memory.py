"""Keeping the process under a limit on its resident memory, by what requests may hold at once.

The limit is --max-memory-mb, or else the container's. What the loaded models leave of 85% of it is
the room for requests. Each request has a `Claim` on that room, which grows before the memory is
taken:

- by `COPIES` times the request's size, before it is parsed;
- for parsed JSON, typed integers, texts and conversions, before each is made;
- by `COPIES` times the size of its outputs, before the model runs or when an upstream replies.

The reply stays claimed until its caller has read it. A run's activations cannot be known
beforehand, so they come from the other 15% until `Memory.measure` sees them. All models share one
arena of ONNX Runtime for those, so it grows with the runs under way and not with the number of
models.
"""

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
    """The container's memory limit in bytes, under either version of cgroups, or None."""
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # No such controller, or the limit "max".
            limit = int((cgroup / name).read_text())
            return limit if limit < 1 << 60 else None
    return None


@cache
def _statm() -> int:
    """A descriptor of /proc/self/statm that stays open, since there may be none to spare later."""
    return os.open("/proc/self/statm", os.O_RDONLY)


def resident_bytes() -> int:
    """The process's resident memory, or its peak so far where there is no /proc."""
    if sys.platform == "linux":
        return int(os.pread(_statm(), 64, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Memory:
    """The `room` for requests, and how much of it is `held`. For the event loop only.

    Sizes are in bytes of memory, copies included.
    """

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
        """Free what the heap no longer uses, and measure the resident memory that is unclaimed.

        While no request is in flight, that is the server's own, and sets the `room`. Otherwise the
        excess is taken from the room for large requests.
        """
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
        """Refuse to start if the loaded models leave no room for requests."""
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
        """The size on the wire, in bytes, of the largest request that can ever fit."""
        return int(self.room * (1 - _SMALL_SHARE)) // COPIES

    def take(self, size: int, instead_of: int = 0) -> None:
        """Hold `size` bytes, in place of `instead_of` that the caller holds.

        Raises `OverloadedError` if they do not fit now, or `TooLargeError` if they never could.
        """
        if not self._fits(size, instead_of):
            self._check_ever_fits(size)
            raise OverloadedError(
                f"the server's memory is full, with {self.held >> 20} MiB of requests in flight; "
                "retry after a pause"
            )
        self.held += size - instead_of

    async def wait_for(self, size: int, seconds: float) -> None:
        """Wait at most `seconds` for `size` bytes to fit, and then `take` them."""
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
    """The memory that is reserved for one request. Growing it raises as `Memory.take` does."""

    __slots__ = ("_memory", "size")

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.size = 0
        memory.claims += 1

    async def wait_for(self, size: int, seconds: float) -> None:
        """Reserve a request's first `size` bytes, and wait at most `seconds` for them."""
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
        """Shrink to the `size` of the reply, which waits for its caller to read it."""
        self._memory.give_back(self.size - size)
        self.size = size

    def release(self) -> None:
        self._memory.claims -= 1
        self._memory.give_back(self.size)
