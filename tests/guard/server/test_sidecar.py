"""The sidecar, in front of a mock upstream that records what reaches it."""

import threading
from dataclasses import replace

import grpc
import numpy as np
import pytest
from onnx.helper import make_node
from tritonclient.grpc import InferResult
from tritonclient.grpc import service_pb2 as pb

import calibration
from guard import Client, Guard
from guard.bundle.folder import read_bundle
from support.bundles import save_bundle
from support.graphs import linear_model, make_model, random_rows, relu_model, run_onnx, save
from support.running import eventually, serving
from support.wire import SERVICE, MockUpstream, call, infer, infer_request, stream

OURS = ["guard_brittle", "guard_margin", "guard_risk", "guard_logit_margin", "guard_prediction"]
X = random_rows(200, seed=4)


@pytest.fixture(scope="module")
def both(linear):
    with (
        MockUpstream(linear.logits).listening() as upstream,
        serving(linear.bundle, "--upstream", upstream.address, "--probe-seconds", 1e5) as sidecar,
    ):
        yield upstream, sidecar


@pytest.fixture
def upstream(both, linear):
    both[0].__init__(linear.logits)
    eventually(lambda: not both[1].metric("guard_calibration_stale"))
    return both[0]


@pytest.fixture
def sidecar(both):
    return both[1]


def refusal(code, cause, function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    assert (caught.value.code().name, cause in caught.value.details()) == (code, True), caught.value
    return caught.value


@pytest.mark.parametrize("raw_reply", [True, False])
@pytest.mark.parametrize("raw_request", [True, False])
def test_a_reply_gains_the_embedded_verdicts_and_never_mixes_forms(
    upstream, sidecar, linear, raw_request, raw_reply
):
    upstream.raw = raw_reply
    reply = call(sidecar.grpc, infer_request(X, raw=raw_request, id="7"))
    expected = Guard.load(linear.bundle).predict(X)
    assert [output.name for output in reply.outputs] == ["note", "y", *OURS]
    assert (reply.id, reply.parameters["theirs"].string_param) == ("7", "kept")
    assert reply.SerializeToString().endswith(b"\xf8\x07\x2a")
    if raw_request or raw_reply:
        assert not any(output.contents.ListFields() for output in reply.outputs)
        assert InferResult(reply).as_numpy("note").tolist() == [b"\xff\xfe"]
        flags, margin = (InferResult(reply).as_numpy(name) for name in OURS[:2])
    else:
        assert not reply.raw_output_contents
        flags, margin = (
            reply.outputs[2].contents.bool_contents,
            reply.outputs[3].contents.fp32_contents,
        )
    assert list(flags) == expected.brittle.tolist()
    np.testing.assert_allclose(margin, expected.margin, atol=1e-5)


@pytest.mark.parametrize("eps", [None, "1/5"])
def test_the_upstream_sees_what_the_client_sent(upstream, sidecar, linear, eps):
    kinds = {"bool": True, "int64": -3, "string": "é", "double": 0.5, "uint64": 2**63}
    request = infer_request(X, parameters={k: {f"{k}_param": v} for k, v in kinds.items()})
    request.inputs.add(name="extra", datatype="BYTES", shape=[1])
    request.raw_input_contents.append(b"\x02\x00\x00\x00\xff\xfe")
    plain = request.SerializeToString() + b"\xf8\x07\x2a"
    ours = pb.ModelInferRequest(parameters={"guard_eps": {"string_param": eps}} if eps else {})
    headers = {"authorization": "Bearer x", "trace-bin": b"\xff\x00"}
    reply = call(
        sidecar.grpc, plain + ours.SerializeToString(), metadata=list(headers.items()), timeout=50
    )

    ((payload, seen, seconds_left),) = upstream.calls
    assert pb.ModelInferRequest.FromString(payload) == pb.ModelInferRequest.FromString(plain)
    assert payload == plain or (eps and payload.endswith(b"\xf8\x07\x2a"))
    assert headers.items() <= seen.items()
    assert 30 < seconds_left < 51
    expected = Guard.load(linear.bundle).predict(X, eps=eps and 0.2)
    assert InferResult(reply).as_numpy("guard_brittle").tolist() == expected.brittle.tolist()


def test_an_input_that_comes_twice_is_passed_on_and_uncovered_only_if_we_read_it(upstream, sidecar):
    request = infer_request(X, outputs=["guard_uncovered"])
    for _ in range(2):
        request.inputs.add(name="extra", datatype="BOOL", shape=[1])
        request.raw_input_contents.append(b"\x01")
    assert not InferResult(call(sidecar.grpc, request)).as_numpy("guard_uncovered").any()
    request.inputs[2].name = "x"
    assert InferResult(call(sidecar.grpc, request)).as_numpy("guard_uncovered").sum() == len(X)


def test_no_deadline_stays_none(upstream, sidecar):
    infer(sidecar.grpc, X)
    assert upstream.calls[0][2] > 1e9


def test_headers_trailers_and_statuses_come_back(upstream, sidecar):
    def answer(request, context):
        context.send_initial_metadata([("first", "1")])
        context.set_trailing_metadata([("last-bin", b"\xff")])
        if request.id:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "not you")

    upstream.before_reply = answer
    with grpc.insecure_channel(sidecar.grpc) as channel:
        method = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        _, passed = method.with_call(infer_request(X).SerializeToString())
    failed = refusal("PERMISSION_DENIED", "not you", infer, sidecar.grpc, X, id="1")
    for outcome in (passed, failed):
        assert ("first", "1") in outcome.initial_metadata()
        assert ("last-bin", b"\xff") in outcome.trailing_metadata()
    assert sidecar.metric("guard_requests_total", model="linear", code="PERMISSION_DENIED") == 1


def test_a_caller_that_gives_up_ends_the_upstreams_call(upstream, sidecar):
    arrived, ended = threading.Event(), threading.Event()
    upstream.before_reply = lambda _, c: (c.add_callback(ended.set), arrived.set(), ended.wait(30))
    with grpc.insecure_channel(sidecar.grpc) as channel:
        method = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        pending = method.future(infer_request(X).SerializeToString())
        assert arrived.wait(30)
        pending.cancel()
        assert ended.wait(30)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize(
    "outputs", [["y"], ["note"], ["guard_risk"], ["guard_brittle", "note", "guard_margin", "y"]]
)
def test_requested_outputs_are_all_that_comes_and_rows_count_anyway(
    upstream, sidecar, outputs, raw
):
    upstream.raw, before = raw, sidecar.metric("guard_predictions_total")
    reply = call(sidecar.grpc, infer_request(X, outputs=outputs, raw=raw))
    assert [output.name for output in reply.outputs] == outputs
    assert len(reply.raw_output_contents) == raw * len(outputs)
    assert sidecar.metric("guard_predictions_total") - before == len(X)
    if raw and "y" in outputs:
        np.testing.assert_array_equal(InferResult(reply).as_numpy("y"), upstream.scores(X))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (infer_request(X, outputs=["guard_other"]), "guard_other"),
        (infer_request(X).SerializeToString()[:-3], "ModelInferRequest"),
        (infer_request(X, parameters={"guard_eps": {"double_param": 9}}), "outside the range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_of_the_guard_itself_never_reaches_the_upstream(
    upstream, sidecar, request_, cause
):
    refusal("INVALID_ARGUMENT", cause, call, sidecar.grpc, request_)
    assert cause in stream(sidecar.grpc, [request_])[0].error_message
    assert upstream.calls == []


def test_a_method_that_we_do_not_know_might_predict_so_it_does_not_pass(upstream, sidecar):
    assert call(upstream.address, infer_request(X), "NewKindOfInfer").outputs
    refusal("UNIMPLEMENTED", "", call, sidecar.grpc, infer_request(X), "NewKindOfInfer")


def test_a_reply_that_cannot_be_scored_is_answered_and_uncovered(upstream, sidecar, linear):
    upstream.scores = lambda x: linear.logits(x)[1:]
    before = sidecar.metric("guard_uncovered_predictions_total", reason="unreadable")
    reply = infer(sidecar.grpc, X)
    np.testing.assert_array_equal(reply.as_numpy("y"), upstream.scores(X))
    assert reply.as_numpy("guard_brittle").tolist() == [True] * 200
    assert set(reply.as_numpy("guard_prediction")) == {-1}
    assert sidecar.metric("guard_uncovered_predictions_total", reason="unreadable") == before + 200


def test_shared_memory_passes_and_is_uncovered(upstream, sidecar):
    request = infer_request(X[:3], raw=False)
    request.inputs[0].parameters["shared_memory_region"].string_param = "theirs"
    reply = call(sidecar.grpc, request)
    assert upstream.calls[0][0] == request.SerializeToString()
    assert InferResult(reply).as_numpy("guard_brittle").tolist() == [True] * 3


@pytest.mark.parametrize("ranks", [True, False], ids=["as Triton", "as MLServer"])
def test_top_classes_come_as_the_upstream_gives_them_and_are_scored(
    upstream, sidecar, linear, ranks
):
    upstream.ranks = ranks
    top = {"name": "y", "parameters": {"classification": {"int64_param": 2}}}
    direct = infer(upstream.address, X, outputs=[top]).as_numpy("y")
    reply = infer(sidecar.grpc, X, outputs=[top, "guard_margin"])
    assert direct.shape == (200, 2 if ranks else 5)
    assert reply.as_numpy("y").tolist() == direct.tolist()
    expected = Guard.load(linear.bundle).predict(X).margin
    np.testing.assert_allclose(reply.as_numpy("guard_margin"), expected, atol=1e-4)


def test_an_upstream_that_takes_a_bare_row_is_probed_so_and_scored(linear):
    def bare_rows_only(request, context):
        if list(request.inputs[0].shape) != [12]:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no batch axis")

    expected = Guard.load(linear.bundle).predict(X[:20]).brittle.tolist()
    upstream = MockUpstream(linear.logits)
    upstream.before_reply = bare_rows_only
    with upstream.listening(), serving(linear.bundle, "--upstream", upstream.address) as sidecar:
        replies = [infer(sidecar.grpc, row) for row in X[:20]]
    assert [reply.as_numpy("guard_brittle").item() for reply in replies] == expected
    assert replies[0].as_numpy("y").shape == (5,)


def test_logits_that_are_not_finite_are_brittle(upstream, sidecar, linear):
    """The replayed rows get their own logits, so the last row stays covered."""
    broken = np.float32([[np.nan], [np.inf], [-np.inf], [0]]) * np.ones(5, np.float32)
    upstream.scores = lambda x: linear.logits(x) + (broken if len(x) == 4 else 0)
    clear = X[~Guard.load(linear.bundle).predict(X).brittle][:4]
    assert infer(sidecar.grpc, clear).as_numpy("guard_brittle").tolist() == [True] * 3 + [False]


def test_fp16_logits_are_scored_in_32_bits(upstream, sidecar):
    upstream.scores = lambda _: np.float16([[60000, -60000, -60000, -60000, -60000]])
    reply = infer(sidecar.grpc, X[:1], raw=False)
    assert reply.as_numpy("y").dtype == np.float16
    assert reply.as_numpy("guard_logit_margin").tolist() == [120000]


def test_other_models_pass_through(upstream, sidecar):
    request = infer_request(
        X[:1] * np.nan, "other", outputs=[{"name": "y", "parameters": {"classification": {}}}]
    )
    assert call(sidecar.grpc, request) == call(upstream.address, request)
    replies = stream(sidecar.grpc, [request] * 2, pb.ModelInferResponse)
    assert replies == [call(upstream.address, request)] * 4


def test_a_stream_is_scored_or_refused(upstream, sidecar):
    ours, other = infer_request(X), infer_request(X, "other")
    replies = stream(sidecar.grpc, [ours, other, ours])
    assert [len(reply.infer_response.outputs) for reply in replies] == [7, 2, 7]
    upstream.calls.clear()
    refusal(
        "INVALID_ARGUMENT",
        "opens with another model",
        stream,
        sidecar.grpc,
        [other, ours],
        pb.ModelInferResponse,
    )
    assert [payload for payload, *_ in upstream.calls] == [other.SerializeToString()]


def test_metadata_gains_our_outputs_and_our_client_works(upstream, sidecar, linear):
    def outputs(name):
        request = pb.ModelMetadataRequest(name=name)
        reply = call(sidecar.grpc, request, "ModelMetadata", pb.ModelMetadataResponse)
        return [output.name for output in reply.outputs]

    assert (outputs("linear"), outputs("other")) == (["y", *OURS], ["y"])
    with Client(sidecar.grpc) as client:
        assert len(client.predict(client.prepare(X))) == len(X)


def test_a_softmax_model(linear, tmp_path):
    model = linear_model(linear.weight, linear.bias, "Softmax")
    calibration.calibrate(save(model, tmp_path), random_rows(300), eps=0.1, out=tmp_path / "linear")
    with (
        MockUpstream(lambda x: run_onnx(model, x)).listening() as upstream,
        serving(tmp_path / "linear", "--upstream", upstream.address) as sidecar,
    ):
        margin = infer(sidecar.grpc, X).as_numpy("guard_margin")
    np.testing.assert_allclose(margin, Guard.load(tmp_path / "linear").predict(X).margin, atol=1e-5)


def test_a_cascade_bundle_serves_its_logits_only_scorer(cascade):
    with (
        MockUpstream(lambda x: run_onnx(relu_model(), x)).listening() as upstream,
        serving(cascade, "--upstream", upstream.address) as sidecar,
    ):
        assert 0 < infer(sidecar.grpc, X, model="cascade").as_numpy("guard_brittle").mean() < 1
        manifest = read_bundle(cascade).manifest
        labels = {"scorer": manifest.logits_only.scorer, "calibration_id": manifest.calibration_id}
        assert sidecar.metric("guard_calibration_info", **labels) == 1


def test_one_setting_covers_large_messages_both_ways_and_the_upstream(tmp_path):
    nodes = [make_node("GlobalAveragePool", ["x"], ["y"])]
    model = save(make_model(nodes, ["N", 3, "H", "W"], ["N", 3, 1, 1]), tmp_path)
    shades = np.random.default_rng(0).integers(256, size=(200, 1, 1, 3), dtype=np.uint8)
    calibration.calibrate(model, shades, eps=0.1, out=tmp_path / "linear")
    # The model takes any size, so the bundle can be widened, which spares a long attack.
    small, shape = read_bundle(tmp_path / "linear"), (3, 224, 224)
    probes = small.arrays("probes.npz")
    probes["input"] = np.tile(probes["input"], (1, 1, 224, 224))
    spec = replace(small.manifest.model, input=replace(small.manifest.model.input, row_shape=shape))
    save_bundle(small, tmp_path / "linear", probes, model=spec)
    x = np.zeros((14, 3, 224, 224), np.float32)
    with MockUpstream(lambda x: x.mean((2, 3))).listening() as upstream:
        for flags in ([], ["--upstream", upstream.address]):
            with serving(tmp_path / "linear", "--max-message-mb", 8, *flags) as server:
                assert infer(server.grpc, x[:7]).as_numpy("guard_brittle").shape == (7,)
                refusal("RESOURCE_EXHAUSTED", "", infer, server.grpc, x)
                if flags:
                    upstream.scores = lambda x: x
                    assert infer(server.grpc, x[:7], model="other").as_numpy("y").nbytes > 4 << 20
