"""The transport alone, with grpcio's own clients. It runs on each version of grpcio we admit."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from guard.errors import UnknownModelError, UpstreamError
from guard.server.core import event_loop
from guard.server.grpc.calls import streaming, unary
from guard.server.grpc.transport import Channel, OutgoingCall, Server

LARGE = bytes(3 << 20)
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0)]


@asynccontextmanager
async def serving(handler):
    server = Server({"/s/m": handler}, {})
    port = server.start("127.0.0.1:0", None)
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", SMALL_WINDOW) as channel:
            yield server, channel
    finally:
        await server.stop(0)


def run(scenario):
    return event_loop.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("payload", [b"", b"hello", LARGE], ids=len)
def test_a_call_carries_its_message_headers_deadline_and_trailers(payload):
    async def echo(message, call):
        call.headers = [("seen", dict(call.metadata)["own"])]
        call.trailers = [("left-bin", bytes([round(call.seconds_left() / 100)]))]
        return message

    async def scenario():
        async with serving(unary(echo)) as (_, channel):
            options = {"timeout": 900, "compression": grpc.Compression.Gzip}
            call = channel.unary_unary("/s/m")(payload, metadata=[("own", "7")], **options)
            assert await call == payload
            assert (await call.initial_metadata())["seen"] == "7"
            assert (await call.trailing_metadata())["left-bin"] == bytes([9])

    run(scenario)


@pytest.mark.parametrize(
    ("path", "message", "code", "details"),
    [
        ("/s/m", b"", "NOT_FOUND", "no such modèle"),
        ("/s/m", None, "CANCELLED", "got none"),
        ("/s/other", b"", "UNIMPLEMENTED", "no such method"),
    ],
)
def test_a_failure_is_a_status(path, message, code, details):
    async def fail(*_):
        raise UnknownModelError("no such modèle")

    async def scenario():
        async with serving(unary(fail)) as (_, channel):
            empty = message is None
            call = channel.stream_unary(path)([]) if empty else channel.unary_unary(path)(message)
            return (await call.code()).name, await call.details()

    status = run(scenario)
    assert status[0] == code
    assert details in status[1]


@pytest.mark.parametrize("how", ["cancel", "deadline", "close", "stop"])
def test_the_work_of_a_call_that_is_given_up_is_cancelled(how):
    async def scenario():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def wait(*_):
            started.set()
            try:
                await asyncio.sleep(600)
            finally:
                cancelled.set()

        async with serving(unary(wait)) as (server, channel):
            await channel.channel_ready()
            call = channel.unary_unary("/s/m")(b"", timeout=1 if how == "deadline" else None)
            await started.wait()
            if how == "cancel":
                call.cancel()
            elif how != "deadline":
                await (channel.close() if how == "close" else server.stop(0))
            await cancelled.wait()
            return await call.code()

    assert run(scenario) != grpc.StatusCode.OK


def test_a_stream_waits_for_its_reader_and_is_dropped_if_it_never_reads():
    async def scenario():
        written, ended = [], asyncio.Event()

        async def flood(call):
            try:
                while len(written) < 100:
                    written.append(await call.write(LARGE))
            finally:
                ended.set()

        async with serving(streaming(flood)) as (server, channel):
            call = channel.unary_stream("/s/m")(b"")
            assert await call.read() == LARGE
            await asyncio.sleep(0.3)
            server.drop_unread(60)
            await asyncio.sleep(0.1)
            assert not ended.is_set()
            server.drop_unread(0)
            await ended.wait()
            return len(written)

    assert run(scenario) < 10


def test_stopping_waits_for_a_call_in_flight():
    async def scenario():
        started = asyncio.Event()

        async def slow(message, _):
            started.set()
            return await asyncio.sleep(0.3, message)

        async with serving(unary(slow)) as (server, channel):
            call = channel.unary_unary("/s/m")(b"late")
            await started.wait()
            await server.stop(30)
            return await call

    assert run(scenario) == b"late"


@asynccontextmanager
async def calling(kind, method):
    """Our channel, to grpcio's own server."""
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("s", {"m": kind(method)})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    channel = Channel(f"127.0.0.1:{port}", None, {})
    try:
        yield server, channel
    finally:
        await channel.close()
        await server.stop(0)


def test_an_outgoing_call_carries_its_message_headers_deadline_and_status():
    async def echo(message, context):
        await context.send_initial_metadata([("seen", dict(context.invocation_metadata())["own"])])
        context.set_trailing_metadata([("left", str(round(context.time_remaining() / 100)))])
        return message or await context.abort(grpc.StatusCode.NOT_FOUND, "vidé")

    async def scenario():
        async with calling(grpc.unary_unary_rpc_method_handler, echo) as (_, channel):
            calls = [
                OutgoingCall(channel, "/s/m", each, 900, [("own", "7")]) for each in (LARGE, b"")
            ]
            await asyncio.gather(*(each.ended for each in calls))
            try:
                await (invalid := OutgoingCall(channel, "/s/m", b"", None, [("a b", "7")])).ended
                code = invalid.status[0]
            except UpstreamError as error:
                code = error.code
            assert code == "INTERNAL"
            return calls

    answered, failed = run(scenario)
    assert (answered.reply, dict(answered.headers)["seen"]) == (LARGE, "7")
    assert answered.status[0] == "OK"
    assert dict(answered.status[2])["left"] == "9"
    assert (failed.reply, failed.status[:2]) == (None, ("NOT_FOUND", "vidé"))


def test_an_outgoing_stream_goes_both_ways():
    async def twice(messages, _):
        async for message in messages:
            yield message * 2

    async def scenario():
        async with calling(grpc.stream_stream_rpc_method_handler, twice) as (_, channel):
            call, replies = OutgoingCall(channel, "/s/m", None, None, ()), []
            for message in (b"a", b"b", None):
                await call.write(message)
                replies.append(await call.read())
            await call.ended
            return replies, call.status[0], await call.read()

    assert run(scenario) == ([b"aa", b"bb", None], "OK", None)


def test_a_channel_tells_of_its_connection_and_closing_cancels_its_calls():
    async def scenario():
        changes, started = asyncio.Queue(), asyncio.Event()

        async def wait(*_):
            started.set()
            await asyncio.sleep(600)

        async with calling(grpc.unary_unary_rpc_method_handler, wait) as (server, channel):
            watching = asyncio.create_task(channel.watch(changes.put_nowait))
            assert await changes.get() is True
            await server.stop(0)
            assert await changes.get() is False
            watching.cancel()
        async with calling(grpc.unary_unary_rpc_method_handler, wait) as (_, channel):
            call = OutgoingCall(channel, "/s/m", b"", None, ())
            await started.wait()
        await call.ended
        return call.status[0]

    assert run(scenario) == "CANCELLED"
