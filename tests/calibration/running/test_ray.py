"""Real Ray nodes, all on loopback."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from calibration.running.on_ray import import_ray, offline
from support.forests import random_forest
from support.graphs import random_rows, relu_model, save
from support.outside import ROOT
from support.running import GUARD, succeed

pytestmark = pytest.mark.slow

# Read when Ray is imported, and every worker collects this file before it runs a test.
CLUSTERS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
os.environ[CLUSTERS] = "0"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    np.save(folder / "x.npy", random_rows(6000))
    return ["margins", save(relu_model((12, 128, 128, 4)), folder), folder / "x.npy"]


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Ray writes a token into the home folder."""
    monkeypatch.setenv("HOME", str(tmp_path))


@contextmanager
def started(*arguments, **options):
    command = list(map(str, [*GUARD, *arguments]))
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def descendants(pid, look):
    """What `look` finds in each process that descends from ours."""
    for process in psutil.Process(pid).children(recursive=True):
        try:
            yield from look(process)
        except psutil.Error:
            continue


def test_ray_local_stays_on_loopback_and_gives_a_local_runs_margins(
    guard, job, tmp_path, monkeypatch
):
    monkeypatch.delenv(CLUSTERS)
    assert guard(*job, "--limit", 2100, "-o", tmp_path / "here.npz")[0] == 0

    def look(process):
        if "raylet" in process.name():
            yield "usage", process.environ()["RAY_USAGE_STATS_ENABLED"]
        if "dashboard.py" in " ".join(process.cmdline()):
            variables = process.environ()
            yield "proxy", (variables["http_proxy"].rpartition(":")[0], variables["no_proxy"])
        for connection in process.net_connections():
            yield from (("ip", end.ip) for end in (connection.laddr, connection.raddr) if end)

    seen = set()
    with started(*job, "--limit", 2100, "--ray", "local", "-o", tmp_path / "ray.npz") as process:
        while process.poll() is None:
            seen.update(descendants(process.pid, look))
            time.sleep(0.2)
        assert process.stdout.read().decode().startswith("Found margins for 2,100")

    def found(kind):
        return {value for key, value in seen if key == kind}

    assert (tmp_path / "ray.npz").read_bytes() == (tmp_path / "here.npz").read_bytes()
    assert {ip.removeprefix("::ffff:") for ip in found("ip")} - {"::1"} == {"127.0.0.1"}
    assert found("usage") == {"0"}
    assert found("proxy") == {("http://127.0.0.1", "127.0.0.1,localhost")}


def test_a_cluster_that_loses_a_node_gives_a_local_runs_margins_and_proofs(
    guard, job, tmp_path, monkeypatch
):
    trees = random_forest(np.random.default_rng(3), features=3, outputs=3, trees=12)
    np.save(tmp_path / "x.npy", np.float32(np.random.default_rng(1).uniform(1, 2, (900, 3))))
    verify = ["verify", save(trees, tmp_path), tmp_path / "x.npy", "--eps", 0.06]
    assert guard(*verify, "-o", tmp_path / "here.csv")[0] == 0
    assert guard(*job, "-o", tmp_path / "here.npz")[0] == 0
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    import_ray()
    from ray.cluster_utils import Cluster

    def busy(process):
        return [process] if "_run_chunk" in " ".join(process.cmdline()) else []

    with offline() as variables, mock.patch.dict(os.environ, variables):
        quick = {"health_check_period_ms": 500, "health_check_failure_threshold": 6}
        cluster = Cluster(
            initialize_head=True, head_node_args={"num_cpus": 1, "_system_config": quick}
        )
        try:
            doomed = cluster.add_node(num_cpus=1)
            raylet = doomed.all_processes["raylet"][0].process.pid
            journal = tmp_path / "ray.npz.resume"
            with started(*job, "--ray", cluster.address, "-o", tmp_path / "ray.npz") as process:
                workers = []
                while not (workers and journal.stat().st_size > 100_000):
                    assert process.poll() is None, "it ended before the second node took part"
                    time.sleep(0.05)
                    workers = list(descendants(raylet, busy))
                workers[0].kill()
                cluster.remove_node(doomed, allow_graceful=False)
                assert process.wait(timeout=300) == 0

            succeed(*GUARD, *verify, "--ray", cluster.address, "-o", tmp_path / "ray.csv")

            # As an autoscaler would, add a GPU only once one is wanted. It is not a real one.
            on_gpu = [*job, "--ray", cluster.address, "--device", "cuda", "-o", tmp_path / "g.npz"]
            with started(*on_gpu, stderr=subprocess.PIPE) as process:
                assert any(b"no GPU yet" in line for line in process.stderr)
                cluster.add_node(num_cpus=1, num_gpus=1)
                _, refusal = process.communicate(timeout=120)
        finally:
            cluster.shutdown()

    assert (tmp_path / "ray.npz").read_bytes() == (tmp_path / "here.npz").read_bytes()
    assert (tmp_path / "ray.csv").read_text() == (tmp_path / "here.csv").read_text()
    assert process.returncode == (0 if torch.cuda.is_available() else 2)
    assert process.returncode == 0 or b"on a Ray worker: --device is cuda" in refusal


def test_no_cluster_at_the_address(guard, job, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        code, _, err = guard(*job, "--ray", address, "-o", tmp_path / "m.npz")
    (line,) = err.splitlines()
    assert code == 2
    assert "cannot use Ray" in line
    assert not any(tmp_path.iterdir())
