"""A gRPC server and a channel, each on a completion queue whose thread runs the event loop.

grpcio's public ones change threads several times for each call, which takes more CPU than a
small model does. This is the only file that uses grpcio's private binding, `cygrpc`, and that is
why pyproject.toml admits only the versions of grpcio that have been tested.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from guard.errors import StoppingError, UpstreamError
from guard.protocol.infer_types import Headers
from guard.server.core.event_loop import SharedLoop

Handler: TypeAlias = Callable[["Call"], None]

_CODES = {code.name: code.value[0] for code in grpc.StatusCode}
_NAMES = {number: name for name, number in _CODES.items()}
_COMPLETED = cygrpc.CompletionType.operation_complete
_SHUT_DOWN = cygrpc.CompletionType.queue_shutdown
_STARTED = cygrpc.CallError.ok
_LONGEST_DEADLINE = 1e8  # In seconds. A call without one has the latest time that gRPC can hold.
_CALLS_AWAITED = 32  # How many new calls are asked for at once. Others wait inside gRPC.
# Neither events nor the loop's callbacks may keep the other waiting for more than this.
_EVENTS_SECONDS, _TURN_SECONDS = 0.01, 0.002
_UNWATCHED_SECONDS = 0.02
_CANCEL_SECONDS = 2
_WATCH_SECONDS = 0.25  # A watch on a channel cannot be cancelled, so closing waits this long.


class Call:
    """One call from a client. Its methods are for the event loop, and do nothing once it has ended.

    `headers` go out with its first message or its status, and `trailers` with its status.
    """

    __slots__ = (
        *("_begun", "_native", "_server", "_task", "_watched"),
        *("deadline", "headers", "metadata", "start", "trailers"),
    )

    def __init__(self, server: "Server", native: Any, deadline: float, metadata: Headers) -> None:
        self._server = server
        self._native = native
        self._task: asyncio.Task[None] | None = None
        self._begun = self._watched = False
        self.start = time.monotonic()
        seconds = deadline - time.time()
        self.deadline = None if seconds > _LONGEST_DEADLINE else self.start + seconds
        self.metadata = metadata  # The client's.
        self.headers: Headers = ()
        self.trailers: Headers = ()

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()

    def run(self, work: Coroutine[Any, Any, None], is_brief: bool = False) -> None:
        """Do the call's work as a task, which is cancelled if the client leaves or is late.

        Work that `is_brief` ends soon by itself, and is left to do so.
        """
        self._task = asyncio.Task(work, loop=self._server.loop)
        if not is_brief:
            self._server.unwatched.append(self)

    def receive(self, then: Callable[["Call", bytes | None], None]) -> None:
        """Read the next message. There is none if the client has sent its last, or has left."""
        operation = cygrpc.ReceiveMessageOperation(0)
        self._start([operation], lambda _: then(self, operation.message()))

    async def read(self) -> bytes | None:
        received: asyncio.Future[bytes | None] = self._server.loop.create_future()
        self.receive(lambda _, payload: _resolve(received, payload))
        return await received

    async def write(self, payload: bytes | None) -> None:
        """Send a message, or else only the headers. It returns once the client has made room."""
        sent: asyncio.Future[None] = self._server.loop.create_future()
        self._send(self._opening(payload), partial(_resolve, sent, None))
        await sent

    def finish(
        self,
        payload: bytes | None = None,
        code: str = "OK",
        details: str = "",
        then: Callable[[], None] | None = None,
    ) -> None:
        """Send a last message, if any, and the status. `then` is called once they have left."""
        operations = self._opening(payload)
        text = details.encode(errors="replace")
        operations.append(
            cygrpc.SendStatusFromServerOperation(self.trailers, _CODES[code], text, 0)
        )
        if not self._watched:
            operations.append(cygrpc.ReceiveCloseOnServerOperation(0))
        self._send(operations, then)
        self._native = self._task = None  # gRPC cannot shut down while anything holds a call.

    def watch(self) -> None:
        """Ask to be told of a cancellation. A call that is answered at once saves this event."""
        if self._native is not None:
            self._watched = True
            operation = cygrpc.ReceiveCloseOnServerOperation(0)
            self._start([operation], lambda _: self._closed(operation.cancelled()))

    def _closed(self, cancelled: bool) -> None:
        if cancelled and self._task is not None:
            # Its first step comes first. A task that is cancelled before that cannot clean up.
            self._server.loop.call_soon(self._task.cancel)
        self._native = self._task = None

    def _opening(self, payload: bytes | None) -> list[Any]:
        operations = [] if self._begun else [cygrpc.SendInitialMetadataOperation(self.headers, 0)]
        self._begun = True
        if payload is not None:
            operations.append(cygrpc.SendMessageOperation(payload, 0))
        return operations

    def _send(self, operations: list[Any], then: Callable[[], None] | None) -> None:
        unsent, native = self._server.unsent, self._native

        def sent(_: object) -> None:
            unsent.pop(native, None)
            if then is not None:
                then()

        unsent[native] = time.monotonic()
        self._start(operations, sent)

    def _start(self, operations: list[Any], then: Callable[[Any], None]) -> None:
        if self._native is not None and not self._server.is_closed:
            if self._native.start_server_batch(operations, then) == _STARTED:
                return
            self._native.cancel(_CODES["INTERNAL"], "gRPC refused the reply's headers")
        self._server.loop.call_soon(then, None)


class Server:
    """A gRPC server.

    `handlers` are by path, such as /package.Service/Method. `options` are channel arguments.
    """

    def __init__(self, handlers: Mapping[str, Handler], options: Mapping[str, int]) -> None:
        self.loop = cast(SharedLoop, asyncio.get_running_loop())
        self.unwatched: deque[Call] = deque()
        self.unsent: dict[Any, float] = {}  # Since when each call's client has not taken a reply.
        self.is_closed = False
        self._handlers = {path.encode(): handler for path, handler in handlers.items()}
        self._accepts, self._has_shut_down = True, False
        self._queue = cygrpc.CompletionQueue()
        self._native = cygrpc.Server(_arguments(options), False)
        self._native.register_completion_queue(self._queue)
        self._thread = threading.Thread(target=self._poll, name="grpc", daemon=True)

    def start(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """Start listening. Returns the port that was taken, or 0 if none could be."""
        port: int = self._native.add_http2_port(address.encode(), _native_credentials(credentials))
        if port:
            self._native.start()
            for _ in range(_CALLS_AWAITED):
                self._native.request_call(self._queue, self._queue, self._accept)
            self._thread.start()
        return port

    def drop_unread(self, seconds: float) -> None:
        """End the calls whose clients have left a reply unread for that long."""
        for native, since in self.unsent.items():
            if native is not None and since < time.monotonic() - seconds:
                native.cancel(
                    _CODES["RESOURCE_EXHAUSTED"], "the reply was not read; read it sooner"
                )

    async def stop(self, seconds: float) -> None:
        """Take no more calls, and cancel those that last longer than that."""
        if not self._accepts:
            return
        self._accepts = False
        stopped = asyncio.Event()
        self._native.shutdown(self._queue, lambda _: stopped.set())
        for patience in (seconds, _CANCEL_SECONDS):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stopped.wait(), patience)
            self._native.cancel_all_calls()
        self.is_closed = True
        if stopped.is_set():
            self._queue.shutdown()
            await asyncio.to_thread(self._thread.join)
            self._native.destroy()

    def _poll(self) -> None:
        self.loop.join()
        has_work = False
        while not self._has_shut_down:
            event = None if has_work else self._queue.poll(None)
            has_work = self.loop.borrow(self._turn, event) or bool(self.unwatched)
            del event  # It holds a call, and its message.
        self.loop.borrow(self.loop.call_soon_threadsafe, bool)  # The loop runs what is still due.

    def _turn(self, event: Any) -> None:
        """Take the events that are at hand, so that their requests share a batch. Then work."""
        poll, has_work = self._queue.poll, self.loop.has_work
        end = time.monotonic() + _EVENTS_SECONDS
        while event or time.monotonic() < end:
            event = event or poll(0)
            if event.completion_type != _COMPLETED:
                self._has_shut_down = event.completion_type == _SHUT_DOWN
                break
            event.tag(event)
            event = None
            if not has_work() and not self.unwatched:
                return
        self._work()

    def _work(self) -> None:
        self.loop.run_due(_TURN_SECONDS)
        # While there is more to do, young calls may well be answered by it.
        born_by = time.monotonic() - _UNWATCHED_SECONDS if self.loop.has_work() else math.inf
        while self.unwatched and self.unwatched[0].start < born_by:
            self.unwatched.popleft().watch()

    def _accept(self, event: Any) -> None:
        if self._accepts:
            self._native.request_call(self._queue, self._queue, self._accept)
        if not event.success:
            return
        details = event.call_details
        call = Call(self, event.call, details.deadline, event.invocation_metadata)
        if (handler := self._handlers.get(details.method)) is not None:
            handler(call)
        else:
            call.finish(None, "UNIMPLEMENTED", "there is no such method; reflection lists ours")


class OutgoingCall:
    """One call to another server. With a `payload` it is unary, and otherwise a stream.

    Once it has `ended`, it has its status. A unary call then has its `reply` and `headers` too.
    """

    __slots__ = ("_channel", "_head", "_message", "_native", "_status", "begun", "ended")

    def __init__(
        self,
        channel: "Channel",
        path: str,
        payload: bytes | None,
        seconds: float | None,
        headers: Headers,
    ) -> None:
        self._channel = channel
        self._head = cygrpc.ReceiveInitialMetadataOperation(0)
        self._status = cygrpc.ReceiveStatusOnClientOperation(0)
        self.begun = self.ended = channel.loop.create_future()
        opening = [cygrpc.SendInitialMetadataOperation(headers, 0), self._head]
        if payload is None:
            self.begun = channel.loop.create_future()
            batches = [(opening, self.begun), ([self._status], self.ended)]
        else:
            self._message = cygrpc.ReceiveMessageOperation(0)
            sending = (
                cygrpc.SendMessageOperation(payload, 0),
                cygrpc.SendCloseFromClientOperation(0),
            )
            batches = [([*opening, *sending, self._message, self._status], self.ended)]
        self._native = channel.start(path, seconds, batches)

    @property
    def reply(self) -> bytes | None:
        return cast(bytes | None, self._message.message())

    @property
    def headers(self) -> Headers:
        return cast(Headers, self._head.initial_metadata())

    @property
    def status(self) -> tuple[str, str, Headers]:
        """The name of the call's status code, its details and its trailers."""
        status = self._status
        return _NAMES.get(status.code(), "UNKNOWN"), status.details(), status.trailing_metadata()

    async def read(self) -> bytes | None:
        """A stream's next message, or None at its end."""
        operation = cygrpc.ReceiveMessageOperation(0)
        await self._channel.operate(self._native, operation)
        return cast(bytes | None, operation.message())

    async def write(self, payload: bytes | None) -> None:
        """Send a message on a stream, or else say that there are no more."""
        last = cygrpc.SendCloseFromClientOperation(0)
        operation = last if payload is None else cygrpc.SendMessageOperation(payload, 0)
        await self._channel.operate(self._native, operation)

    def cancel(self) -> None:
        self._native.cancel(_CODES["CANCELLED"], "the caller has left")


class Channel:
    """A gRPC channel to another server. `options` are channel arguments."""

    def __init__(
        self,
        address: str,
        credentials: grpc.ChannelCredentials | None,
        options: Mapping[str, int | str],
    ) -> None:
        self.loop = cast(SharedLoop, asyncio.get_running_loop())
        self._native = cygrpc.Channel(
            address.encode(), _arguments(options), _native_credentials(credentials)
        )
        self._batches = 0  # Those that have started, and not completed.
        self._is_closing = False
        threading.Thread(target=self._poll, name="upstream", daemon=True).start()

    def start(
        self,
        path: str,
        seconds: float | None,
        batches: Sequence[tuple[list[Any], asyncio.Future[None]]],
    ) -> Any:
        """Start a call with these batches of operations. Each has a future for its end."""
        if self._is_closing:
            raise StoppingError
        deadline = None if seconds is None else time.time() + seconds
        try:
            call = self._native.integrated_call(0, path.encode(), None, deadline, "", None, batches)
        except ValueError as error:  # Later versions of grpcio end the call with this status.
            raise UpstreamError("INTERNAL", "Invalid metadata") from error
        self._batches += len(batches)
        return call

    async def operate(self, call: Any, operation: Any) -> None:
        """Do one more operation on a call, unless that has ended."""
        done = self.loop.create_future()
        if not self._is_closing and call.operate([operation], done):
            self._batches += 1
            await done

    async def watch(self, on_change: Callable[[bool], None]) -> None:
        """Keep connecting, for ever. `on_change` is told of each connection, and of its loss."""
        connected = False
        while True:
            state = self._native.check_connectivity_state(True)
            if connected or state == cygrpc.ConnectivityState.ready:
                on_change(connected := state == cygrpc.ConnectivityState.ready)
            await asyncio.to_thread(self._wait_for_change, state)

    async def close(self) -> None:
        """Cancel the channel's calls. Its thread ends with the last call, so one is made first."""
        OutgoingCall(self, "/", b"", 0, ())
        self._is_closing = True
        await asyncio.to_thread(self._native.close, _CODES["CANCELLED"], "the server is stopping")

    def _wait_for_change(self, state: Any) -> None:
        with contextlib.suppress(ValueError):  # It is closed.
            watch = self._native.watch_connectivity_state
            while not watch(state, time.time() + _WATCH_SECONDS).success:
                pass

    def _poll(self) -> None:
        self.loop.join()
        while not self._is_closing or self._batches:
            event = self._native.next_call_event()
            if event.completion_type == _COMPLETED and self.loop.borrow(self._complete, event.tag):
                self.loop.call_soon_threadsafe(bool)  # This thread cannot wait for the rest.
            del event  # It holds a message.

    def _complete(self, done: asyncio.Future[None]) -> None:
        self._batches -= 1
        _resolve(done, None)
        self.loop.run_due(_TURN_SECONDS)


def _arguments(options: Mapping[str, int | str]) -> tuple[tuple[bytes, int | str], ...]:
    return tuple((key.encode(), value) for key, value in options.items())


def _native_credentials(credentials: object) -> Any:
    return None if credentials is None else vars(credentials)["_credentials"]


def _resolve(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)
