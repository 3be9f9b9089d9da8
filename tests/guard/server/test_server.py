"""`guard serve` as a process: ports, names, signals, health and reflection."""

import os
import shutil
import sys

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from onnx.helper import make_node

import calibration
from guard import Client, GuardError
from guard.backends.cpus import available_cpus
from support.bundles import PLAIN
from support.graphs import linear_model, make_model, random_rows, save
from support.outside import program
from support.running import GUARD, run, serving, succeed

pytestmark = pytest.mark.slow

Status = health_pb2.HealthCheckResponse


@pytest.mark.parametrize(
    ("taken", "free"), [("--port", "--metrics-port"), ("--metrics-port", "--port")]
)
def test_a_second_server_on_a_port_refuses_to_start(server, linear, taken, free):
    port = (server.grpc if taken == "--port" else server.metrics).split(":")[1]
    result = run(*GUARD, "serve", linear.bundle, taken, port, free, 0)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert f"127.0.0.1:{port}" in line
    assert taken in line


def test_health_turns_on_sigterm_and_the_exit_is_clean(linear):
    with serving(linear.bundle) as server, grpc.insecure_channel(server.grpc) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(health_pb2.HealthCheckRequest()).status == Status.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(health_pb2.HealthCheckRequest(service="other"))
        updates = health.Watch(health_pb2.HealthCheckRequest(), timeout=30)
        assert next(updates).status == Status.SERVING
        server.process.terminate()
        assert [update.status for update in updates] == [Status.NOT_SERVING]
        assert server.process.wait(30) == 0


def test_grpcs_own_reflection_client(server):
    with grpc.insecure_channel(server.grpc) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "grpc.health.v1.Health" in database.get_services()
        service = DescriptorPool(database).FindServiceByName("inference.GRPCInferenceService")
        assert "ModelInfer" in service.methods_by_name
        with pytest.raises(KeyError):
            database.FindFileContainingSymbol("no.Such")


def test_grpcurl_describes_every_service_and_a_method(server):
    grpcurl = [program("grpcurl"), "-plaintext", server.grpc]
    assert succeed(*grpcurl, "describe").count("is a service") == 3
    method = "inference.GRPCInferenceService.ModelInfer"
    assert "ModelInferRequest" in succeed(*grpcurl, "describe", method)
    assert "SERVING" in succeed(*grpcurl, "grpc.health.v1.Health/Check")


def test_flags_come_from_the_environment_and_a_name_stays_text(linear):
    name = 'a "model" \\ {é}'
    with serving(linear.bundle, env={**os.environ, "GUARD_NAME": name}) as server:
        with Client(server.grpc, name) as client:
            client.predict(random_rows(3))
        assert server.metric("guard_predictions_total", model=name) == 3


def test_several_bundles_are_served_under_their_folders_names(linear, tmp_path):
    other = shutil.copytree(linear.bundle, tmp_path / "other")
    with serving(linear.bundle, f"{other}/") as server:
        with Client(server.grpc) as client, pytest.raises(GuardError, match="choose one"):
            client.predict(random_rows(1))
        with Client(server.grpc, "other") as client:
            client.predict(random_rows(2))
        assert [server.metric("guard_predictions_total", model=m) for m in server.models] == [0, 2]


def test_an_fp16_model_replies_raw_with_margins_in_32_bits(linear, tmp_path):
    model = save(linear_model(linear.weight, linear.bias, dtype=np.float16), tmp_path)
    calibration.calibrate(model, random_rows(300), eps=0.1, out=tmp_path / "b")
    with serving(tmp_path / "b") as server, Client(server.grpc) as client:
        verdicts = client.predict(random_rows(50) * 100)
        assert server.metric("guard_calibration_stale") == 0
    assert (verdicts.outputs["y"].dtype, verdicts.margin.dtype) == (np.float16, np.float32)
    gaps = np.diff(np.sort(verdicts.outputs["y"].astype(np.float32)))[:, -1]
    np.testing.assert_array_equal(verdicts.logit_margin, gaps)


def test_messages_may_pass_grpcs_default_size_up_to_our_limit(tmp_path):
    nodes = [make_node("GlobalAveragePool", ["x"], ["y"])]
    model = save(make_model(nodes, ["N", 3, 64, 64], ["N", 3, 1, 1]), tmp_path)
    shades = np.random.default_rng(0).integers(256, size=(200, 1, 1, 3), dtype=np.uint8)
    images = np.tile(shades, (1, 64, 64, 1))
    calibration.calibrate(model, images, eps=0.1, out=tmp_path / "b", **PLAIN)
    with serving(tmp_path / "b", "--max-message-mb", 8) as server, Client(server.grpc) as client:
        batch = client.prepare(images)
        with pytest.raises(GuardError, match="RESOURCE_EXHAUSTED"):
            client.predict(batch)
        assert batch[:150].nbytes > 4 << 20
        logits = client.predict(batch[:150]).outputs["y"]
        np.testing.assert_allclose(logits.squeeze(), shades[:150].squeeze() / 255, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an affinity mask")
def test_a_real_one_cpu_mask_means_fewer_threads(linear):
    def threads(cores):
        script = "import os, sys, guard; count = lambda: len(os.listdir('/proc/self/task'));"
        script += "import onnxruntime; before = count(); g = guard.Guard.load(sys.argv[1]);"
        script += "print(count() - before)"
        pinned = [program("taskset"), "-c", ",".join(map(str, cores)), sys.executable]
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        return int(succeed(*pinned, "-c", script, linear.bundle, env=environment))

    cores = sorted(os.sched_getaffinity(0))[:2]
    assert [threads(cores[:1]), threads(cores)] == [0, min(len(cores), available_cpus()) - 1]


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert available_cpus(tmp_path) == cpus
