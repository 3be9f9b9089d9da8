"""What gRPC's clients can make a server hold, under a limit on its memory."""

import contextlib
import sys
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from onnx.helper import make_node
from tritonclient.grpc import service_pb2 as pb

import calibration
from support.bundles import PLAIN
from support.graphs import make_model, random_rows, save
from support.running import eventually, serving
from support.wire import SERVICE, UNLIMITED, call, infer, infer_request

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

LIMIT = 400
FEATURES, HIDDEN, CLASSES = 12, 8192, 500
SMALL_WINDOW = [*UNLIMITED, ("grpc.http2.bdp_probe", 0)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A row is 48 bytes, its activations 64 kB and its reply 2 kB."""
    folder, rng = tmp_path_factory.mktemp("wide"), np.random.default_rng(0)
    nodes = [
        make_node("MatMul", ["x", "a"], ["h"]),
        make_node("Relu", ["h"], ["r"]),
        make_node("MatMul", ["r", "b"], ["s"]),
        make_node("MatMul", ["s", "c"], ["y"]),
    ]
    shapes = {"a": (FEATURES, HIDDEN), "b": (HIDDEN, 4), "c": (4, CLASSES)}
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    model = save(make_model(nodes, ["N", FEATURES], ["N", CLASSES], **weights), folder)
    options = {"eps": 0.1, "only_eps": True, **PLAIN}
    calibration.calibrate(model, random_rows(150), out=folder / "linear", **options)
    return folder / "linear"


@pytest.fixture
def server(wide):
    with serving(wide, "--max-memory-mb", LIMIT) as running:
        yield running
        assert peak_mib(running) <= LIMIT
        assert infer(running.grpc, random_rows(1)).as_numpy("y").shape == (1, CLASSES)


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) >> 10


def typed_integers():
    tensor = {"name": "x", "datatype": "INT64", "contents": {"int64_contents": [1]}}
    tensor = pb.ModelInferRequest.InferInputTensor(**tensor)
    tensor.contents.MergeFromString(b"\x1a\x80\x80\x80\x08" + b"\x01" * (1 << 24))
    return pb.ModelInferRequest(model_name="linear", inputs=[tensor])


def ranked():
    top = {"name": "y", "parameters": {"classification": {"int64_param": CLASSES}}}
    return infer_request(random_rows(4000), outputs=[top])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (lambda: infer_request(random_rows(65_536)), "--max-memory-mb"),
        (typed_integers, "--max-memory-mb"),
        (lambda: b"\x2a\x00" * (1 << 23), "100,000 tensors"),
        (ranked, "top classes"),
    ],
    ids=["a large reply", "typed integers", "empty tensors", "a ranking"],
)
def test_a_small_request_that_would_grow_is_refused(server, request_, cause):
    with pytest.raises(grpc.RpcError, match=f"(?s)RESOURCE_EXHAUSTED.*{cause}"):
        call(server.grpc, request_())


@pytest.mark.parametrize(("streams", "requests"), [(1, 100), (100, 1)])
def test_replies_that_are_not_read_stay_within_the_limit(server, streams, requests):
    payload, done = infer_request(random_rows(3000)).SerializeToString(), threading.Event()

    def payloads():
        yield from [payload] * requests
        done.wait(60)

    def has_stopped():
        before = server.metric("guard_requests_total")
        time.sleep(2)
        return 0 < before == server.metric("guard_requests_total")

    with grpc.insecure_channel(server.grpc, SMALL_WINDOW) as channel:
        method = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")
        calls = [method(payloads()) for _ in range(streams)]
        try:
            eventually(has_stopped, 120)
            assert server.metric("guard_requests_total", code="OK") < 60
            assert infer(server.grpc, random_rows(1)).as_numpy("y").shape == (1, CLASSES)
        finally:
            done.set()
        for each in calls:
            each.cancel()


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_large_requests_that_come_at_once_stay_within_the_limit(server, method):
    request = infer_request(random_rows(1), parameters={"padding": {"string_param": "x" * 2**24}})
    payload = request.SerializeToString()
    with grpc.insecure_channel(server.grpc) as channel:
        start = channel.stream_stream(f"/{SERVICE}/{method}")
        calls = [start(iter([payload]), timeout=120) for _ in range(50)]
        for each in calls:
            with contextlib.suppress(grpc.RpcError):
                list(each)
        codes = {each.code().name for each in calls}
    assert {"OK"} <= codes <= {"OK", "RESOURCE_EXHAUSTED"}


def test_many_models_do_not_each_keep_their_largest_run(wide, tmp_path):
    links = [tmp_path / f"m{number}" for number in range(25)]
    for link in links:
        link.symlink_to(wide)
    with serving(*links, "--max-memory-mb", LIMIT) as server:
        for link in links:
            assert infer(server.grpc, random_rows(600), model=link.name).as_numpy("y").size
        assert peak_mib(server) <= LIMIT
