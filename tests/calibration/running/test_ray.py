"""Real Ray nodes, all on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from calibration.running.cluster import import_ray, private_head
from support.graphs import random_rows, relu_model, save
from support.outside import ROOT
from support.running import GUARD, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    np.save(folder / "x.npy", random_rows(12_000))
    return ["margins", save(relu_model((12, 128, 128, 4)), folder), folder / "x.npy"]


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Ray writes a token into the home folder."""
    monkeypatch.setenv("HOME", str(tmp_path))


@contextmanager
def started(*arguments):
    with subprocess.Popen(list(map(str, [*GUARD, *arguments])), stdout=subprocess.PIPE) as process:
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


def test_ray_local_stays_on_loopback_and_gives_a_local_runs_margins(guard, job, tmp_path):
    assert guard(*job, "--limit", 3000, "-o", tmp_path / "here.npz")[0] == 0

    def look(process):
        yield "command", " ".join(process.cmdline())
        if "raylet" in process.name():
            yield "usage", process.environ()["RAY_USAGE_STATS_ENABLED"]
        for connection in process.net_connections():
            yield from (("ip", end.ip) for end in (connection.laddr, connection.raddr) if end)

    seen = set()
    with started(*job, "--limit", 3000, "--ray", "local", "-o", tmp_path / "ray.npz") as process:
        while process.poll() is None:
            seen.update(descendants(process.pid, look))
            time.sleep(0.2)
        assert process.stdout.read().decode().startswith("Found margins for 3,000")

    def found(kind):
        return {value for key, value in seen if key == kind}

    assert (tmp_path / "ray.npz").read_bytes() == (tmp_path / "here.npz").read_bytes()
    assert {ip.removeprefix("::ffff:") for ip in found("ip")} - {"::1"} == {"127.0.0.1"}
    assert found("usage") == {"0"}
    assert not any("dashboard.py" in command for command in found("command"))


def test_a_cluster_that_loses_a_node_gives_a_local_runs_margins(guard, job, tmp_path, monkeypatch):
    assert guard(*job, "-o", tmp_path / "here.npz")[0] == 0
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    import_ray()
    from ray.cluster_utils import Cluster

    def busy(process):
        return [process] if "_run_chunk" in " ".join(process.cmdline()) else []

    with private_head():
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

            refusal = run(
                *GUARD,
                *job,
                "--ray",
                cluster.address,
                "--device",
                "cuda",
                "-o",
                tmp_path / "gpu.npz",
            )
        finally:
            cluster.shutdown()

    assert (tmp_path / "ray.npz").read_bytes() == (tmp_path / "here.npz").read_bytes()
    assert refusal.returncode == 2
    assert "Ray has no GPU" in refusal.stderr


def test_no_cluster_at_the_address(guard, job, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        code, _, err = guard(*job, "--ray", address, "-o", tmp_path / "m.npz")
    (line,) = err.splitlines()
    assert code == 2
    assert "cannot use Ray" in line
    assert not any(tmp_path.iterdir())
