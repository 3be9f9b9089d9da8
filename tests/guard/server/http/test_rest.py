"""REST on a real server process, through tritonclient, curl and bare sockets."""

import gzip
import http.client
import json
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.http as triton
from google.protobuf.json_format import ParseDict
from tritonclient.grpc.service_pb2 import ModelConfigResponse
from tritonclient.utils import InferenceServerException

from guard import Guard
from guard.bundle.folder import read_bundle
from guard.protocol.description import Description
from guard.protocol.messages import method_types
from support.graphs import random_rows
from support.outside import ROOT, program
from support.rest import INFER, PREDICT, REST, outputs_of, send, v2_body
from support.running import eventually, serving, succeed
from support.wire import SERVICE

X = random_rows(40, seed=4)
RAW = {"Inference-Header-Content-Length": "0"}
OURS = ["guard_brittle", "guard_margin", "guard_risk", "guard_logit_margin", "guard_prediction"]


@pytest.fixture(scope="module")
def server(linear):
    table = ROOT / "tests/fixtures/bundle-v3"
    with serving(linear.bundle, table, *REST, "--max-message-mb", 2) as running:
        yield running


@pytest.fixture(scope="module")
def expected(linear):
    return Guard.load(linear.bundle).predict(X)


def their_input(x, binary=True):
    return triton.InferInput("x", list(x.shape), "FP32").set_data_from_numpy(x, binary)


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False, None])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tritonclient_gets_the_verdicts(server, expected, binary_in, binary_out, compression):
    names = ["y", *OURS]
    outputs = (
        None if binary_out is None else [triton.InferRequestedOutput(n, binary_out) for n in names]
    )
    with triton.InferenceServerClient(server.http) as client:
        reply = client.infer(
            "linear",
            [their_input(X, binary_in)],
            outputs=outputs,
            request_id="7",
            request_compression_algorithm=compression,
        )
    assert [output["name"] for output in reply.get_response()["outputs"]] == names
    assert reply.get_response()["id"] == "7"
    for name in names:
        np.testing.assert_allclose(reply.as_numpy(name), expected.tensors()[name], atol=1e-5)


def test_health_metadata_and_errors_have_the_protocols_shapes(server):
    with triton.InferenceServerClient(server.http) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("linear", "1")
        assert not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        metadata = client.get_model_metadata("linear")
        assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 12]}]
        flag = client.get_model_config("linear")["output"][1]
        assert (flag["name"], flag["dims"], flag["reshape"]) == (
            "guard_brittle",
            [1],
            {"shape": []},
        )
        assert len(client.get_model_repository_index()) == 2
        with pytest.raises(InferenceServerException, match=r"\[404\] expected a model among"):
            client.infer("other", [their_input(X)])
    assert send(server.http, "/v2/nothing")[0] == 404
    assert send(server.http, INFER)[0] == 405
    assert send(server.http, "/v1/models")[1] == {"models": ["linear", "bundle-v3"]}
    assert send(server.http, "/v1/models/linear")[1]["ready"] is True


def test_top_classes_eps_and_optional_outputs(server, linear):
    wanted = [
        triton.InferRequestedOutput("y", class_count=2),
        triton.InferRequestedOutput("guard_brittle"),
    ]
    parameters = {"guard_eps": "1/5", "guard_extra_outputs": "guard_uncovered"}
    with triton.InferenceServerClient(server.http) as client:
        reply = client.infer("linear", [their_input(X)], outputs=wanted, parameters=parameters)
    top = np.array([[text.split(b":") for text in row] for row in reply.as_numpy("y")], float)
    assert top[..., 1].tolist() == np.argsort(-linear.logits(X))[:, :2].tolist()
    np.testing.assert_allclose(top[..., 0], -np.sort(-linear.logits(X))[:, :2], atol=1e-4)
    flags = Guard.load(linear.bundle).predict(X, eps=0.2).brittle
    assert reply.as_numpy("guard_brittle").tolist() == flags.tolist()
    assert not reply.as_numpy("guard_uncovered").any()


def test_curl_gets_both_protocols_and_is_told_to_continue(server, expected):
    curl = [program("curl"), "-sS", "--fail-with-body", "--noproxy", "*", "--data-binary", "@-"]
    curl += ["-H", "Expect: 100-continue", "--expect100-timeout", "60", "--max-time", "30"]
    v2 = succeed(*curl, f"http://{server.http}{INFER}", input=json.dumps(v2_body(X)))
    assert outputs_of(json.loads(v2))["guard_brittle"].tolist() == expected.brittle.tolist()
    curl += ["-H", "Transfer-Encoding: chunked"]
    v1 = succeed(
        *curl, f"http://{server.http}{PREDICT}", input=json.dumps({"instances": X.tolist()})
    )
    reply = json.loads(v1)
    assert list(reply) == ["predictions", *OURS]
    assert reply["guard_brittle"] == expected.brittle.tolist()
    np.testing.assert_allclose(reply["predictions"], expected.outputs["y"], atol=1e-5)


def test_v1_takes_a_tables_rows_as_objects_or_as_lists(server):
    path = "/v1/models/bundle-v3:predict"
    names = [t["name"] for t in send(server.http, "/v2/models/bundle-v3")[1]["inputs"]]
    rows = np.full((2, len(names)), [[0.5], [1]])
    as_lists = send(server.http, path, {"instances": rows.tolist()})
    objects = [dict(zip(names, row, strict=True)) for row in rows.tolist()]
    assert send(server.http, path, {"instances": objects}) == as_lists
    guard = Guard.load(ROOT / "tests/fixtures/bundle-v3")
    for name, values in guard.predict(rows).outputs.items():
        assert [row[name] for row in as_lists[1]["predictions"]] == values.tolist()


@pytest.mark.parametrize("inputs", [X.tolist(), {"x": X.tolist()}], ids=["alone", "by name"])
def test_v1_answers_columns_with_columns(server, expected, inputs):
    status, reply = send(server.http, PREDICT, {"inputs": inputs})
    assert (status, list(reply)) == (200, ["outputs", *OURS])
    assert reply["guard_brittle"] == expected.brittle.tolist()
    np.testing.assert_allclose(reply["outputs"], expected.outputs["y"], atol=1e-5)


def test_v1_takes_a_table_by_columns_and_names_its_outputs(server):
    names = [t["name"] for t in send(server.http, "/v2/models/bundle-v3")[1]["inputs"]]
    body = {"inputs": {name: [0.5, 1] for name in names}}
    outputs = send(server.http, "/v1/models/bundle-v3:predict", body)[1]["outputs"]
    guard = Guard.load(ROOT / "tests/fixtures/bundle-v3")
    truth = guard.predict(np.full((2, len(names)), [[0.5], [1]])).outputs
    assert outputs == {name: values.tolist() for name, values in truth.items()}


def test_v1_gives_the_status_of_a_version(server):
    for path in ("/v1/models/linear", "/v1/models/linear/versions/1"):
        status, reply = send(server.http, path)
        (version,) = reply["model_version_status"]
        assert (status, version["version"], version["state"]) == (200, "1", "AVAILABLE")
    for path in ("/v1/models/linear/versions/2", "/v1/models/other"):
        assert send(server.http, path)[0] == 404


def test_a_raw_binary_request_is_one_row_and_gets_binary_outputs(server, expected):
    with closing(http.client.HTTPConnection(server.http, timeout=30)) as connection:
        connection.request("POST", INFER, X[0].tobytes(), RAW)
        reply = connection.getresponse()
        length = int(reply.headers["Inference-Header-Content-Length"])
        result = triton.InferResult.from_response_body(reply.read(), header_length=length)
    assert not any("data" in output for output in result.get_response()["outputs"])
    for name in ("y", *OURS):
        np.testing.assert_allclose(result.as_numpy(name), expected.tensors()[name][:1], atol=1e-5)


@pytest.mark.parametrize(
    ("version", "field", "stays_open"),
    [("1.1", "A: b", True), ("1.1", "Connection: close", False), ("1.0", "A: b", False)],
)
def test_a_connection_stays_open_as_its_caller_asks(server, version, field, stays_open):
    body = json.dumps(v2_body(X[:1]))
    head = f"POST {INFER} HTTP/{version}\r\nHost: a\r\n{field}\r\nContent-Length: {len(body)}"
    host, port = server.http.split(":")
    with socket.create_connection((host, port), timeout=30) as caller:
        for _ in range(1 + stays_open):
            caller.sendall(f"{head}\r\n\r\n{body}".encode())
            with http.client.HTTPResponse(caller) as reply:
                reply.begin()
                assert (reply.status, reply.will_close) == (200, not stays_open)
                assert (reply.headers["Content-Type"], "Date" in reply.headers) == (
                    "application/json",
                    True,
                )
                assert json.load(reply)["model_name"] == "linear"
        assert stays_open or caller.recv(1) == b""


def test_long_bodies_and_replies_hold_the_same_rows(server, linear):
    x = random_rows(15_000).astype(float).round(3)
    v2 = outputs_of(send(server.http, INFER, v2_body(x))[1])
    packed = zlib.compress(json.dumps({"instances": x.tolist()}).encode(), 1)
    v1 = send(server.http, PREDICT, packed, {"Content-Encoding": "deflate"})[1]
    for scores in (v2["y"], v1["predictions"]):
        np.testing.assert_allclose(scores, linear.logits(x), atol=1e-4)
    assert v1["guard_prediction"] == v2["y"].argmax(1).tolist()


@pytest.mark.parametrize(
    ("row_shape", "name"),
    [((3, 4, 5), "FORMAT_NCHW"), ((5, 4, 3), "FORMAT_NHWC"), ((5, 2, 6), "FORMAT_NONE")],
)
def test_the_config_gives_an_images_format(linear, row_shape, name):
    manifest = read_bundle(linear.bundle).manifest
    model = replace(manifest.model, input=replace(manifest.model.input, row_shape=row_shape))
    described = Description("m", SimpleNamespace(**vars(manifest) | {"model": model}), ())
    reply = ParseDict({"config": described.config()}, method_types(SERVICE, "ModelConfig")[1]())
    (theirs,) = ModelConfigResponse.FromString(reply.SerializeToString()).config.input
    assert theirs.Format.Name(theirs.format) == name


def changed(**fields):
    body = v2_body(X[:2])
    return body | {"inputs": [body["inputs"][0] | fields]}


def binary(size, sent, header_length=None):
    header = json.dumps(changed(data=None, parameters={"binary_data_size": size})).encode()
    length = len(header) if header_length is None else header_length
    return header + bytes(sent), {"Inference-Header-Content-Length": length}


BAD = {
    "not JSON": (INFER, b'{"inputs": [', {}, 400, "expected JSON"),
    "not UTF-8": (INFER, b'{"id": "\xff"}', {}, 400, "expected JSON"),
    "a list": (INFER, [], {}, 400, "object"),
    "no inputs": (INFER, {}, {}, 400, "inputs"),
    "ragged": (INFER, changed(data=[[1] * 12, [1] * 11]), {}, 400, "ragged"),
    "transposed": (INFER, changed(data=[[1] * 2] * 12), {}, 400, "[12, 2]"),
    "deep": (INFER, b'{"inputs": ' + b"[" * 100_000, {}, 400, "nested too deeply"),
    "deep data": (INFER, changed(data=json.loads("[" * 90 + "]" * 90)), {}, 400, "tensor 'x'"),
    "text": (INFER, changed(data=["1"] * 24), {}, 400, "got a str"),
    "too few": (INFER, changed(data=[1]), {}, 400, "24 values"),
    "a missing value": (INFER, changed(data=[None] * 24), {}, 400, "NaN"),
    "a huge shape": (INFER, changed(shape=[2**62, 12]), {}, 400, "at most 65536"),
    "binary cut": (INFER, *binary(96, 95), 400, "96 bytes of binary data"),
    "binary left over": (INFER, *binary(96, 97), 400, "got 97"),
    "binary for another shape": (INFER, *binary(48, 48), 400, "96 bytes for FP32"),
    "header too long": (INFER, *binary(96, 96, 9999), 400, "got 9999"),
    "header no number": (INFER, *binary(96, 96, "-1"), 400, "a number of bytes"),
    "too large": (INFER, bytes(3 << 20), {}, 413, "over the limit"),
    "too large unpacked": (
        INFER,
        gzip.compress(bytes(9 << 20)),
        {"Content-Encoding": "gzip"},
        413,
        "limit",
    ),
    "a version": ("/v2/models/linear/versions/2/infer", v2_body(X), {}, 404, "'2'"),
    "a name with a line break": (
        "/v2/models/a%0A%1B%3Cb%3E/infer",
        v2_body(X),
        {},
        404,
        r"'a\n\x1b<b>'",
    ),
    "raw, of two rows": (INFER, X[:2].tobytes(), RAW, 400, "48 bytes for FP32"),
    "raw, to a table": ("/v2/models/bundle-v3/infer", bytes(4), RAW, 400, "send the JSON"),
    "not gzip": (INFER, b"{}", {"Content-Encoding": "gzip"}, 400, "cannot be read"),
    "gzip cut": (INFER, gzip.compress(b"{}")[:-9], {"Content-Encoding": "gzip"}, 400, "cut short"),
    "brotli": (INFER, b"{}", {"Content-Encoding": "br"}, 400, "gzip or deflate"),
    "v1 another column": (PREDICT, {"inputs": {"z": [[1] * 12]}}, {}, 400, "['z']"),
    "v1 without rows": (PREDICT, {"rows": [1]}, {}, 400, "'instances'"),
    "v1 empty": (PREDICT, {"instances": []}, {}, 400, "N >= 1"),
    "v1 ragged": (PREDICT, {"instances": [[1] * 12, [1]]}, {}, 400, "[N, 12]"),
    "v1 unknown": ("/v1/models/other:predict", {"instances": [1]}, {}, 404, "'other'"),
}


def test_bad_requests_get_their_cause_and_harm_no_other(server, expected):
    def good(_):
        return outputs_of(send(server.http, INFER, v2_body(X))[1])["guard_brittle"].tolist()

    before = server.metric("guard_requests_total")
    with ThreadPoolExecutor(8) as pool:
        others = pool.map(good, range(40))
        for name, (path, body, headers, status, cause) in BAD.items():
            found, document = send(server.http, path, body, headers)
            assert (found, cause in document["error"]) == (status, True), (name, document)
        assert list(others) == [expected.brittle.tolist()] * 40
    assert server.metric("guard_requests_total") == before + 40 + len(BAD)
    assert server.metric("guard_requests_total", code="INTERNAL") == 0


@pytest.mark.slow
def test_clients_that_stall_are_timed_out_and_harm_no_other(server):
    start = f"POST {INFER} HTTP/1.1\r\nHost: a\r\n".encode()
    stalls = [(server.http, b""), (server.http, start), (server.metrics, b"")]
    stalls += [(server.http, start + b"Content-Length: 2000000\r\n\r\n{")] * 20
    sockets = []
    for address, sent in stalls:
        host, port = address.split(":")
        sockets.append(socket.create_connection((host, port), timeout=30))
        sockets[-1].sendall(sent)
    time.sleep(0.2)
    assert send(server.http, INFER, v2_body(X), timeout=5)[0] == 200
    assert [each.recv(12) for each in sockets] == [b""] * 3 + [b"HTTP/1.1 408"] * 20
    for each in sockets:
        each.close()


@pytest.mark.slow
def test_it_shares_the_capture_and_drains_with_grpc(linear, tmp_path):
    with serving(linear.bundle, *REST, "--capture", tmp_path, "--drain-seconds", 2) as server:
        server.process.terminate()
        eventually(lambda: send(server.http, "/v2/health/ready") == (503, {"ready": False}))
        assert send(server.http, PREDICT, {"instances": X.tolist()})[0] == 200
        assert server.process.wait(30) == 0
    assert len(list(tmp_path.rglob("*.npy"))) == len(X)
