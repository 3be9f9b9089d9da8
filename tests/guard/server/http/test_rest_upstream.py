"""A sidecar in front of a REST upstream that records what reaches it."""

import json

import grpc
import numpy as np
import pytest
import tritonclient.http as triton

from guard import Client, Guard
from support.graphs import random_rows
from support.rest import INFER, PREDICT, REST, MockRestUpstream, outputs_of, send, v2_body
from support.running import serving
from support.wire import call, infer, infer_request

pytestmark = pytest.mark.slow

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


def test_a_v1_upstream_keeps_its_reply_and_gains_our_keys(linear, flags):
    with (
        MockRestUpstream(linear.logits).listening() as upstream,
        serving(
            linear.bundle, *REST, "--upstream", upstream.address, "--upstream-protocol=v1"
        ) as sidecar,
    ):
        body = {"instances": X.tolist(), "signature_name": "kept"}
        status, document = send(sidecar.http, PREDICT, body | {"parameters": {"guard_eps": 0.06}})
        assert json.loads(upstream.calls[-1][2]) == body
        assert (status, document["a"], document["guard_brittle"]) == (200, 1, flags)
        assert document["predictions"] == linear.logits(X).tolist()
        assert (
            infer(sidecar.grpc, X, outputs=["y"]).as_numpy("y").tolist() == document["predictions"]
        )
        assert send(sidecar.http, "/v2/health/ready")[0] == 200
