"""The shortcuts past the protobuf library, held against that library."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2 as pb

from guard.errors import GuardError
from guard.protocol.grpc_codec import decode_request, encode_reply
from guard.protocol.infer_types import InferReply, Tensor
from support.wire import infer_request

IDS = st.text(max_size=3) | st.text("%b\x1a:", max_size=4) | st.integers(120, 135).map("x".__mul__)
X = np.float32([[1, 2]])


@given(IDS, st.data())
def test_a_request_after_one_like_it_is_read_as_protobuf_reads_it(name, data):
    decode_request(infer_request(X, id="first").SerializeToString())
    payload = bytearray(infer_request(X + 1, id=name).SerializeToString())
    for _ in range(data.draw(st.integers(0, 1))):
        payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    try:
        ours = decode_request(bytes(payload))
    except GuardError:
        ours = None
    try:
        theirs = pb.ModelInferRequest.FromString(bytes(payload))
    except Exception:
        assert ours is None
        return
    assert (ours.model_name, ours.model_version) == (theirs.model_name, theirs.model_version)
    assert ours.id == theirs.id
    described = [(each.name, each.datatype, tuple(each.shape)) for each in theirs.inputs]
    assert [each[:3] for each in ours.inputs] == described
    if len(theirs.raw_input_contents) == len(described) == 1 and not callable(
        ours.inputs[0].content
    ):
        assert ours.inputs[0].raw() == theirs.raw_input_contents[0]


@given(IDS, IDS, st.lists(st.sampled_from([0, 1, 37, 127, 128, 4735, 16_383, 16_384]), max_size=3))
def test_a_reply_is_what_protobuf_would_write(name, request_id, sizes):
    """A size of 37 is the character %."""
    arrays = [np.full(size, ord("%"), np.uint8) for size in sizes]
    reply = InferReply(name, [Tensor.of(name, array) for array in arrays], "1", request_id)
    assert pb.ModelInferResponse.FromString(encode_reply(reply, None)) == pb.ModelInferResponse(
        model_name=name,
        model_version="1",
        id=request_id,
        outputs=[{"name": name, "datatype": "UINT8", "shape": [size]} for size in sizes],
        raw_output_contents=[array.tobytes() for array in arrays],
    )
