"""The queue and its limits, with a model that waits until it is let go."""

import asyncio
import json
import threading
import time
import weakref
from contextlib import AsyncExitStack, asynccontextmanager
from unittest import mock

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from guard import Client, Guard, GuardError
from guard.bundle.folder import read_bundle
from guard.predictor import Predictor
from guard.server.core import batching, event_loop
from guard.server.core.batching import Batcher
from guard.server.lifecycle import running
from guard.server.logs import JsonFormatter
from guard.server.settings import Settings
from support.graphs import random_rows
from support.rest import INFER, send, v2_body
from support.wire import SERVICE, infer, infer_request, stream


@pytest.fixture(autouse=True)
def always_on_the_thread(monkeypatch):
    """A gate on the event loop could never be opened."""
    monkeypatch.setattr(batching, "INLINE_SECONDS", 0)


class Gate:
    """Holds up the calls to `function` until it is opened, and notes their sizes."""

    def __init__(self, function):
        self.function, self.sizes = function, []
        self.entered, self.opened = threading.Event(), threading.Event()

    def __call__(self, batch):
        self.sizes.append(len(batch))
        self.entered.set()
        assert self.opened.wait(30)
        return self.function(batch)

    async def reached(self):
        assert await asyncio.to_thread(self.entered.wait, 30)


def double_unless_negative(batch):
    if (batch < 0).any():
        raise RuntimeError("a secret of ours")
    return 2 * batch


async def queue_behind_one(batches, cancel=None):
    gate = Gate(double_unless_negative)
    batcher = Batcher(gate, lambda _: None)
    first = batcher.submit(np.array([0]))
    await gate.reached()
    tasks = [batcher.submit(np.array(batch)) for batch in batches]
    await asyncio.sleep(0)
    if cancel is not None:
        tasks[cancel].cancel()
    gate.opened.set()
    await batcher.close()
    await first
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return gate.sizes, [
        result[0][result[1] :][: len(batch)].tolist() if isinstance(result, tuple) else type(result)
        for batch, result in zip(batches, results, strict=True)
    ]


def test_queued_requests_run_as_one_batch():
    sizes, results = event_loop.run(queue_behind_one([[1], [2, 3, 4], [5, 6]]))
    assert (sizes, results) == ([1, 6], [[2], [4, 6, 8], [10, 12]])


def test_a_request_that_breaks_the_model_fails_alone():
    _, results = event_loop.run(queue_behind_one([[1], [-1], [2]]))
    assert results == [[2], RuntimeError, [4]]


def test_a_cancelled_request_is_not_run():
    sizes, results = event_loop.run(queue_behind_one([[1], [2, 3], [4]], cancel=1))
    assert (sizes, results) == ([1, 2], [[2], asyncio.CancelledError, [8]])


def test_a_quick_batch_runs_on_the_event_loop_and_a_slow_one_does_not(monkeypatch):
    async def threads():
        batcher = Batcher(lambda _: threading.current_thread(), lambda _: None)
        return [(await batcher.submit(np.zeros(1)))[0] is threading.main_thread() for _ in "123"]

    assert event_loop.run(threads()) == [False, False, False]
    monkeypatch.setattr(batching, "INLINE_SECONDS", 100)
    assert event_loop.run(threads()) == [False, True, True]


def test_a_model_that_is_slow_however_few_its_rows_never_runs_on_the_event_loop(monkeypatch):
    monkeypatch.setattr(batching, "INLINE_SECONDS", 0.02)

    async def threads():
        batcher = Batcher(lambda _: time.sleep(0.04) or threading.current_thread(), lambda _: None)
        return [(await batcher.submit(np.zeros(rows)))[0] for rows in (200, 1)]

    assert threading.main_thread() not in event_loop.run(threads())


def test_a_quick_models_backlog_runs_on_the_event_loop_in_short_batches(monkeypatch):
    monkeypatch.setattr(batching, "INLINE_SECONDS", 0.1)

    def run(batch):
        time.sleep(len(batch) / 1000)
        return len(batch), threading.current_thread()

    async def batches():
        seen = []
        batcher = Batcher(run, seen.append)
        await batcher.submit(np.zeros(20))

        async def request():
            await batcher.submit(np.zeros(1))

        await asyncio.gather(*(request() for _ in range(300)))
        return zip(*seen[1:], strict=True)

    sizes, threads = event_loop.run(batches())
    assert sum(sizes) == 300
    assert 1 < max(sizes) <= 100
    assert set(threads) == {threading.main_thread()}


@asynccontextmanager
async def gated_server(bundle, function=None, max_in_flight=1):
    settings = Settings(port=0, http_port=0, metrics_port=0, max_in_flight=max_in_flight)
    async with AsyncExitStack() as patches, running({"linear": bundle}, settings) as (addresses, _):
        gate = Gate(function or Predictor(read_bundle(bundle)).estimate)
        gate.http = addresses.http
        patches.enter_context(mock.patch.object(Predictor, "estimate", gate))
        gate.submit = patches.enter_context(
            mock.patch.object(Batcher, "submit", autospec=True, side_effect=Batcher.submit)
        )
        yield gate, addresses.grpc


def predict(address):
    def call():
        with Client(address) as client:
            return client.predict(random_rows(2))

    return asyncio.create_task(asyncio.to_thread(call))


def test_a_full_server_refuses_work_but_answers_health_checks(linear):
    async def scenario():
        async with gated_server(linear.bundle) as (gate, address):
            accepted = predict(address)
            await gate.reached()
            with pytest.raises(GuardError, match="RESOURCE_EXHAUSTED"):
                await predict(address)
            refused = await asyncio.to_thread(send, gate.http, INFER, v2_body(random_rows(1)))
            assert refused[0] == 429
            async with grpc.aio.insecure_channel(address) as channel:
                reply = await health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest()
                )
            assert reply.status == reply.SERVING
            gate.opened.set()
            assert len(await accepted) == len(await predict(address)) == 2

    event_loop.run(scenario())


def test_stopping_answers_what_was_accepted(linear):
    async def scenario():
        async with gated_server(linear.bundle) as (gate, address):
            accepted = predict(address)
            await gate.reached()
            asyncio.get_running_loop().call_later(0.3, gate.opened.set)
        assert len(await accepted) == 2

    event_loop.run(scenario())


def test_our_own_exception_is_logged_and_not_sent(linear, caplog):
    async def scenario():
        async with gated_server(linear.bundle, double_unless_negative) as (gate, address):
            gate.opened.set()
            await predict(address)

    with pytest.raises(GuardError, match="INTERNAL") as failure:
        event_loop.run(scenario())
    assert "secret" not in str(failure.value)
    (line,) = (JsonFormatter().format(r) for r in caplog.records if r.levelname == "ERROR")
    assert "secret" not in line  # It could quote the input.
    assert json.loads(line)["exception"] == "RuntimeError"
    assert "double_unless_negative" in json.loads(line)["stack"][-1]


def test_requests_from_several_streams_share_a_batch(linear):
    async def scenario():
        async with gated_server(linear.bundle, max_in_flight=9) as (gate, address):
            first = predict(address)
            await gate.reached()
            streams = [
                asyncio.to_thread(stream, address, [infer_request(random_rows(n))])
                for n in (1, 3, 2)
            ]
            replies = asyncio.gather(*streams)
            while gate.submit.call_count < 1 + 3:
                await asyncio.sleep(0.01)
            gate.opened.set()
            await first
            return gate.sizes, [list(r[0].infer_response.outputs[0].shape) for r in await replies]

    assert event_loop.run(scenario()) == ([2, 6], [[1, 5], [3, 5], [2, 5]])


def test_a_cancelled_request_gives_up_its_place_at_once():
    async def scenario():
        gate = Gate(double_unless_negative)
        batcher = Batcher(gate, lambda _: None)
        batcher.submit(np.array([0]))
        await gate.reached()
        rows = np.array([1])
        batcher.submit(rows).cancel()
        held = weakref.ref(rows)
        del rows
        gate.opened.set()
        return held()

    assert event_loop.run(scenario()) is None


def test_a_large_request_runs_in_chunks_and_stops_when_its_caller_leaves(linear):
    x = random_rows(4000)
    x[3999, 0] = 3e38  # Its logits overflow, so only the last chunk has reasons.
    expected = Guard.load(linear.bundle).predict(x)

    async def scenario():
        async with gated_server(linear.bundle) as (gate, address):
            gate.opened.set()
            with Client(address) as client:
                whole = await asyncio.to_thread(client.predict, x)
            quick = gate.function
            gate.function = lambda batch: time.sleep(len(batch) / 100) or quick(batch)
            await predict(address)
            gate.sizes.clear()
            with (
                Client(address, timeout=0.4) as client,
                pytest.raises(GuardError, match="DEADLINE"),
            ):
                await asyncio.to_thread(client.predict, x)
        return whole, gate.sizes

    whole, sizes = event_loop.run(scenario())
    assert whole.brittle.tolist() == expected.brittle.tolist()
    assert whole.uncovered.nonzero()[0].tolist() == [3999]
    np.testing.assert_array_equal(whole.outputs["y"], expected.outputs["y"])
    assert 0 < sum(sizes) < 200


def test_requests_over_rest_and_grpc_share_a_batch(linear):
    async def scenario():
        async with gated_server(linear.bundle, max_in_flight=9) as (gate, address):
            first = predict(address)
            await gate.reached()
            over_rest = asyncio.to_thread(send, gate.http, INFER, v2_body(random_rows(3)))
            others = asyncio.gather(predict(address), over_rest)
            while gate.submit.call_count < 1 + 2:
                await asyncio.sleep(0.01)
            gate.opened.set()
            await asyncio.gather(first, others)
            return gate.sizes

    assert event_loop.run(scenario()) == [2, 5]


def test_a_call_that_cannot_afford_the_queue_is_refused_before_its_message_comes(linear):
    never = threading.Event()

    def call_without_a_message(address):
        with grpc.insecure_channel(address) as channel:
            method = channel.stream_unary(f"/{SERVICE}/ModelInfer")
            try:
                return method.future(iter(never.wait, True), timeout=2).code().name
            finally:
                never.set()

    async def scenario():
        async with gated_server(linear.bundle, max_in_flight=99) as (gate, address):
            first = predict(address)
            await gate.reached()
            await asyncio.sleep(0.5)
            gate.opened.set()
            await first
            gate.opened.clear()
            queued = asyncio.create_task(asyncio.to_thread(infer, address, random_rows(200)))
            while gate.submit.call_count < 2:
                await asyncio.sleep(0.01)
            code = await asyncio.to_thread(call_without_a_message, address)
            gate.opened.set()
            await queued
            return code

    assert event_loop.run(scenario()) == "RESOURCE_EXHAUSTED"
