"""A sidecar whose upstream hangs, fails, dies, restarts and changes its version."""

import itertools
import json
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferResult

from guard import Guard
from support.graphs import random_rows
from support.rest import INFER, REST, MockRestUpstream, outputs_of, send, v2_body
from support.running import eventually, free_port, serving
from support.wire import SERVICE, MockUpstream, call, infer, infer_request

pytestmark = pytest.mark.slow

X = random_rows(8, seed=4)
STATUSES = {429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE", 504: "DEADLINE_EXCEEDED"}
STATUSES[502] = "CANCELLED"  # A gRPC upstream may give that to a call that arrives as it dies.


@contextmanager
def in_front(linear, *flags, upstream=None, **options):
    upstream = upstream or MockUpstream(linear.logits)
    with (
        upstream.listening(),
        serving(linear.bundle, "--upstream", upstream.address, *flags, **options) as sidecar,
    ):
        yield upstream, sidecar


def uncovered(sidecar, **fields):
    reply = infer(sidecar.grpc, X, outputs=["guard_uncovered"], **fields)
    return bool(reply.as_numpy("guard_uncovered").all())


@pytest.mark.parametrize("kind", [MockUpstream, MockRestUpstream])
def test_every_request_gets_one_true_outcome_and_service_returns_with_the_upstream(linear, kind):
    rng, port = np.random.default_rng(0), free_port()
    usual = Guard.load(linear.bundle).predict(X).brittle.tolist()
    upstream, working, stop = kind(linear.logits), threading.Event(), threading.Event()
    upstream.versions["2"] = lambda x: 2 * linear.logits(x)
    upstream.before_reply = lambda *_: working.wait(30) and None
    working.set()
    sent = []  # When each request began, and how it ended.

    def ask(over_rest):
        if over_rest:
            status, document = send(
                sidecar.http, INFER, v2_body(X, parameters={"timeout": 400_000})
            )
            return outputs_of(document).get if status == 200 else STATUSES[status]
        try:
            return InferResult(call(sidecar.grpc, infer_request(X), timeout=0.4)).as_numpy
        except grpc.RpcError as error:
            return error.code().name

    def caller(over_rest):
        while not stop.wait(0.02):
            start, outcome = time.monotonic(), ask(over_rest)
            if not isinstance(outcome, str):
                y, flags = outcome("y"), outcome("guard_brittle").tolist()
                is_calibrated = np.allclose(y, linear.logits(X), atol=1e-4)
                assert all(flags) or (is_calibrated and flags == usual)
                outcome = "scored" if flags == usual else "uncovered"
            sent.append((start, outcome))

    with ExitStack() as stack, ExitStack() as listening, ThreadPoolExecutor(4) as pool:
        listening.enter_context(upstream.listening(port))
        sidecar = stack.enter_context(serving(linear.bundle, *REST, "--upstream", upstream.address))
        callers = [pool.submit(caller, number % 2) for number in range(4)]
        try:
            for fault in rng.permutation(["hang", "die", "new version", "hang and die"]):
                if "hang" in fault:
                    working.clear()
                if fault == "new version":
                    upstream.routed_to = lambda _: "2"
                time.sleep(rng.uniform(0.5, 0.8))
                if "die" in fault:
                    listening.close()
                    working.set()
                    time.sleep(rng.uniform(0.7, 1.2))
                    listening.enter_context(upstream.listening(port))
                working.set()
                upstream.routed_to = lambda _: None
                back = time.monotonic()
                eventually(lambda t=back: [o for s, o in sent if s > t][-8:] == ["scored"] * 8)
                assert max(s for s, o in [(back, ""), *sent] if o != "scored") < back + 2, fault
        finally:
            stop.set()
            working.set()
        for each in callers:
            each.result()

        outcomes = Counter(outcome for _, outcome in sent)
        assert {"uncovered", "UNAVAILABLE", "DEADLINE_EXCEEDED"} < outcomes.keys()
        assert outcomes.keys() <= {"scored", "uncovered", *STATUSES.values()}
        eventually(lambda: sidecar.metric("guard_requests_total") == len(sent))
        counted = {
            c: sidecar.metric("guard_requests_total", code=c) for c in ("OK", *STATUSES.values())
        }
        assert sum(counted.values()) == len(sent)
        assert sidecar.metric("guard_predictions_total") == len(X) * counted["OK"]
        # A reply can be on its way as its caller's deadline passes.
        answered = outcomes["scored"] + outcomes["uncovered"]
        assert answered <= counted["OK"] <= answered + outcomes["DEADLINE_EXCEEDED"]
        assert counted["DEADLINE_EXCEEDED"] >= outcomes["DEADLINE_EXCEEDED"] / 2


def test_a_request_that_is_never_answered_does_not_outlast_a_stall(linear):
    working, ended = threading.Event(), threading.Event()
    with in_front(linear) as (upstream, sidecar), grpc.insecure_channel(sidecar.grpc) as channel:
        method = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        payload = infer_request(X).SerializeToString()
        method(payload, timeout=5)
        upstream.before_reply = lambda r, _: (ended if r.id == "stuck" else working).wait(30)
        stuck = method.future(infer_request(X, id="stuck").SerializeToString())
        stalled = []
        for _ in range(10):
            stalled.append(method.future(payload, timeout=0.5))
            time.sleep(0.2)
        assert {each.code().name for each in stalled} <= {"DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
        working.set()
        for _ in range(30):
            method(payload, timeout=0.5)
        assert sidecar.metric("guard_requests_total", code="CANCELLED") == 0
        assert not stuck.done()
        ended.set()


@pytest.mark.parametrize("canary_is_the_same", [True, False])
def test_a_canary_is_uncovered_unless_it_passes_its_own_probes(linear, canary_is_the_same):
    """The router ignores the version that a request names, as a service mesh does."""
    turns = itertools.cycle("112")
    with in_front(linear) as (upstream, sidecar):
        upstream.versions["2"] = lambda x: linear.logits(x) * (1 if canary_is_the_same else 2)
        upstream.routed_to = lambda _: next(turns)
        found = set()
        for _ in range(12):
            reply = call(sidecar.grpc, infer_request(X, outputs=["guard_uncovered"]))
            found.add((reply.model_version, InferResult(reply).as_numpy("guard_uncovered").all()))
    assert found == {("1", False), ("2", not canary_is_the_same)}


def test_a_probe_that_fails_undoes_no_pass_and_is_soon_sent_again(linear):
    failures = []

    def flaky(request, context):
        if request.id == "guard-probe" and (not request.raw_input_contents or len(failures) < most):
            failures.append(1)
            context.abort(grpc.StatusCode.INTERNAL, "not now")

    upstream, most = MockUpstream(linear.logits), 6
    upstream.before_reply = flaky
    with in_front(linear, "--probe-seconds=1e5", upstream=upstream) as (_, sidecar):
        eventually(lambda: not uncovered(sidecar) and not sidecar.metric("guard_calibration_stale"))
    most = 0
    with in_front(linear, "--probe-seconds=0.05", upstream=upstream) as (_, sidecar):
        most = len(failures) + 20
        while len(failures) < most:
            assert not uncovered(sidecar)
            assert not sidecar.metric("guard_calibration_stale")


def test_lower_precision_is_named_with_the_tolerance_that_passes(linear):
    def in_bfloat16(x):
        return (linear.logits(x).view(np.uint32) & 0xFFFF0000).view(np.float32)

    upstream = MockUpstream(in_bfloat16)
    with in_front(linear, upstream=upstream, stderr=subprocess.PIPE) as (_, sidecar):
        assert uncovered(sidecar)
        sidecar.process.terminate()
        (cause,) = (
            e["cause"] for e in map(json.loads, sidecar.process.stderr) if e["level"] == "error"
        )
    assert "lower precision" in cause
    assert "no longer guaranteed" in cause
    tolerance = cause.split("--probe-tolerance ")[2].split()[0]
    with in_front(linear, "--probe-tolerance", tolerance, upstream=upstream) as (_, sidecar):
        assert not uncovered(sidecar)
