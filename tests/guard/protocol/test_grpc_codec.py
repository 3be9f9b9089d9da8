import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import InferenceServerClient, InferResult, service_pb2

from guard import GuardError
from guard.protocol.grpc_codec import decode_reply, decode_request, encode_reply, encode_request
from guard.protocol.infer_types import InferReply, InferRequest, Tensor
from guard.tensors import DTYPES
from support.running import triton_input
from support.tensors import tensors
from support.wire import MockUpstream, infer_request


def decoded(raw=None, **fields):
    request = service_pb2.ModelInferRequest(inputs=[fields])
    request.raw_input_contents.extend([] if raw is None else [raw])
    return decode_request(request.SerializeToString()).inputs[0].array()


def as_tritonclient_reads(payload):
    theirs = InferResult(service_pb2.ModelInferResponse.FromString(payload))
    assert not theirs.get_output("t").HasField("contents")
    array = theirs.as_numpy("t")
    return np.vectorize(bytes.decode, [object])(array) if array.dtype == object else array


@given(tensors)
def test_tritonclient_reads_what_we_write(array):
    payload = encode_reply(InferReply("m", [Tensor.of("t", array.T)]), None)
    np.testing.assert_array_equal(as_tritonclient_reads(payload), array.T, strict=True)


@pytest.fixture(scope="module")
def as_tritonclient_writes():
    """A function from an array to the request that tritonclient puts on the wire for it."""
    payloads = []

    class Recording(MockUpstream):
        def ModelInfer(self, payload, _):
            payloads.append(payload)
            return b""

    with Recording(None).listening() as server, InferenceServerClient(server.address) as client:

        def write(array):
            client.infer("m", [triton_input("t", array)])
            return payloads.pop()

        yield write


@given(tensors)
def test_we_read_what_tritonclient_writes(as_tritonclient_writes, array):
    (ours,) = decode_request(as_tritonclient_writes(array)).inputs
    np.testing.assert_array_equal(ours.array(), array, strict=True)


@given(tensors.filter(lambda array: array.dtype != np.float16))
def test_typed_contents_turn_into_the_raw_ones_that_tritonclient_reads(array):
    request = InferRequest("m", [Tensor.of("t", array)])
    # A request's inputs have the field number of a reply's outputs.
    reply = decode_reply(encode_request(request, typed=True))
    assert not reply.source.is_raw
    payload = encode_reply(reply, decode_request(encode_request(request)))
    np.testing.assert_array_equal(as_tritonclient_reads(payload), array, strict=True)


def test_bfloat16_is_read_as_float32():
    assert decoded(b"\xc0\x3f\x20\xc1", datatype="BF16", shape=[2]).tolist() == [1.5, -10]


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("INT64", "int64_contents", [-(2**63), 1]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP32", "fp32_contents", [0.5, -2]),
        ("FP64", "fp64_contents", [0.1, 1e300]),
    ],
)
def test_typed_contents(datatype, field, values):
    array = decoded(datatype=datatype, shape=[1, 2], contents={field: values})
    assert (array.dtype, array.tolist()) == (DTYPES[datatype], [values])


@given(
    datatype=st.sampled_from([*DTYPES, "BYTES", ""]),
    shape=st.lists(st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1), max_size=4),
    raw=st.none() | st.binary(max_size=8),
    values=st.lists(st.integers(-300, 300), max_size=3),
)
def test_any_tensor_is_decoded_to_its_shape_or_refused_by_name(datatype, shape, raw, values):
    fields = {"datatype": datatype, "shape": shape, "contents": {"int_contents": values}}
    try:
        outcome = list(decoded(raw, name="t", **fields).shape) == shape
    except GuardError as error:
        outcome = str(error).startswith("tensor 't': ")
    assert outcome


def test_requests_that_share_a_head_keep_their_own_ids_and_rows():
    def request(name, value):
        x = np.full((1, 2), value, np.float32)
        return decode_request(infer_request(x, id=name).SerializeToString())

    requests = [request("a", 1), request("", 2), request("b", 3)]
    assert [(each.id, each.inputs[0].array()[0, 0]) for each in requests] == [
        ("a", 1), ("", 2), ("b", 3)
    ]  # fmt: skip


@pytest.mark.parametrize("entries", [1, 2])
def test_our_outputs_follow_an_upstreams_only_if_its_raw_contents_line_up(entries):
    theirs = service_pb2.ModelInferResponse(
        outputs=[{"name": "y", "datatype": "BOOL", "shape": [1]}],
        raw_output_contents=[b"\x00"] * entries,
    )
    reply = decode_reply(theirs.SerializeToString())
    reply.outputs.append(Tensor.of("t", np.array([True])))
    if entries == 1:
        assert as_tritonclient_reads(encode_reply(reply, None)).tolist() == [True]
    else:
        with pytest.raises(GuardError, match="one entry"):
            encode_reply(reply, None)
