"""The input `guard_image`: from a request's image files to the model's tensor, off the event loop.

An image's header says how much memory decoding it takes. That is claimed only while it is decoded,
so requests that wait for a thread hold no more than their files and their tensors.
"""

import asyncio
import base64
import binascii
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from guard.backends.cpus import available_cpus
from guard.bundle.manifest import Manifest
from guard.bundle.preprocessing import NO_PIXELS
from guard.errors import GuardError, quote
from guard.protocol.infer_types import IMAGE_INPUT, InferRequest, Tensor, check_rows
from guard.protocol.raw import split_texts
from guard.rows.images import SENT_FORMATS, open_image, sent_suffix
from guard.rows.reader import RowReader
from guard.server.core.batching import yield_to_requests
from guard.server.core.deadlines import check_deadline
from guard.server.core.memory import COPIES, Claim, Memory
from guard.tensors import TEXT

_MOST_THREADS = 8
_USUAL_BYTES = 48 << 20  # Enough for about three megapixels, and claimed before a header is read.
_USUAL_SHARE = 1 / 16  # Of the room for requests, where that is less.
_KEPT_BYTES = 128 << 20  # Of pixels, from one large image to the next. Or that share, if less.
_TURN_SECONDS = 0.005  # Then a request with many images lets the others have a turn.
_WAIT_FOR_MEMORY_SECONDS = 10.0
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Decoders:
    """The threads that decode images for all models.

    Large images take turns apart from small ones, so that they delay no small one.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        count = min(available_cpus(), _MOST_THREADS)
        self._turns = {is_large: asyncio.Semaphore(count) for is_large in (False, True)}
        self._threads = ThreadPoolExecutor(2 * count, "decoding", yield_to_requests)

    async def run(self, job: Callable[[int], int], needed: int, request: InferRequest) -> int:
        """Call `job` on a thread with the bytes that it may take, which are at least `needed`."""
        usual = min(_USUAL_BYTES, int(_USUAL_SHARE * self._memory.room))
        if needed > usual:
            _keep_blocks(min(_KEPT_BYTES, int(_USUAL_SHARE * self._memory.room)))
        turn = self._turns[needed > usual]
        await turn.acquire()
        claim = Claim(self._memory)

        def release(*_: object) -> None:
            claim.release()
            turn.release()

        try:
            seconds = min(_WAIT_FOR_MEMORY_SECONDS, request.seconds_left() or math.inf)
            await claim.wait_for(max(usual, needed), seconds)
            check_deadline(request.deadline)
            running = asyncio.get_running_loop().run_in_executor(self._threads, job, claim.size)
        except BaseException:
            release()
            raise
        running.add_done_callback(release)  # A caller may leave, but the thread goes on.
        return await asyncio.shield(running)


class ImageInput:
    """Turns the `guard_image` input of one model's requests into that model's own input."""

    def __init__(self, manifest: Manifest, decoders: Decoders) -> None:
        model = manifest.model
        self._reader = RowReader(model.input, model.input_map, manifest.preprocessing)
        self._decoders = decoders
        self._own_names = [part.name for part in model.input_map.parts(model.input)]
        self._name = None if IMAGE_INPUT in self._own_names else IMAGE_INPUT
        self.is_taken = self._reader.takes_images and self._reader.schema.white != NO_PIXELS

    def is_in(self, request: InferRequest) -> bool:
        for tensor in request.inputs:  # noqa: SIM110 (a generator would cost every request)
            if tensor.name == self._name:
                return True
        return False

    async def as_tensor(self, request: InferRequest) -> InferRequest:
        """The request that a client would have sent who had prepared the images itself."""
        reader = self._reader
        reader.check_takes_images()
        sent, *again = (each for each in request.inputs if each.name == IMAGE_INPUT)
        others = [each for each in request.inputs if each is not sent]
        if again or any(each.name in self._own_names for each in others):
            raise GuardError(
                f"expected {IMAGE_INPUT!r} once, in place of {quote(self._own_names[0])}, got "
                f"{quote([each.name for each in request.inputs])}"
            )
        rows = _count(sent)
        request.reserve(COPIES * rows * reader.spec.row_bytes)
        decoding, needed = _Decoding(reader, sent, rows), 0
        while decoding.done < rows:
            needed = await self._decoders.run(decoding.go_on, needed, request)
        given = {each.name for each in others}
        arrays = reader.input_map.inputs(reader.spec, decoding.batch)
        inputs = [Tensor.of(name, array) for name, array in arrays.items() if name not in given]
        return replace(request, inputs=[*inputs, *others], source=None, images=decoding.files)


class _Decoding:
    """One request's images, of which `done` are in the `batch`."""

    def __init__(self, reader: RowReader, sent: Tensor, rows: int) -> None:
        self._reader, self._sent = reader, sent
        self.batch = np.empty((rows, *reader.spec.row_shape), reader.spec.dtype)
        self.files: list[bytes] = []
        self.done = 0

    def go_on(self, memory: int) -> int:
        """Decode for one turn. Returns what the next image needs, if that is over `memory`."""
        reader, end = self._reader, time.monotonic() + _TURN_SECONDS
        if not self.files:
            try:
                self.files = split_texts(self._sent.raw(), len(self.batch))
            except ValueError as error:
                raise GuardError(f"input {IMAGE_INPUT!r}: {error}") from error
        while (row := self.done) < len(self.batch):
            file = self.files[row] = _file(self.files[row])
            with open_image(file, f"row {row}", reader.resize_crop, SENT_FORMATS) as picture:
                if (needed := picture.peak_bytes(reader.resize_crop)) > memory:
                    return needed
                rows = reader.preprocessing.normalise(reader.arranged_image(picture))
            self.batch[row] = reader.input_map.rounded(rows)[0]
            self.done += 1
            if time.monotonic() > end:
                break
        return 0


def _keep_blocks(size: int) -> None:
    """Let Pillow reuse `size` bytes between images, since fresh pages slow the decoding."""
    from PIL import Image

    core = Image.core  # type: ignore[attr-defined]
    core.set_blocks_max(size // core.get_block_size())


def _count(sent: Tensor) -> int:
    """The number of images in a tensor. One may come without an axis, and several as a column."""
    check_rows(sent.name, sent.shape)
    if sent.datatype != TEXT or sent.shape[1:] not in ((), (1,)) or min(sent.shape, default=1) < 1:
        raise GuardError(
            f"input {IMAGE_INPUT!r}: expected {TEXT} of shape [N] with N >= 1, got "
            f"{quote(sent.datatype)} {quote(list(sent.shape))}"
        )
    return sent.shape[0] if sent.shape else 1


def _file(sent: bytes) -> bytes:
    """An image file from what was sent, which may be base 64, since JSON holds no bytes.

    The two cannot be confused: no format's file starts as its own base 64 does.
    """
    if sent_suffix(sent) is not None:
        return sent
    try:
        return base64.b64decode(sent.translate(_URL_SAFE) + b"==")
    except binascii.Error:
        return sent  # The decoder refuses it.
