"""Nothing that a client, a scraper or a reader of the log leaves undone may stall the server."""

import asyncio
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
from contextlib import ExitStack, contextmanager

import grpc
import psutil
import pytest

from guard.bundle.folder import read_bundle
from guard.server import exporter
from guard.server.core import event_loop
from guard.server.lifecycle import running
from guard.server.settings import Settings
from support.bundles import save_bundle
from support.graphs import random_rows
from support.outside import program
from support.rest import INFER, REST, send, v2_body
from support.running import GUARD, eventually, fetch, serving
from support.wire import SERVICE, infer

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="for Linux")]

ROW = random_rows(1)


def with_files(soft, hard):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))}


@contextmanager
def idle_connections(address, count):
    host, port = address.split(":")
    with ExitStack() as stack:
        yield [stack.enter_context(socket.create_connection((host, port))) for _ in range(count)]


def answers(server):
    try:
        return infer(server.grpc, ROW).as_numpy("y").shape == (1, 5)
    except grpc.RpcError:
        return False


def test_the_soft_limit_on_files_is_raised_for_idle_connections(linear):
    with (
        serving(linear.bundle, **with_files(200, 4096)) as server,
        idle_connections(server.grpc, 400),
    ):
        assert answers(server)
        assert server.http_status("/livez") == 200


def test_connections_past_the_limit_leave_files_for_probes_and_reloads(linear):
    with serving(linear.bundle, **with_files(256, 256)) as server:
        with idle_connections(server.grpc, 400):
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: server.metric("guard_reloads_total", outcome="loaded") == 1)
            assert psutil.Process(server.process.pid).num_fds() < 200
        eventually(lambda: answers(server))
        for _ in range(300):  # Each has a connection of its own, which gives its place back.
            assert answers(server)


def test_idle_connections_to_the_metrics_port_take_few_threads(server):
    process = psutil.Process(server.process.pid)
    before = process.num_threads()
    with idle_connections(server.metrics, 400):
        assert server.http_status("/livez") == 200
        assert process.num_threads() <= before + exporter.MAX_CONNECTIONS + 4


def test_a_stuck_loop_fails_the_probes_until_it_turns_again(linear, monkeypatch):
    monkeypatch.setattr(event_loop, "STUCK_SECONDS", 0.5)

    async def scenario():
        async with running({"m": linear.bundle}, Settings(port=0, metrics_port=0)) as (at, _):
            time.sleep(0.6)
            for path in ("livez", "readyz"):
                with pytest.raises(urllib.error.HTTPError, match="503"):
                    fetch(f"http://{at.metrics}/{path}")
            monkeypatch.setattr(event_loop, "STUCK_SECONDS", 60)
            await asyncio.sleep(0.1)
            return fetch(f"http://{at.metrics}/livez")

    assert event_loop.run(scenario()) == "ok\n"


def test_a_log_that_nobody_reads_stalls_nothing_and_counts_what_it_drops():
    script = """if True:
        import logging, sys, time
        from guard.server.logs import logging_as_json
        with logging_as_json():
            for _ in range(5000):
                logging.getLogger("guard.test").info("x" * 100)
            print(flush=True)
            sys.stdin.read()
            logging.getLogger("guard.test").info("last")
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        lines = [process.stderr.readline() for _ in range(900)]
        process.stdin.close()
        entries = [*map(json.loads, [*lines, *process.stderr])]
    dropped = sum(entry.get("dropped", 0) for entry in entries)
    assert dropped > 1000
    assert dropped + sum(entry["message"].startswith("x") for entry in entries) == 5000
    assert entries[-1]["message"] == "last"


def test_a_native_library_cannot_stall_on_a_log_that_nobody_reads(linear):
    """gRPC's own threads write this trace, as they would an error for each failed handshake."""
    chatty = os.environ | {"GRPC_TRACE": "http", "GRPC_VERBOSITY": "debug"}
    with serving(linear.bundle, *REST, stderr=subprocess.PIPE, env=chatty) as server:
        with grpc.insecure_channel(server.grpc) as channel:
            for _ in range(300):
                assert channel.unary_unary(f"/{SERVICE}/ServerLive")(b"", timeout=20)
        assert send(server.http, INFER, v2_body(ROW))[0] == 200
        server.process.terminate()
        server.process.stderr.read()
        assert server.process.wait(30) == 0


def test_signals_during_a_reload_make_one_more_and_stopping_comes_first(linear, tmp_path):
    bundles = [tmp_path / f"m{number}" for number in range(40)]
    for link in bundles:
        link.symlink_to(linear.bundle)
    with serving(*bundles, stderr=subprocess.PIPE) as server:
        messages = (json.loads(line)["message"] for line in server.process.stderr)
        assert "listening" in messages
        for _ in range(6):
            server.process.send_signal(signal.SIGHUP)
            assert "the bundle is loaded" in messages
        server.process.terminate()
        rest = list(messages)
    assert rest[-1] == "stopped"
    assert rest.count("the bundle is loaded") < 80


def test_watch_tries_again_a_bundle_that_could_not_be_read(linear, tmp_path):
    (link := tmp_path / "current").symlink_to(linear.bundle)
    new_id = save_bundle(read_bundle(linear.bundle), newer := tmp_path / "newer", seed=5)
    (newer / "model.onnx").chmod(0)
    as_a_user = [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"]
    with serving(link, "--watch", guard=GUARD if os.geteuid() else as_a_user + GUARD) as server:
        (tmp_path / "next").symlink_to(newer)
        (tmp_path / "next").replace(link)
        eventually(lambda: server.metric("guard_reloads_total", outcome="refused") == 1)
        (newer / "model.onnx").chmod(0o644)
        eventually(lambda: server.metric("guard_reloads_total", outcome="loaded") == 1)
        assert server.metric("guard_calibration_info", calibration_id=new_id) == 1


def test_a_reload_counts_the_weights_that_a_gradient_graph_shares(linear, tmp_path):
    (link := tmp_path / "linear").symlink_to(linear.bundle)
    newer = shutil.copytree(linear.bundle, tmp_path / "newer")
    os.truncate(newer / "model.onnx", 100 << 20)  # Alone, it would fit.
    (newer / "gradient.onnx").touch()
    with (
        (tmp_path / "log").open("w") as log,
        serving(link, "--watch", "--max-memory-mb", 700, stderr=log) as server,
    ):
        (tmp_path / "next").symlink_to(newer)
        (tmp_path / "next").replace(link)
        eventually(lambda: server.metric("guard_reloads_total", outcome="refused") == 1)
    assert "MiB, which does not fit in 700" in (tmp_path / "log").read_text()


def test_watch_outlives_a_time_without_free_files(linear, tmp_path):
    bundle = shutil.copytree(linear.bundle, tmp_path / "linear")
    with serving(bundle, "--watch", "--max-memory-mb", 512) as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        new_id = save_bundle(read_bundle(bundle), bundle, seed=7)
        time.sleep(2.5)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
        eventually(lambda: new_id in fetch(f"http://{server.metrics}/metrics"))
