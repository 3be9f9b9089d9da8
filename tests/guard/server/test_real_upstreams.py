"""The sidecar in front of real servers. `make peers` installs them."""

import numpy as np
import pytest
import tritonclient.grpc as triton

from guard import Client, Guard
from servers.launch import PEERS, launched
from support.graphs import random_rows
from support.outside import absent
from support.running import serving, triton_input
from support.wire import call, infer_request, stream

pytestmark = pytest.mark.slow

X = random_rows(40, seed=4)


@pytest.fixture(scope="module", params=["mlserver", "kserve", "triton"])
def pair(request, linear):
    if not (PEERS / request.param / ".installed").exists():
        absent(f"needs {request.param}: run `make peers`")
    with (
        launched(request.param, linear.bundle) as upstream,
        serving(linear.bundle, "--upstream", upstream.address) as sidecar,
    ):
        yield upstream.address, sidecar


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
