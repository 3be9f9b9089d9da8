import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from tritonclient.grpc import InferResult, service_pb2

from guard import GuardError
from guard.protocol.codec import decode_tensor, encode_tensor, encode_typed, typed_to_raw
from guard.protocol.messages import ModelInferRequest, ModelInferResponse
from guard.tensors import DTYPES
from support.running import triton_input

tensors = arrays(st.sampled_from(list(DTYPES.values())), array_shapes(max_dims=4, max_side=3))


def tensor(**fields):
    return ModelInferRequest(inputs=[fields]).inputs[0]


@given(tensors)
def test_tritonclient_reads_what_we_write(array):
    reply = ModelInferResponse()
    encode_tensor(reply.outputs, reply.raw_output_contents, "t", array.T)
    theirs = InferResult(service_pb2.ModelInferResponse.FromString(reply.SerializeToString()))
    np.testing.assert_array_equal(theirs.as_numpy("t"), array.T, strict=True)


@given(tensors)
def test_we_read_what_tritonclient_writes(array):
    theirs = triton_input("t", array)
    request = service_pb2.ModelInferRequest(inputs=[theirs._get_tensor()])
    ours = ModelInferRequest.FromString(request.SerializeToString()).inputs[0]
    np.testing.assert_array_equal(decode_tensor(ours, theirs._get_content()), array, strict=True)


@given(tensors.filter(lambda array: array.dtype != np.float16))
def test_typed_contents_turn_into_the_raw_ones_that_tritonclient_reads(array):
    reply = ModelInferResponse()
    encode_typed(reply.outputs, "t", array)
    reply.raw_output_contents.append(typed_to_raw(reply.outputs[0]))
    theirs = InferResult(service_pb2.ModelInferResponse.FromString(reply.SerializeToString()))
    assert not theirs.get_output("t").HasField("contents")
    np.testing.assert_array_equal(theirs.as_numpy("t"), array, strict=True)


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
    array = decode_tensor(tensor(datatype=datatype, shape=[1, 2], contents={field: values}), None)
    assert (array.dtype, array.tolist()) == (DTYPES[datatype], [values])


@given(
    datatype=st.sampled_from([*DTYPES, "BYTES", ""]),
    shape=st.lists(st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1), max_size=4),
    raw=st.none() | st.binary(max_size=8),
    values=st.lists(st.integers(-300, 300), max_size=3),
)
def test_any_tensor_is_decoded_to_its_shape_or_refused_by_name(datatype, shape, raw, values):
    message = tensor(name="t", datatype=datatype, shape=shape, contents={"int_contents": values})
    try:
        outcome = list(decode_tensor(message, raw).shape) == shape
    except GuardError as error:
        outcome = str(error).startswith("tensor 't': ")
    assert outcome
