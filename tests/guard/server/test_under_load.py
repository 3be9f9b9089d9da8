"""Reloading and stopping, while callers keep sending."""

import asyncio
import gc
import json
import shutil
import signal
import subprocess
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb

from guard.bundle.folder import read_bundle
from guard.predictor import Predictor
from guard.server.core import event_loop
from guard.server.lifecycle import running
from guard.server.settings import Settings
from support.bundles import save_bundle
from support.graphs import random_rows
from support.running import eventually, fetch, serving
from support.wire import SERVICE, MockUpstream, infer, infer_request

pytestmark = pytest.mark.slow

PAYLOAD = infer_request(random_rows(1)).SerializeToString()
MOST_CALLS = 50_000


@contextmanager
def load(address):
    """Four unary callers and two streams, until they fail or the block ends. Counts outcomes."""
    stop, lock, outcomes = threading.Event(), threading.Lock(), Counter()

    def payloads():
        yield from (PAYLOAD for _ in range(MOST_CALLS) if not stop.is_set())

    def caller(streaming):
        with grpc.insecure_channel(address) as channel:
            if streaming:
                replies = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(
                    payloads(), timeout=120
                )
                errors = (pb.ModelStreamInferResponse.FromString(r).error_message for r in replies)
            else:
                method = channel.unary_unary(f"/{SERVICE}/ModelInfer")
                errors = (method(payload, timeout=120) and "" for payload in payloads())
            try:
                for error in errors:
                    with lock:
                        outcomes[error.split(":")[0] or "OK"] += 1
            except grpc.RpcError as error:
                with lock:
                    outcomes[error.code().name] += 1

    with ThreadPoolExecutor(6) as pool:
        callers = [pool.submit(caller, number < 2) for number in range(6)]
        try:
            eventually(lambda: outcomes["OK"] > 200)
            yield outcomes
        finally:
            stop.set()
    for each in callers:
        each.result()


@pytest.fixture(params=["embedded", "sidecar"])
def mode(request, linear):
    sidecar = request.param == "sidecar"
    with MockUpstream(linear.logits).listening() if sidecar else nullcontext() as upstream:
        yield ["--upstream", upstream.address] if sidecar else []


@pytest.fixture
def bundle(linear, tmp_path):
    return shutil.copytree(linear.bundle, tmp_path / "linear")


def test_reloads_lose_no_request_and_a_bad_bundle_leaves_the_old_one(bundle, mode):
    def reloaded(outcome, times):
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.metric("guard_reloads_total", outcome=outcome) == times)

    old_id = read_bundle(bundle).manifest.calibration_id
    with serving(bundle, *mode, stderr=subprocess.PIPE) as server:
        with load(server.grpc) as outcomes:
            for times in (1, 2, 3):
                new_id = save_bundle(read_bundle(bundle), bundle, threshold=1e6 * times)
                reloaded("loaded", times)
            (bundle / "model.onnx").write_bytes(b"other weights")
            reloaded("refused", 1)
        assert outcomes == {"OK": server.metric("guard_predictions_total")}
        assert infer(server.grpc, random_rows(99)).as_numpy("guard_brittle").all()
        assert server.metric("guard_calibration_info", calibration_id=new_id) == 1
        assert old_id not in fetch(f"http://{server.metrics}/metrics")
        server.process.terminate()
        (error,) = (e for e in map(json.loads, server.process.stderr) if e["level"] == "error")
        assert "hash differs" in error["cause"]


def test_watch_follows_a_link_to_a_new_bundle(bundle, tmp_path):
    (link := tmp_path / "current").symlink_to(bundle)
    new_id = save_bundle(read_bundle(bundle), newer := tmp_path / "newer", seed=5)
    with serving(link, "--watch") as server:
        (tmp_path / "next").symlink_to(newer)
        (tmp_path / "next").replace(link)
        eventually(lambda: server.metric("guard_reloads_total", outcome="loaded") == 1)
        assert server.metric("guard_calibration_info", calibration_id=new_id, model="current") == 1


def test_sigterm_answers_every_request_that_it_took(bundle, mode):
    with serving(bundle, *mode, stderr=subprocess.PIPE) as server:
        with load(server.grpc) as outcomes:
            server.process.terminate()
            assert server.process.wait(60) == 0
        last = json.loads(server.process.stderr.readlines()[-1])
    assert outcomes.keys() == {"OK", "UNAVAILABLE"}
    assert outcomes["OK"] == last["answered"]


def test_a_draining_server_is_not_ready_but_still_serves(bundle):
    with serving(bundle, "--drain-seconds", 600) as server:
        try:
            assert server.http_status("/readyz") == 200
            server.process.terminate()
            eventually(lambda: server.http_status("/readyz") == 503)
            assert server.http_status("/livez") == 200
            assert infer(server.grpc, random_rows(2)).as_numpy("y").shape == (2, 5)
        finally:
            server.process.kill()


def test_a_reload_frees_the_old_model_without_a_collection(bundle, monkeypatch):
    loaded = []

    def watched(*arguments):
        loaded.append(weakref.ref(predictor := Predictor(*arguments)))
        return predictor

    monkeypatch.setattr("guard.server.core.models.Predictor", watched)

    async def scenario():
        async with running({"linear": bundle}, Settings(port=0, metrics_port=0)) as (_, models):
            await models.reload()
            await asyncio.sleep(0.1)
            return [each() is not None for each in loaded]

    gc.disable()
    try:
        assert event_loop.run(scenario()) == [False, True]
    finally:
        gc.enable()
