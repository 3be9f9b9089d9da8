"""A model that is no longer the calibrated one, and an upstream that comes and goes."""

import json
import subprocess

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb

from guard import Guard
from guard.bundle.folder import read_bundle
from support.bundles import save_bundle
from support.graphs import random_rows
from support.running import eventually, free_port, serving
from support.wire import MockUpstream, call, infer

pytestmark = pytest.mark.slow

X = random_rows(100, seed=4)
RARELY = ["--probe-seconds", 1e5]


def flags(server, **fields):
    return infer(server.grpc, X, **fields).as_numpy("guard_brittle")


@pytest.fixture
def usual(linear):
    return Guard.load(linear.bundle).predict(X).brittle.tolist()


@pytest.fixture
def retrained(linear):
    return lambda x: linear.logits(x) * np.float32(1.02)


def test_a_changed_model_is_noticed_logged_and_flagged_but_still_served(linear, usual, retrained):
    with MockUpstream(linear.logits).listening() as upstream:
        arguments = [linear.bundle, "--upstream", upstream.address, "--probe-seconds", 0.05]
        with serving(*arguments, stderr=subprocess.PIPE) as sidecar:
            assert (sidecar.metric("guard_calibration_stale"), flags(sidecar).tolist()) == (
                0,
                usual,
            )

            upstream.scores = retrained
            eventually(lambda: sidecar.metric("guard_calibration_stale") == 1)
            reply = infer(sidecar.grpc, X, parameters={"guard_eps": {"double_param": 0.03}})
            assert reply.as_numpy("guard_brittle").all()
            assert reply.as_numpy("guard_risk").min() == 1
            np.testing.assert_array_equal(reply.as_numpy("y"), retrained(X))
            assert sidecar.http_status("/readyz") == 200

            upstream.scores = linear.logits
            eventually(lambda: sidecar.metric("guard_calibration_stale") == 0)
            assert flags(sidecar).tolist() == usual
            assert sidecar.metric("guard_predictions_total") == 300  # Probes are no traffic.
            assert sidecar.metric("guard_uncovered_predictions_total", reason="stale_model") == 100
            sidecar.process.terminate()
            log = list(map(json.loads, sidecar.process.stderr))
    (error,) = (entry for entry in log if entry["level"] == "error")
    assert ("stale" in error["message"], error["model"]) == (True, "linear")


def test_another_number_of_classes_is_stale_from_the_start(linear):
    with (
        MockUpstream(lambda x: x).listening() as upstream,
        serving(linear.bundle, "--upstream", upstream.address) as sidecar,
    ):
        assert sidecar.metric("guard_calibration_stale") == 1
        reply = infer(sidecar.grpc, X)
        assert reply.as_numpy("guard_brittle").all()
        assert reply.as_numpy("guard_prediction").tolist() == X.argmax(1).tolist()


def test_each_version_must_pass_and_a_load_is_checked_at_once(linear, usual, retrained):
    options = [*RARELY, "--allow-model-control"]
    with (
        MockUpstream(linear.logits).listening() as upstream,
        serving(linear.bundle, "--upstream", upstream.address, *options) as sidecar,
    ):
        upstream.versions["2"] = retrained
        assert flags(sidecar, model_version="1").tolist() == usual
        assert flags(sidecar, model_version="2").all()
        assert flags(sidecar).tolist() == usual

        upstream.scores = retrained
        call(sidecar.grpc, pb.RepositoryModelLoadRequest(), "RepositoryModelLoad")
        eventually(lambda: sidecar.metric("guard_calibration_stale"))
        assert flags(sidecar).all()


def test_probes_fall_back_to_typed_contents_and_carry_their_header(linear, usual):
    def strict(request, context):
        if request.id == "guard-probe" and request.raw_input_contents:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "typed only")
        if request.id == "guard-probe" and ("key", "a=b c") not in context.invocation_metadata():
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "who?")

    with MockUpstream(linear.logits).listening() as upstream:
        upstream.before_reply = strict
        with serving(linear.bundle, "--upstream", upstream.address) as sidecar:
            assert flags(sidecar).all()
        header = ["--upstream-probe-header", "Key=a=b c"]
        with serving(linear.bundle, "--upstream", upstream.address, *header) as sidecar:
            assert flags(sidecar).tolist() == usual


def test_it_starts_before_its_upstream_and_checks_each_one_that_comes(linear, usual, retrained):
    port = free_port()
    with serving(linear.bundle, "--upstream", f"127.0.0.1:{port}", *RARELY) as sidecar:
        for scores, expected in ((linear.logits, usual), (retrained, [True] * len(X))):
            eventually(lambda: sidecar.http_status("/readyz") == 503)
            assert sidecar.http_status("/livez") == 200
            assert not call(sidecar.grpc, b"", "ServerReady", pb.ServerReadyResponse).ready
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                flags(sidecar)
            with MockUpstream(scores).listening(port):
                eventually(lambda: sidecar.http_status("/readyz") == 200)
                assert flags(sidecar).tolist() == expected


def test_an_embedded_model_that_computes_otherwise_is_stale_too(linear, tmp_path):
    bundle = read_bundle(linear.bundle)
    probes = bundle.arrays("probes.npz")
    save_bundle(bundle, tmp_path / "linear", probes | {"logits": probes["logits"] + 1})
    with serving(tmp_path / "linear") as server:
        assert server.metric("guard_calibration_stale") == 1
        assert flags(server).all()
