"""A gRPC server on a completion queue, whose thread runs the event loop for the calls it receives.

grpcio's public servers change threads several times for each call, which takes more CPU than a
small model does. This is the only file that uses grpcio's private binding, `cygrpc`, and that is
why pyproject.toml admits only the versions of grpcio that have been tested.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeAlias, cast

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from guard.protocol.values import Headers
from guard.server.core.event_loop import SharedLoop

Handler: TypeAlias = Callable[["Call"], None]

_CODES = {code.name: code.value[0] for code in grpc.StatusCode}
_COMPLETED = cygrpc.CompletionType.operation_complete
_SHUT_DOWN = cygrpc.CompletionType.queue_shutdown
_STARTED = cygrpc.CallError.ok
_LONGEST_DEADLINE = 1e8  # In seconds. A call without one has the latest time that gRPC can hold.
_CALLS_AWAITED = 32  # Others wait inside gRPC, until one of these has come.
# Events are taken until there are none, so that their requests share a batch. Then the callbacks
# run. Neither may keep the other waiting for more than this.
_MOST_EVENTS = 512
_TURN_SECONDS = 0.002
_CANCEL_SECONDS = 2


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

    @property
    def has_ended(self) -> bool:
        return self._native is None

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the call's work as a task, which is cancelled if the client leaves or is late."""
        self._task = self._server.loop.create_task(work)
        self._server.unwatched.append(self)

    def receive(self, then: Callable[["Call", bytes | None], None]) -> None:
        """Read the next message. There is none if the client has sent its last, or has left."""
        operation = cygrpc.ReceiveMessageOperation(0)
        self._start([operation], lambda _: then(self, operation.message()))

    async def read(self) -> bytes | None:
        received: asyncio.Future[bytes | None] = self._server.loop.create_future()
        self.receive(lambda _, payload: _settle(received, payload))
        return await received

    async def write(self, payload: bytes | None) -> None:
        """Send a message, or else only the headers. It returns once the client has made room."""
        sent: asyncio.Future[None] = self._server.loop.create_future()
        self._send(self._opening(payload), partial(_settle, sent, None))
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
    """`handlers` are by path, such as /package.Service/Method. `options` are channel arguments."""

    def __init__(self, handlers: Mapping[str, Handler], options: Mapping[str, int]) -> None:
        self.loop = cast(SharedLoop, asyncio.get_running_loop())
        self.unwatched: list[Call] = []
        self.unsent: dict[Any, float] = {}  # Since when each call's client has not taken a reply.
        self.is_closed = False
        self._handlers = {path.encode(): handler for path, handler in handlers.items()}
        self._accepts = True
        self._queue = cygrpc.CompletionQueue()
        self._native = cygrpc.Server(tuple((k.encode(), v) for k, v in options.items()), False)
        self._native.register_completion_queue(self._queue)
        self._thread = threading.Thread(target=self._poll, name="grpc", daemon=True)

    def start(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """The port that it took, or 0 if it could take none."""
        secrets = None if credentials is None else vars(credentials)["_credentials"]
        port: int = self._native.add_http2_port(address.encode(), secrets)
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
        borrow, poll = self.loop.borrow, self._queue.poll
        has_work, taken = False, 0
        while (event := poll(0 if has_work else None)).completion_type != _SHUT_DOWN:
            if event.completion_type == _COMPLETED:
                has_work = borrow(event.tag, event) or bool(self.unwatched)
                taken += has_work
            if event.completion_type != _COMPLETED or taken >= _MOST_EVENTS:
                has_work, taken = borrow(self._work, _TURN_SECONDS), 0
            del event  # It holds a call, and its message.
        borrow(self.loop.call_soon_threadsafe, bool)  # The loop runs what is still due.

    def _work(self, seconds: float) -> None:
        self.loop.run_due(seconds)
        for call in self.unwatched:
            call.watch()
        self.unwatched.clear()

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


def _settle(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)
