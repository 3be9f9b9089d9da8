"""Habits of MLServer, Triton and their clients: flat columns, named classes, early open ports."""

from dataclasses import replace

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2 as pb

import calibration
from exact_table import feed, open_model
from guard.bundle.decision import DecisionRule
from guard.bundle.folder import read_bundle
from guard.server.core.top_classes import column_names
from guard.tensors import TensorSpec
from support.graphs import linear_model, random_linear, random_rows, save
from support.rest import REST, MockRestUpstream, outputs_of, send
from support.running import eventually, serving, triton_input
from support.tables import applicants, scorecard
from support.wire import MockUpstream, infer, listening

pytestmark = pytest.mark.slow

X = random_rows(20, seed=4)
NAMES = ("cat", "dog", "é:{}")


def test_columns_may_come_as_vectors(scorecard_bundle):
    session = open_model(scorecard())
    columns = feed(session, applicants(7, seed=4))
    (shares,) = session.run(None, columns)
    with (
        serving(scorecard_bundle, *REST) as server,
        triton.InferenceServerClient(server.grpc) as client,
    ):

        def ask(shape_of):
            inputs = [triton_input(n, shape_of(n, array)) for n, array in columns.items()]
            return client.infer("scorecard", inputs)

        first = next(iter(columns))
        usual = ask(lambda _, array: array).as_numpy("guard_margin")
        for reply in (ask(lambda _, a: a[:, 0]), ask(lambda n, a: a if n == first else a[:, 0])):
            np.testing.assert_allclose(reply.as_numpy("p"), shares, rtol=1e-6)
            assert reply.as_numpy("guard_margin").tolist() == usual.tolist()
        with pytest.raises(triton.InferenceServerException, match="as many rows in each input"):
            ask(lambda name, array: array[name == first :, 0])

        kinds = {t.name: t.datatype for t in client.get_model_metadata("scorecard").inputs}
        inputs = [
            {"name": name, "datatype": kinds[name], "shape": [7], "data": array[:, 0].tolist()}
            for name, array in columns.items()
        ]
        _, reply = send(server.http, "/v2/models/scorecard/infer", {"inputs": inputs})
    np.testing.assert_allclose(outputs_of(reply)["p"], shares, rtol=1e-6)


def test_a_wider_input_is_not_taken_for_a_column(server):
    with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
        infer(server.grpc, X[0])


def test_top_classes_have_the_users_names_or_in_a_sidecar_the_upstreams(tmp_path):
    weight, bias = random_linear(3)
    model, out = save(linear_model(weight, bias), tmp_path), tmp_path / "linear"
    calibration.calibrate(
        model, random_rows(600), eps=0.1, scorer="logit", class_names=NAMES, out=out
    )
    best = np.argsort(-(X @ weight + bias))[:, :2].ravel()

    def endings(server):
        top = {"name": "y", "parameters": {"classification": {"int64_param": 2}}}
        texts = infer(server.grpc, X, outputs=[top]).as_numpy("y")
        return [text.decode().partition(":")[2] for text in texts.ravel()]

    with serving(out) as server:
        assert endings(server) == [f"{n}:{NAMES[n]}" for n in best]
    with (
        MockUpstream(lambda x: np.float32(x @ weight + bias)).listening() as upstream,
        serving(out, "--upstream", upstream.address) as sidecar,
    ):
        assert endings(sidecar) == [f"{n}:label" for n in best]


@pytest.mark.parametrize(
    ("names", "width", "changes", "is_named"),
    [
        ("abc", 3, {}, True),
        ("ab", 2, {"classes": 2, "decision": DecisionRule((0.2,))}, True),
        ("abc", 3, {"decision": DecisionRule((0.2,), multi_label=True)}, True),
        ("abc", 6, {"decision": DecisionRule((0.2,), multi_label=True)}, False),
        ("ab", 1, {"classes": 2}, False),
        ("abc", 3, {"activation": "one_vs_one"}, False),
        ("abc", 2, {"classes": 2, "decision": DecisionRule((0.2, 0.6))}, False),
    ],
)
def test_only_columns_that_are_classes_are_named(linear, names, width, changes, is_named):
    manifest = read_bundle(linear.bundle).manifest
    outputs = (TensorSpec("y", "FP32", (width,)), TensorSpec("embedding", "FP32", (len(names),)))
    model = replace(manifest.model, **{"classes": 3, "outputs": outputs, **changes})
    found = column_names(replace(manifest, model=model, class_names=tuple(names)))
    assert found == ({"y": tuple(names)} if is_named else {})


class LoadingOverGrpc(MockUpstream):
    """Like MLServer, it has one status for a model that is loading and for a bad request."""

    is_loaded = takes_probes = False
    asked = 0

    def ModelInfer(self, payload, context):
        if not self.takes_probes:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "refused")
        return super().ModelInfer(payload, context)

    def ModelReady(self, *_):
        return pb.ModelReadyResponse(ready=readiness(self)).SerializeToString()

    def listening(self):
        methods = {
            name: grpc.unary_unary_rpc_method_handler(getattr(self, name))
            for name in ("ModelInfer", "ModelReady")
        }
        return listening(self, methods)


class LoadingOverRest(MockRestUpstream):
    is_loaded = takes_probes = False
    asked = 0

    def answer(self, path, headers, body):
        if path.endswith("/ready"):
            return (200 if readiness(self) else 400), {}
        if path.endswith("/infer") and not self.takes_probes:
            return 400, {"error": "refused"}
        return super().answer(path, headers, body)


def readiness(upstream):
    upstream.asked += 1
    return upstream.is_loaded


@pytest.mark.parametrize("kind", [LoadingOverGrpc, LoadingOverRest])
def test_a_sidecar_is_ready_only_once_its_upstream_has_loaded_the_model(linear, kind):
    with (
        kind(linear.logits).listening() as upstream,
        serving(linear.bundle, "--upstream", upstream.address) as sidecar,
    ):

        def state():
            return sidecar.http_status("/readyz"), sidecar.metric("guard_calibration_stale")

        eventually(lambda: upstream.asked >= 3, seconds=10)
        assert state() == (503, 0)
        upstream.is_loaded = True
        eventually(lambda: state() == (200, 1))
        upstream.takes_probes = True
        eventually(lambda: state() == (200, 0))
