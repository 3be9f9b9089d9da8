"""Bursts, large requests, idle connections and signals, on a real server process."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import grpc
import numpy as np
import pytest

from guard.bundle.folder import read_bundle
from guard.server.core.memory import container_limit
from support.bundles import save_bundle
from support.graphs import random_rows
from support.outside import program
from support.rest import INFER, REST, send, v2_body
from support.running import FREE_PORTS, GUARD, eventually, run, serving
from support.wire import SERVICE, MockUpstream, infer_request

pytestmark = pytest.mark.slow

ONE_ROW = infer_request(random_rows(1)).SerializeToString()


def test_a_burst_under_the_limit_is_answered_whole(server):
    before = server.metric("guard_requests_total", code="OK")
    with grpc.insecure_channel(server.grpc) as channel:
        method = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        method(ONE_ROW)
        server.process.send_signal(signal.SIGSTOP)  # So that they all arrive at once.
        try:
            calls = [method.future(ONE_ROW) for _ in range(4000)]
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert Counter(each.code().name for each in calls) == {"OK": 4000}
    assert server.metric("guard_requests_total", code="OK") == before + 4001


def test_calls_that_never_send_their_request_do_not_shut_others_out(linear):
    done = threading.Event()
    with (
        serving(linear.bundle, "--max-memory-mb", 300) as server,
        grpc.insecure_channel(server.grpc) as channel,
    ):
        silent = channel.stream_unary(f"/{SERVICE}/ModelInfer")
        stalled = [silent.future(iter(done.wait, True)) for _ in range(20)]
        try:
            for _ in range(50):
                assert channel.unary_unary(f"/{SERVICE}/ModelInfer")(ONE_ROW, timeout=10)
            assert not any(each.done() for each in stalled)
        finally:
            done.set()


def test_large_requests_wait_or_are_refused_and_their_memory_comes_back(linear):
    """benchmarks/serving_memory.py measures the peak."""
    large = infer_request(random_rows(60_000), "other").SerializeToString()
    with (
        MockUpstream(lambda x: time.sleep(0.2) or x[:1]).listening() as upstream,
        serving(
            linear.bundle, *REST, "--upstream", upstream.address, "--max-memory-mb", 220
        ) as server,
        grpc.insecure_channel(server.grpc) as channel,
    ):
        method = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        calls = [method.future(large) for _ in range(60)]
        assert {each.code().name for each in calls} == {"OK", "RESOURCE_EXHAUSTED"}
        eventually(lambda: server.metric("guard_requests_total") == 60)
        assert method(large)

        body = (
            b" " * (3 << 20)
            + b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}'
        )
        with ThreadPoolExecutor(12) as pool:
            waited = pool.map(
                lambda _: send(server.http, "/v2/models/other/infer", body), range(12)
            )
            assert {status for status, _ in waited} == {200}
        status, document = send(server.http, INFER, b'{"inputs": [' + b"0," * (20 << 20) + b"0]}")
        assert (status, "--max-memory-mb" in document["error"]) == (413, True)


def test_replies_that_nobody_reads_hold_their_memory_until_their_callers_leave(linear):
    """The upstream turns one row into 8 MB."""
    path, body = "/v2/models/other/infer", json.dumps(v2_body(np.full((1, 12), 99)))
    large = np.zeros((1, 2_000_000), np.float32)
    with (
        MockUpstream(
            lambda x: large if (x == 99).all() else linear.logits(x)
        ).listening() as upstream,
        serving(
            linear.bundle, *REST, "--upstream", upstream.address, "--max-memory-mb", 220
        ) as server,
    ):

        def start_reading(stack):
            caller = stack.enter_context(closing(HTTPConnection(server.http, timeout=30)))
            caller.request("POST", path, body)
            return stack.enter_context(caller.getresponse()).status

        def is_answered():
            with ExitStack() as stack:
                return start_reading(stack) == 200

        with ExitStack() as stack:
            assert start_reading(stack) == 200
            assert any(start_reading(stack) == 429 for _ in range(20))
        eventually(is_answered)


def test_idle_rest_connections_make_way_for_callers_oldest_first(linear):
    few = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (400, 400))
    with serving(linear.bundle, *REST, preexec_fn=few) as server, ExitStack() as stack:
        idle = [stack.enter_context(closing(HTTPConnection(server.http))) for _ in range(450)]
        idle[0].request("GET", "/v2/health/live")
        idle[0].getresponse().read()
        for each in idle[1:]:
            each.connect()
        # Before any of them is timed out.
        assert send(server.http, INFER, v2_body(random_rows(1)), timeout=8)[0] == 200
        idle[0].sock.settimeout(5)
        assert idle[0].sock.recv(1) == b""
        idle[-1].request("GET", "/v2/health/live")
        assert idle[-1].getresponse().status == 200


def test_a_limit_that_the_server_itself_passes_is_refused(linear):
    result = run(*GUARD, "serve", linear.bundle, *FREE_PORTS, "--max-memory-mb", 20)
    assert (result.returncode, "raise it" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("memory.max", "536870912\n", 512 << 20),
        ("memory.max", "max\n", None),
        ("memory/memory.limit_in_bytes", "1073741824\n", 1 << 30),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n", None),
    ],
)
def test_the_default_limit_is_the_containers(tmp_path, name, text, limit):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(text)
    assert container_limit(tmp_path) == limit


def test_an_idle_stream_that_pings_often_is_served(server):
    options = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]

    def requests():
        yield ONE_ROW
        time.sleep(6)
        yield ONE_ROW

    with grpc.insecure_channel(server.grpc, options) as channel:
        assert len(list(channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")(requests()))) == 2


def test_the_metrics_port_knows_only_its_own_paths(server):
    assert [server.http_status(p) for p in ("/metrics", "/", "/anything")] == [200, 200, 404]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_sighup_while_it_loads_its_libraries_does_not_kill_it(linear):
    command = [*GUARD, "serve", str(linear.bundle), *FREE_PORTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            while "numpy" not in Path(f"/proc/{process.pid}/maps").read_text():
                assert process.poll() is None
            process.send_signal(signal.SIGHUP)
            assert process.stdout.readline().startswith(b"Serving")
        finally:
            process.terminate()


def test_a_swap_is_seen_beside_a_link_that_leads_nowhere(linear, tmp_path):
    bundle = shutil.copytree(linear.bundle, tmp_path / "linear")
    (bundle / "notes").symlink_to("absent")
    with serving(bundle, "--watch") as server:
        save_bundle(read_bundle(bundle), bundle, seed=7)
        eventually(lambda: server.metric("guard_reloads_total", outcome="loaded") == 1)


@pytest.mark.parametrize("flag", ["--capture", "--review-log"])
def test_a_folder_that_cannot_be_written_stops_the_start(linear, tmp_path, flag):
    (tmp_path / "volume").mkdir(0o500)
    as_a_user = [] if os.geteuid() else [program("setpriv"), "--bounding-set=-dac_override"]
    result = run(
        *as_a_user, *GUARD, "serve", linear.bundle, flag, tmp_path / "volume/a", *FREE_PORTS
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert f"Permission denied; give {flag}" in result.stderr
