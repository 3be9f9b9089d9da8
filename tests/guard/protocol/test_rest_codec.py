"""The REST codec, against tritonclient's and against any JSON at all."""

import asyncio
import json
import tracemalloc

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import np_to_triton_dtype

from guard import GuardError
from guard.bundle.folder import read_bundle
from guard.protocol import rest, rest_v1
from guard.protocol.infer_types import InferReply, InferRequest, Tensor
from guard.tensors import DTYPES
from support.outside import ROOT
from support.tensors import tensors

MODEL = read_bundle(ROOT / "tests/fixtures/bundle-v3").manifest.model
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
anything = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner)
)


def decode(body, passes_on=False):
    return asyncio.run(rest.decode_request("m", "", body, lambda _: None, passes_on=passes_on))


def decode_v1(body, model=MODEL):
    return asyncio.run(
        rest_v1.decode_request("m", "", body, model, lambda _: None, passes_on=False)
    )


def encode_reply(reply, request):
    text, binary = rest.write_reply(reply, request)
    return rest.Body(b"".join([text, *binary]), len(text) if binary else None)


def their_request(array, binary, outputs=None):
    tensor = triton.InferInput("t", list(array.shape), np_to_triton_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary)
    return rest.Body(*triton.InferenceServerClient.generate_request_body([tensor], outputs, "é\n"))


def finite(array):
    return np.nan_to_num(array, posinf=0, neginf=0) if array.dtype.kind == "f" else array


@given(tensors, st.booleans())
def test_we_read_what_tritonclient_writes(array, binary):
    request = decode(their_request(array, binary))
    assert request.id == "é\n"
    np.testing.assert_array_equal(request.inputs[0].array(), array, strict=True)


@given(tensors, st.booleans(), st.text())
def test_tritonclient_reads_what_we_write(array, binary, identity):
    array = array if binary else finite(array)
    wanted = [triton.InferRequestedOutput("t", binary)]
    request = decode(their_request(np.zeros(1), False, wanted))
    body = encode_reply(InferReply("m", [Tensor.of("t", array)], "1", identity), request)
    assert (body.header_length is not None) == binary
    theirs = triton.InferResult.from_response_body(body.content, header_length=body.header_length)
    found = theirs.as_numpy("t")
    if binary and array.dtype == object:
        found = np.vectorize(bytes.decode, [object])(found)
    np.testing.assert_array_equal(found, array, strict=True)
    assert theirs.get_response().get("id", "") == identity


@given(tensors, st.booleans())
def test_a_request_survives_its_way_to_an_upstream(array, binary):
    sent = InferRequest("m", [Tensor.of("t", finite(array))], parameters={"p": 1})
    received = decode(rest.encode_request(sent, binary))
    assert received.parameters == {"p": 1}
    np.testing.assert_array_equal(received.inputs[0].array(), finite(array), strict=True)


def test_what_json_cannot_hold_is_written_as_null():
    request = decode(rest.Body(b'{"inputs": []}'))
    reply = InferReply("m", [Tensor.of("t", np.float32([1, np.nan, -np.inf]))])
    assert json.loads(encode_reply(reply, request).content)["outputs"][0]["data"] == [
        1,
        None,
        None,
    ]


@given(
    datatype=st.sampled_from([*DTYPES, "BYTES"]) | anything,
    shape=st.lists(st.integers(-1, 3) | st.integers(), max_size=3) | anything,
    data=anything,
    size=st.none() | st.integers(-1, 9) | anything,
    binary=st.binary(max_size=8),
)
def test_any_tensor_is_decoded_to_its_shape_or_refused(datatype, shape, data, size, binary):
    tensor = {"name": "t", "datatype": datatype, "shape": shape, "data": data}
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": size}}]}).encode()
    try:
        request = decode(rest.Body(header + binary, len(header)))
        outcome = list(request.inputs[0].array().shape) == shape
    except GuardError as error:
        outcome = "expected" in str(error).lower() or "tensor 't'" in str(error)
    assert outcome


@given(anything | st.lists(st.dictionaries(st.sampled_from(MODEL.input_map.columns), anything)))
def test_any_instances_are_decoded_to_their_shapes_or_refused(instances):
    body = json.dumps({"instances": instances}).encode()
    for tensor in decode_v1(body).inputs:
        try:
            outcome = tensor.array().shape == tensor.shape
        except GuardError as error:
            outcome = str(error).startswith("tensor ")
        assert outcome


ROWS = b"[0,0]," * 70_000 + b"[0,no JSON]"
TENSOR = b'{"inputs": [{"name": "t", "datatype": "FP32", "shape": [%d, 2], "data": [%b]}]}'


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (decode_v1, b'{"instances": [%b]}' % ROWS),
        (decode_v1, b'{"inputs": [%b]}' % ROWS),
        (decode_v1, b'{"inputs": {"t": [%b]}}' % ROWS),
        (lambda text: decode(rest.Body(text)), TENSOR % (70_001, ROWS)),
    ],
    ids=["rows", "one column", "columns", "v2"],
)
def test_too_many_rows_are_refused_before_they_are_parsed(read, text):
    with pytest.raises(GuardError, match="at most 65536 rows"):
        read(text)


def test_the_limit_on_rows_is_none_on_the_values_of_a_row():
    for body in ({"instances": [[0.5] * 70_000]}, {"inputs": {"t": [[0.5] * 70_000]}}):
        assert decode_v1(json.dumps(body).encode()).inputs[0].shape == (1, 70_000)


def test_more_rows_than_the_shape_has_are_refused_before_they_are_parsed():
    with pytest.raises(GuardError, match="got 70001 items"):
        decode(rest.Body(TENSOR % (1, ROWS))).inputs[0].array()


@pytest.mark.parametrize("passes_on", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        TENSOR % (60_000, b",".join([b"[0,0]"] * 60_000)),
        json.dumps({"inputs": [], "parameters": {"p": [[[]] * 200] * 200}}).encode(),
        json.dumps({"inputs": [], "parameters": {f"{n}": [n] for n in range(30_000)}}).encode(),
        json.dumps({"inputs": [], "outputs": [{"name": f"{n}"} for n in range(9000)]}).encode(),
    ],
    ids=["values", "lists", "keys", "outputs"],
)
def test_a_request_reserves_the_memory_that_it_keeps(text, passes_on):
    async def read():
        tracemalloc.start()
        try:
            body = rest.Body(text)
            request = await rest.decode_request("m", "", body, reserved.append, passes_on=passes_on)
            return request, tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    reserved = []
    assert len(text) < asyncio.run(read())[1] < sum(reserved) + 4 * len(text)


@pytest.mark.parametrize("write", [rest_v1.write_request, lambda r: rest.write_request(r, False)])
def test_texts_on_their_way_to_json_reserve_the_memory_that_they_take(write):
    reserved = []
    texts = Tensor.of("t", np.arange(70_000).astype(str).astype(object))
    tracemalloc.start()
    try:
        write(InferRequest("m", [texts], reserve=reserved.append))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 5 * len(texts.raw()) < peak < sum(reserved)
