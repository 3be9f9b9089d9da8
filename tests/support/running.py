"""Running the command and the server as a user does, on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

GUARD = [sys.executable, "-m", "guard"]
FREE_PORTS = ["--port", "0", "--metrics-port", "0"]


def on_every_core():
    """The environment of a user's command, without the tests' limit of one thread."""
    return {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=900, **options
    )


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def fetch(url, body=None):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, body, timeout=10
    ) as reply:
        return reply.read().decode()


@dataclass
class Server:
    process: subprocess.Popen
    models: list
    grpc: str
    metrics: str
    http: str | None = None

    def http_status(self, path):
        try:
            fetch(f"http://{self.metrics}{path}")
        except urllib.error.HTTPError as error:
            return error.code
        return 200

    def metric(self, name, **labels):
        """The sum of the series that have these labels; there must be one."""
        values = [
            sample.value
            for family in text_string_to_metric_families(fetch(f"http://{self.metrics}/metrics"))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)


@contextmanager
def serving(*arguments, guard=GUARD, **options):
    command = [*guard, "serve", *arguments, *FREE_PORTS, "--json"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options) as process:
        try:
            yield Server(process, **json.loads(process.stdout.readline()))
        finally:
            process.terminate()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def triton_input(name, batch):
    tensor = triton.InferInput(name, list(batch.shape), np_to_triton_dtype(batch.dtype))
    return tensor.set_data_from_numpy(batch)
