"""ModelInfer on a real server process, through tritonclient."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc

from guard import Client, Guard, GuardError
from support.graphs import random_rows
from support.running import triton_input

GUARD_OUTPUTS = {
    "guard_brittle": np.bool_,
    "guard_margin": np.float32,
    "guard_risk": np.float32,
    "guard_logit_margin": np.float32,
    "guard_prediction": np.int64,
}
ROW = random_rows(1).tobytes()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc) as connected:
        yield connected


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc) as connected:
        yield connected


def request(tensor=None, **fields):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 12], **(tensor or {})}]
    fields = {"model_name": "linear", "inputs": inputs, "raw_input_contents": [ROW], **fields}
    return service_pb2.ModelInferRequest(**fields).SerializeToString()


def send(channel, payload):
    call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    return triton.InferResult(service_pb2.ModelInferResponse.FromString(call(payload, timeout=30)))


def test_a_reply_holds_the_models_output_and_the_guards(client, linear):
    x = random_rows(300, seed=3)
    reply = client.infer("linear", [triton_input("x", x)], request_id="abc")
    logits = x @ linear.weight + linear.bias

    assert reply.get_response().id == "abc"
    assert [output.name for output in reply.get_response().outputs] == ["y", *GUARD_OUTPUTS]
    for name, dtype in GUARD_OUTPUTS.items():
        assert (reply.as_numpy(name).dtype, reply.as_numpy(name).shape) == (dtype, (300,))
    np.testing.assert_allclose(reply.as_numpy("y"), logits, atol=1e-4)
    np.testing.assert_array_equal(reply.as_numpy("guard_prediction"), logits.argmax(1))
    gaps = np.diff(np.sort(logits))[:, -1]
    np.testing.assert_allclose(reply.as_numpy("guard_logit_margin"), gaps, atol=1e-4)
    offline = Guard.load(linear.bundle).predict(x)
    np.testing.assert_array_equal(reply.as_numpy("guard_brittle"), offline.brittle)


def test_concurrent_callers_each_get_their_own_rows_id_and_outputs(client, channel, linear):
    def call(number):
        if number % 7 == 0:
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                send(channel, request(raw_input_contents=[ROW[:-1]]))
        x = random_rows(1 + number % 3, seed=number)
        names = ["y", *list(GUARD_OUTPUTS)[: number % 5]][::-1]
        reply = client.infer(
            "linear",
            [triton_input("x", x)],
            outputs=list(map(triton.InferRequestedOutput, names)),
            request_id=str(number),
            parameters={"caller": number},
        )
        assert reply.get_response().id == str(number)
        assert [output.name for output in reply.get_response().outputs] == names
        np.testing.assert_allclose(reply.as_numpy("y"), x @ linear.weight + linear.bias, atol=1e-4)

    with ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(call, range(400)))) == 400


def test_typed_contents_get_the_same_raw_reply(channel):
    typed = {"contents": {"fp32_contents": random_rows(1)[0].tolist()}}
    reply = send(channel, request(typed, raw_input_contents=[]))
    assert reply.get_response() == send(channel, request()).get_response()


@pytest.mark.parametrize(
    ("payload", "expected", "came"),
    [
        (request({"name": "z"}), "'x'", "'z'"),
        (request({"name": "z" * 100_000}), "'x'", "'zzz"),
        (request(inputs=[]), "'x'", "[]"),
        (request({"datatype": "FP64"}), "FP32", "FP64"),
        (request({"shape": [12]}), "[N, 12]", "[12]"),
        (request({"shape": []}), "[N, 12]", "[]"),
        (request({"shape": [2, 6]}), "[N, 12]", "[2, 6]"),
        (request({"shape": [0, 12]}, raw_input_contents=[b""]), "N >= 1", "[0, 12]"),
        (request({"shape": [-1, 12]}), "N >= 1", "[-1, 12]"),
        (request({"shape": [2**60, 12]}), "at most 65536 rows", str(2**60)),
        (request(raw_input_contents=[ROW[:-1]]), "48 bytes", "47"),
        (request(raw_input_contents=[ROW, ROW]), "one entry", "2"),
        (request(raw_input_contents=[]), "12 values", "0"),
        (request({"contents": {"fp32_contents": [0] * 12}}), "raw or typed", "both"),
        (request(raw_input_contents=[np.full(12, np.nan, "f4").tobytes()]), "finite", "NaN"),
        (request(outputs=[{"name": "logits"}]), "guard_brittle", "'logits'"),
        (request()[:-5], "ModelInferRequest", "bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_says_what_was_expected_and_what_came(channel, payload, expected, came):
    with pytest.raises(grpc.RpcError) as refusal:
        send(channel, payload)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    before, after = refusal.value.details().split(", got ")
    assert expected in before
    assert came in after
    assert send(channel, request()).as_numpy("y").shape == (1, 5)


@pytest.mark.parametrize(
    "payload",
    [
        request({"parameters": {"shared_memory_region": {"string_param": "region"}}}),
        request(parameters={"guard_recall": {"double_param": 0.1}}),
        request({"parameters": {"guard_eps": {"double_param": 0.1}}}),
    ],
    ids=["shared memory", "ours but unknown", "guard_eps on a tensor"],
)
def test_a_parameter_that_would_change_the_answer_is_not_ignored(channel, payload):
    with pytest.raises(grpc.RpcError, match="is not supported") as refusal:
        send(channel, payload)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(("name", "version"), [("other", ""), ("", ""), ("linear", "2")])
def test_an_unknown_model_is_not_found(channel, name, version):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    for call in (
        lambda: send(channel, request(model_name=name, model_version=version)),
        lambda: stub.ModelMetadata(service_pb2.ModelMetadataRequest(name=name, version=version)),
        lambda: stub.ModelReady(service_pb2.ModelReadyRequest(name=name, version=version)),
    ):
        with pytest.raises(grpc.RpcError, match="'linear'") as refusal:
            call()
        assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


def test_logits_that_overflow_are_brittle(client):
    x = np.vstack([random_rows(1) * 100, np.full((1, 12), 3e38, np.float32)])
    reply = client.infer("linear", [triton_input("x", x)])
    assert not np.isfinite(reply.as_numpy("y")[1]).all()
    assert reply.as_numpy("guard_brittle").tolist() == [False, True]
    assert (reply.as_numpy("guard_margin")[1], reply.as_numpy("guard_risk")[1]) == (0, 1)


def test_tritonclient_can_inspect_the_server(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("linear", "1")
    assert client.get_server_metadata().name == "margin-guard"
    assert [model.name for model in client.get_model_repository_index().models] == ["linear"]
    metadata = client.get_model_metadata("linear")
    assert [(t.name, t.datatype, t.shape) for t in metadata.inputs] == [("x", "FP32", [-1, 12])]
    assert [tensor.name for tensor in metadata.outputs] == ["y", *GUARD_OUTPUTS]
    config = client.get_model_config("linear", as_json=True)["config"]
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": ["12"]}]


def test_our_client_equals_the_guard_in_process(server, linear):
    x, guard = random_rows(20).astype(np.float64), Guard.load(linear.bundle)
    with Client(server.grpc) as client:
        served = client.predict(client.prepare(x)).tensors()
    local = guard.predict(guard.prepare(x)).tensors()
    assert served.keys() == local.keys()
    for name, tensor in local.items():
        np.testing.assert_array_equal(served[name], tensor, strict=True)
    with Client(server.grpc, "other") as client, pytest.raises(GuardError, match="NOT_FOUND"):
        client.predict(x)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        (np.zeros((1, 12), np.uint8), "prepare"),
        (np.zeros(12), r"\[N, 12\]"),
        (np.full((1, 12), 1e300), "finite"),
    ],
)
def test_the_python_api_checks_a_batch_too(linear, batch, cause):
    with pytest.raises(GuardError, match=cause):
        Guard.load(linear.bundle).predict(batch)
