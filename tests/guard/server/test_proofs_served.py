"""Proofs and examples for those who name them, on every transport, embedded and in a sidecar."""

import json
from dataclasses import replace

import grpc
import numpy as np
import pytest
from tritonclient.grpc import InferResult

import calibration
from guard import Client, Guard, GuardError
from guard.bundle.folder import read_bundle
from support.bundles import save_bundle
from support.forests import enumerated_margins, random_forest
from support.graphs import exact_margin, random_rows, run_onnx, save
from support.rest import REST, outputs_of, send, v2_body
from support.running import serving
from support.wire import MockUpstream, infer, infer_request, stream

pytestmark = pytest.mark.slow

EPS = 0.06
NAMED = ["guard_confirmed", "guard_proven", "guard_example"]
MODEL = random_forest(np.random.default_rng(3), features=3, outputs=3, trees=12)
X = np.float32(np.random.default_rng(1).uniform(1, 2, (1000, 3)))
MARGIN = enumerated_margins(
    MODEL, X[:150], lambda own, y: y.argmax(1) != own.argmax(), np.inf, 1, np.inf
)


def calibrated(folder, **options):
    sample = np.random.default_rng(2).uniform(1, 2, (40, 3))  # Too few for a statistical promise.
    calibration.calibrate(save(MODEL, folder), sample, eps=EPS, out=folder / "trees", **options)
    return folder / "trees"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return calibrated(tmp_path_factory.mktemp("trees"))


@pytest.fixture(scope="module")
def upstream():
    with MockUpstream(lambda x: run_onnx(MODEL, x)).listening() as running:
        yield running


@pytest.fixture(scope="module", params=["embedded", "sidecar"])
def served(request, bundle, upstream):
    flags = ["--upstream", upstream.address] if request.param == "sidecar" else []
    with serving(bundle, *REST, "--allow-examples", *flags) as server:
        yield server


def over_grpc(server, x, names):
    reply = infer(server.grpc, x, model="trees", outputs=names)
    return {name: reply.as_numpy(name) for name in names}


def over_a_stream(server, x, names):
    reply = stream(server.grpc, [infer_request(x, "trees", outputs=names)])[0].infer_response
    return {name: InferResult(reply).as_numpy(name) for name in names}


def over_rest(server, x, names):
    return outputs_of(send(server.http, "/v2/models/trees/infer", v2_body(x, names))[1])


def over_rest_v1(server, x, names):
    body = {"instances": x.tolist(), "parameters": {"guard_extra_outputs": ",".join(NAMED)}}
    _, reply = send(server.http, "/v1/models/trees:predict", body)
    return {name: np.array(reply[name]) for name in names}


def check(x, eps, brittle, confirmed, proven, example):
    truth = eps >= MARGIN
    assert 0 < truth.sum() < len(truth)
    assert brittle[: len(truth)].tolist() == truth.tolist()
    assert brittle.tolist() == confirmed.tolist() == (~proven).tolist()
    example = np.float32(example)
    assert np.abs(example - x).max() <= np.float32(eps)
    flipped = run_onnx(MODEL, example).argmax(1) != run_onnx(MODEL, x).argmax(1)
    assert flipped.tolist() == confirmed.tolist()


@pytest.mark.parametrize("transport", [over_grpc, over_a_stream, over_rest, over_rest_v1])
def test_a_thousand_rows_are_verified_on_every_transport(served, transport):
    names = ["guard_brittle", *NAMED]
    reply = transport(served, X, names)
    check(X, EPS, *(reply[name] for name in names))


@pytest.mark.parametrize("eps", [EPS, 0.15])
def test_python_gets_the_same_and_proves_again_at_another_eps(served, bundle, eps):
    with Client(served.grpc, "trees") as client:
        for each in (client, Guard.load(bundle)):
            found = each.predict(X, eps=eps, outputs=NAMED)
            check(X, eps, found.brittle, found.confirmed, found.proven, found.example)
            assert found.risk.tolist() == found.brittle.tolist()
            assert np.isfinite(found.margin).all()


def test_the_usual_reply_stays_and_its_flag_is_the_margin_against_the_threshold(served, bundle):
    reply = infer(served.grpc, X, model="trees")
    assert not {each.name for each in reply.get_response().outputs} & {*NAMED}
    threshold = json.loads((bundle / "manifest.json").read_text())["threshold"]
    assert (reply.as_numpy("guard_brittle") == (reply.as_numpy("guard_margin") <= threshold)).all()


def test_a_sidecar_proves_no_row_once_its_upstream_answers_some_otherwise(bundle):
    def drifted(x):
        return (
            run_onnx(MODEL, x)
            + np.float32([0.5, 0, 0]) * (x == X[:, None]).all(2)[::2].any(0)[:, None]
        )

    with (
        MockUpstream(drifted).listening() as upstream,
        serving(bundle, "--upstream", upstream.address) as sidecar,
    ):
        reply = over_grpc(sidecar, X[:150], ["guard_brittle", "guard_proven"])
    assert (MARGIN > EPS)[1::2].any()
    assert (reply["guard_proven"].any(), reply["guard_brittle"].all()) == (False, True)


def test_examples_are_refused_by_name_and_a_spent_budget_is_flagged_and_counted(tmp_path):
    model = random_forest(np.random.default_rng(0), features=3, outputs=3, trees=40)
    options = {"eps": 0.2, "max_nodes": 1, "out": tmp_path / "trees"}
    calibration.calibrate(save(model, tmp_path), X[:200], **options)
    with serving(tmp_path / "trees") as server:
        with pytest.raises(grpc.RpcError, match=r"guard_example.*--allow-examples") as refused:
            over_grpc(server, X, NAMED)
        assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        reply = over_grpc(server, X, ["guard_brittle", "guard_risk", *NAMED[:2]])
        undecided = ~reply["guard_confirmed"] & ~reply["guard_proven"]
        assert server.metric("guard_undecided_predictions_total") == undecided.sum() > 0
    assert reply["guard_brittle"][undecided].all()
    assert (reply["guard_risk"][undecided] > 0).all() & (reply["guard_risk"][undecided] < 1).all()


def test_trees_give_examples_whatever_their_scorer(tmp_path):
    sample = np.random.default_rng(2).uniform(1, 2, (400, 3))
    out = tmp_path / "trees"
    calibration.calibrate(save(MODEL, tmp_path), sample, eps=EPS, scorer="logit", out=out)
    found = Guard.load(out).predict(X, outputs=NAMED)
    check(X, EPS, found.confirmed, found.confirmed, found.proven, found.example)


def test_a_linear_models_rows_are_confirmed_or_proven_in_the_clients_units(linear):
    x = random_rows(300, seed=5)
    margin = exact_margin(linear.weight, linear.bias, x)
    with serving(linear.bundle, "--allow-examples") as server, Client(server.grpc) as client:
        found = client.predict(x, outputs=NAMED)
    assert found.proven.tolist() == (margin > linear.eps).tolist()
    assert found.confirmed.tolist() == (found.brittle & (margin <= linear.eps)).tolist()
    assert np.abs(found.example - x).max() <= linear.eps + 1e-6
    flipped = linear.logits(found.example).argmax(1) != found.prediction
    assert flipped.tolist() == found.confirmed.tolist()


def test_a_bundle_without_examples_says_why(linear, tmp_path):
    bundle = read_bundle(linear.bundle)
    verification = replace(bundle.manifest.verification, why_no_examples="it is too odd")
    save_bundle(bundle, tmp_path / "odd", verification=verification)
    with pytest.raises(GuardError, match="no guard_example, since it is too odd"):
        Guard.load(tmp_path / "odd").predict(random_rows(2), outputs=["guard_example"])
