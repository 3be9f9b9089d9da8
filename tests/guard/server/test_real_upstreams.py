"""The sidecar in front of real servers. `make peers` installs them."""

import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http

from guard import Client, Guard
from servers.launch import PEERS, launched
from support.graphs import random_rows
from support.outside import absent
from support.rest import INFER, PREDICT, REST, outputs_of, send, v2_body
from support.running import serving, triton_input
from support.wire import call, infer, infer_request, stream

pytestmark = pytest.mark.slow

X = random_rows(40, seed=4)


@pytest.fixture(scope="module", params=["mlserver", "kserve", "triton"])
def peer(request, linear):
    if not (PEERS / request.param / ".installed").exists():
        absent(f"needs {request.param}: run `make peers`")
    with launched(request.param, linear.bundle) as upstream:
        yield request.param, upstream


@pytest.fixture(scope="module")
def pair(peer, linear):
    with serving(linear.bundle, *REST, "--upstream", peer[1].address) as sidecar:
        yield peer[1].address, sidecar


def test_a_client_changes_only_the_address(pair, linear):
    upstream, sidecar = pair
    with (
        triton.InferenceServerClient(upstream) as direct,
        triton.InferenceServerClient(sidecar.grpc) as guarded,
    ):
        before, after = (
            client.infer("linear", [triton_input("x", X)]) for client in (direct, guarded)
        )
        np.testing.assert_array_equal(after.as_numpy("y"), before.as_numpy("y"))
        expected = Guard.load(linear.bundle).predict(X).brittle
        assert 0 < expected.sum() < len(X)
        assert after.as_numpy("guard_brittle").tolist() == expected.tolist()

        assert guarded.is_server_ready()
        assert guarded.is_model_ready("linear")
        assert guarded.get_server_metadata() == direct.get_server_metadata()
        theirs, ours = (
            [t.name for t in c.get_model_metadata("linear").outputs] for c in (direct, guarded)
        )
        assert ours[: len(theirs) + 1] == [*theirs, "guard_brittle"]

        failures = []
        for client in (direct, guarded):
            with pytest.raises(triton.InferenceServerException) as failure:
                client.infer("other", [triton_input("x", X)])
            failures.append(str(failure.value))
        assert failures[0] == failures[1]
    assert sidecar.metric("guard_calibration_stale") == 0


def test_typed_contents_named_outputs_streams_and_our_client(pair, linear):
    sidecar, expected = pair[1], Guard.load(linear.bundle).predict(X, eps=0.2).brittle.tolist()
    fields = {"outputs": ["guard_brittle"], "parameters": {"guard_eps": {"double_param": 0.2}}}
    reply = call(sidecar.grpc, infer_request(X, raw=False, **fields))
    (flags,) = reply.raw_output_contents or [o.contents.bool_contents for o in reply.outputs]
    assert list(map(bool, flags)) == expected
    for message in stream(sidecar.grpc, [infer_request(X, **fields)] * 3):
        assert (
            triton.InferResult(message.infer_response).as_numpy("guard_brittle").tolist()
            == expected
        )
    with Client(sidecar.grpc) as client:
        assert client.predict(client.prepare(X), eps=0.2).brittle.tolist() == expected


def assert_rest_clients_are_served(sidecar, linear):
    expected = Guard.load(linear.bundle).predict(X)
    with triton_http.InferenceServerClient(sidecar.http) as client:
        for binary in (True, False):
            tensor = triton_http.InferInput("x", list(X.shape), "FP32").set_data_from_numpy(
                X, binary
            )
            reply = client.infer("linear", [tensor])
            np.testing.assert_allclose(reply.as_numpy("y"), expected.outputs["y"], atol=1e-5)
            assert reply.as_numpy("guard_brittle").tolist() == expected.brittle.tolist()
        assert client.is_server_ready()
        assert client.is_model_ready("linear")
        assert client.get_model_metadata("linear")["outputs"][-1]["name"] == "guard_prediction"
        assert "guard_preprocessing" in client.get_model_config("linear")["parameters"]
    named = outputs_of(send(sidecar.http, INFER, v2_body(X, ["guard_brittle"]))[1])
    v1 = send(sidecar.http, PREDICT, {"instances": X.tolist()})[1]
    assert named["guard_brittle"].tolist() == v1["guard_brittle"] == expected.brittle.tolist()
    assert send(sidecar.http, "/v2/models/other/infer", v2_body(X))[0] in (400, 404, 500, 502)


def test_rest_clients_reach_its_grpc_port(pair, linear):
    assert_rest_clients_are_served(pair[1], linear)


def test_clients_of_both_kinds_reach_its_rest_port(peer, linear):
    expected = Guard.load(linear.bundle).predict(X).brittle.tolist()
    with serving(linear.bundle, *REST, "--upstream", f"http://{peer[1].http}") as sidecar:
        assert_rest_clients_are_served(sidecar, linear)
        for path in (INFER, "/v2/models/other/infer"):
            (theirs, direct), (ours, guarded) = (
                send(a, path, v2_body(X, id="1")) for a in (peer[1].http, sidecar.http)
            )
            assert (ours, guarded.get("outputs", [])[:1]) == (theirs, direct.get("outputs", []))
        assert infer(sidecar.grpc, X).as_numpy("guard_brittle").tolist() == expected
        with Client(sidecar.grpc) as client:
            assert client.predict(client.prepare(X)).brittle.tolist() == expected


@pytest.mark.parametrize("peer", ["kserve"], indirect=True)
def test_kserves_v1(peer, linear):
    flags = ["--upstream", f"http://{peer[1].http}", "--upstream-protocol", "v1"]
    with serving(linear.bundle, *REST, *flags) as sidecar:
        direct, guarded = (
            send(a, PREDICT, {"instances": X.tolist()})[1] for a in (peer[1].http, sidecar.http)
        )
        assert send(sidecar.http, "/v1/models/linear")[1]["ready"]
    assert guarded["predictions"] == direct["predictions"]
    assert guarded["guard_brittle"] == Guard.load(linear.bundle).predict(X).brittle.tolist()


@pytest.mark.parametrize("peer", ["triton"], indirect=True)
def test_tritons_own_top_classes(peer, pair, linear):
    top = {"name": "y", "parameters": {"classification": {"int64_param": 2}}}
    guarded = infer(pair[1].grpc, X, outputs=[top, "guard_brittle"])
    assert (
        guarded.as_numpy("y").tolist()
        == infer(peer[1].address, X, outputs=[top]).as_numpy("y").tolist()
    )
    assert (
        guarded.as_numpy("guard_brittle").tolist()
        == Guard.load(linear.bundle).predict(X).brittle.tolist()
    )
