"""What a gRPC request will take once parsed. Its messages are tritonclient's."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2 as pb

from guard.errors import TooLargeError
from guard.protocol.grpc_codec import decode_request
from guard.protocol.parse_limits import MAX_FIELDS, parsed_bytes

MANY = MAX_FIELDS + 1


def serialised(**fields):
    return pb.ModelInferRequest(**fields).SerializeToString()


@pytest.mark.parametrize(
    "fields",
    [
        lambda: {"inputs": [{}] * MANY},
        lambda: {"outputs": [{}] * MANY},
        lambda: {"raw_input_contents": [b""] * MANY},
        lambda: {"inputs": [{"shape": [1] * MANY}]},
        lambda: {"parameters": {str(key): {} for key in range(MANY)}},
        lambda: {"outputs": [{"parameters": {str(key): {} for key in range(MANY)}}]},
    ],
)
def test_too_many_fields_are_refused(fields):
    with pytest.raises(TooLargeError, match="at most 100,000"):
        parsed_bytes(serialised(**fields()))


def test_a_table_of_ten_thousand_columns_is_taken():
    inputs = [{"name": f"c{n}", "datatype": "FP32", "shape": [1000, 1]} for n in range(10_000)]
    assert parsed_bytes(serialised(inputs=inputs, raw_input_contents=[b"1234"] * 10_000)) < 50e6


def test_only_what_grows_in_parsing_is_counted():
    count = 1 << 18

    def typed(**contents):
        return parsed_bytes(serialised(inputs=[{"contents": contents}]))

    assert parsed_bytes(serialised(raw_input_contents=[bytes(count)])) < 1000
    assert typed(fp32_contents=[1] * count) < 1000
    assert typed(int64_contents=[1] * count) > 8 * count
    assert typed(bytes_contents=[b""] * count) > 16 * count
    assert typed(fp32_contents=[1], bytes_contents=[b""] * count) > 16 * count


@given(st.binary(max_size=40))
def test_malformed_bytes_are_left_to_the_parser(tail):
    with contextlib.suppress(TooLargeError):
        assert parsed_bytes(serialised(id="x" * 70_000) + tail) > 0


@pytest.mark.parametrize("count", [1, 15, 16, 31, 32, 2047, 2048, 4095, 4096])
@pytest.mark.parametrize("bits", [32, 64])
def test_typed_floats_are_read_whatever_the_bytes_of_their_length(count, bits):
    x = np.random.default_rng(0).normal(size=count).astype(f"float{bits}")
    tensor = {"datatype": f"FP{bits}", "shape": [count], "contents": {f"fp{bits}_contents": x}}
    read = decode_request(serialised(inputs=[tensor])).inputs[0].array()
    np.testing.assert_array_equal(read, x, strict=True)
