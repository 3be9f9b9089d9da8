"""A sidecar in front of a REST upstream that records what reaches it."""

import http.client
import json
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest
import tritonclient.http as triton

from guard import Client, Guard
from support.graphs import random_rows
from support.rest import INFER, PREDICT, REST, MockRestUpstream, outputs_of, send, v2_body
from support.running import eventually, serving
from support.wire import call, infer, infer_request

pytestmark = pytest.mark.slow

TIMEOUT = "x-envoy-expected-rq-timeout-ms"
X = random_rows(40, seed=4)


@pytest.fixture(scope="module")
def both(linear):
    with (
        MockRestUpstream(linear.logits).listening() as upstream,
        serving(linear.bundle, *REST, "--upstream", upstream.address) as sidecar,
    ):
        yield upstream, sidecar


@pytest.fixture
def pair(both, linear):
    both[0].__init__(linear.logits)
    return both


@pytest.fixture(scope="module")
def flags(linear):
    return Guard.load(linear.bundle).predict(X).brittle.tolist()


def test_json_passes_as_it_came_with_its_headers_and_no_others_cookie(pair, flags):
    upstream, sidecar = pair
    body = json.dumps(v2_body(X, unknown={"kept": 1}), indent=1).encode()
    for _ in range(2):
        status, document = send(sidecar.http, INFER, body, {"Authorization": "Bearer x"})
    path, headers, received = upstream.calls[-1]
    assert (path, received, headers["authorization"]) == (INFER, body, "Bearer x")
    assert "cookie" not in map(str.lower, headers)
    assert (status, document["a"], np.shape(document["outputs"][0]["data"])) == (200, 1, (40, 5))
    assert outputs_of(document)["guard_brittle"].tolist() == flags


def test_an_upstream_that_lists_no_binary_extension_gets_json(pair, flags):
    upstream, sidecar = pair
    tensor = triton.InferInput("x", list(X.shape), "FP32").set_data_from_numpy(X)
    with triton.InferenceServerClient(sidecar.http) as client:
        reply = client.infer("linear", [tensor], parameters={"guard_eps": 0.06, "theirs": 1})
    assert reply.as_numpy("guard_brittle").tolist() == flags
    assert json.loads(upstream.calls[0][2])["parameters"] == {"theirs": 1}
    assert infer(sidecar.grpc, X, raw=False).as_numpy("guard_brittle").tolist() == flags
    with Client(sidecar.grpc) as client:
        assert client.predict(client.prepare(X)).brittle.tolist() == flags


def test_another_type_of_number_is_scored(pair, flags):
    body = v2_body(X)
    body["inputs"][0]["datatype"] = "FP64"
    assert outputs_of(send(pair[1].http, INFER, body)[1])["guard_brittle"].tolist() == flags


def test_its_errors_come_back_in_each_callers_terms(pair):
    upstream, sidecar = pair
    upstream.before_reply = lambda _: (403, {"error": "not you", "more": 1})
    assert send(sidecar.http, INFER, v2_body(X)) == (403, {"error": "not you", "more": 1})
    with pytest.raises(grpc.RpcError, match=r"(?s)PERMISSION_DENIED.*not you"):
        infer(sidecar.grpc, X)
    upstream.before_reply = lambda _: (200, "no reply of this protocol")
    assert send(sidecar.http, INFER, v2_body(X))[0] == 502


def test_other_models_pass_but_no_name_leads_around_the_guard(pair):
    upstream, sidecar = pair
    document = send(sidecar.http, "/v2/models/other/infer", v2_body(X))[1]
    assert list(outputs_of(document)) == ["y"]
    upstream.calls.clear()
    for name in ("linear/versions/1", "..", "other/../linear"):
        with pytest.raises(grpc.RpcError, match="cannot name a model"):
            call(sidecar.grpc, infer_request(X, name))
    assert send(sidecar.http, "/v2/models/linear%2Fversions%2F1/infer", v2_body(X))[0] == 400
    assert send(sidecar.http, "/v2/models/linear/generate", v2_body(X))[0] == 404
    assert upstream.calls == []


def test_a_long_request_keeps_its_values_when_it_is_edited(pair, linear):
    upstream, sidecar = pair
    body = v2_body(random_rows(3000), unknown=[2**70, np.inf])
    status, document = send(sidecar.http, INFER, body | {"parameters": {"guard_eps": 0.06}})
    assert (status, json.loads(upstream.calls[-1][2])) == (200, body)
    assert outputs_of(document)["y"].tolist() == linear.logits(random_rows(3000)).tolist()


def test_rows_under_a_repeated_key_do_not_reach_it(pair):
    body = json.dumps(v2_body(X[:1])).replace('"data"', f'"data": {X[1].tolist()}, "data"')
    status, document = send(pair[1].http, INFER, body.encode())
    assert (status, "'data' twice" in document["error"], pair[0].calls) == (400, True, [])


@pytest.mark.parametrize("is_reused", [False, True], ids=["new", "reused"])
def test_a_deadline_in_a_header_is_refused_before_the_body_on_a_usable_connection(pair, is_reused):
    upstream, sidecar = pair
    body, release = json.dumps(v2_body(X)).encode(), threading.Event()
    for seconds in (0, 0.2, 0.2):  # It is seen to slow down.
        upstream.before_reply = lambda _, seconds=seconds: time.sleep(seconds)
        assert send(sidecar.http, INFER, body)[0] == 200
    upstream.before_reply = lambda _: release.wait(30) and None

    def is_refused():
        caller.close()
        if is_reused:
            caller.request("POST", "/v2/nothing", b"{}", {TIMEOUT: 1})
            caller.getresponse().read()
        calls = len(upstream.calls)
        pool.submit(send, sidecar.http, INFER, body)
        eventually(lambda: len(upstream.calls) > calls)
        caller.putrequest("POST", INFER)
        caller.putheader("Content-Length", len(body))
        caller.putheader(TIMEOUT, 1)
        caller.endheaders()
        return select.select([caller.sock], [], [], 0.5)[0]

    before = sidecar.metric("guard_requests_total", model="linear", code="RESOURCE_EXHAUSTED")
    caller = http.client.HTTPConnection(sidecar.http, timeout=30)
    with ThreadPoolExecutor(64) as pool, closing(caller):
        try:
            eventually(is_refused, 15)
        finally:
            release.set()
        reply, first = caller.getresponse(), caller.sock
        assert (reply.status, b"too long for a deadline" in reply.read()) == (429, True)
        counted = sidecar.metric("guard_requests_total", model="linear", code="RESOURCE_EXHAUSTED")
        assert counted > before
        caller.send(body)
        caller.request("POST", INFER, body)
        assert (caller.getresponse().status, caller.sock) == (200, first)


@pytest.fixture(scope="module")
def both_in_v1(linear):
    with (
        MockRestUpstream(linear.logits).listening() as upstream,
        serving(
            linear.bundle, *REST, "--upstream", upstream.address, "--upstream-protocol=v1"
        ) as sidecar,
    ):
        yield upstream, sidecar


@pytest.fixture
def v1_pair(both_in_v1, linear):
    both_in_v1[0].__init__(linear.logits)
    return both_in_v1


@pytest.mark.parametrize("refused", ["null", "NaN"], ids=["TensorFlow Serving", "KServe"])
def test_a_missing_value_reaches_a_v1_upstream_in_the_form_that_it_takes(v1_pair, refused):
    upstream, sidecar = v1_pair
    upstream.before_reply = lambda body: (400, {}) if refused in json.dumps(body) else None
    x = X[:2].copy()
    x[0, 3] = np.nan
    assert infer(sidecar.grpc, x).as_numpy("guard_brittle")[0]
    received = [json.loads(body)["instances"] for *_, body in upstream.calls]
    np.testing.assert_array_equal(np.float32([r for r in received if len(r) == 2][-1]), x)


def test_columns_pass_to_a_v1_upstream_and_back(v1_pair, linear, flags):
    upstream, sidecar = v1_pair
    theirs = {"outputs": linear.logits(X).tolist()}
    upstream.before_reply = lambda body: (200, theirs) if "inputs" in body else None
    status, document = send(sidecar.http, PREDICT, {"inputs": {"x": X.tolist()}})
    assert (status, document["outputs"]) == (200, theirs["outputs"])
    assert document["guard_brittle"] == flags


def test_a_v1_upstream_keeps_its_reply_and_gains_our_keys(v1_pair, linear, flags):
    upstream, sidecar = v1_pair
    body = {"instances": X.tolist(), "signature_name": "kept"}
    status, document = send(sidecar.http, PREDICT, body | {"parameters": {"guard_eps": 0.06}})
    assert json.loads(upstream.calls[-1][2]) == body
    assert (status, document["a"], document["guard_brittle"]) == (200, 1, flags)
    assert document["predictions"] == linear.logits(X).tolist()
    assert infer(sidecar.grpc, X, outputs=["y"]).as_numpy("y").tolist() == document["predictions"]
    assert send(sidecar.http, "/v2/health/ready")[0] == 200
