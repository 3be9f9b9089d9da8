"""JSON in pieces, against the standard library and numpy."""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from guard import GuardError
from guard.protocol.infer_types import Tensor
from guard.protocol.json_reading import PIECE_BYTES, JsonReader, LongList
from guard.protocol.json_tensors import TensorBuilder
from guard.protocol.json_writing import LongJson, NamedRows, values_of, write_json
from guard.tensors import DATATYPES, DTYPES
from support.tensors import tensors

awkward = st.text('a"\\,:[]{} é\n', max_size=6)
leaves = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | awkward
documents = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.dictionaries(awkward, inner), max_leaves=20
)
# Parsers differ on integers past 64 bits, and on -0.
AS_FLOATS = dict.fromkeys(("parse_int", "parse_float"), lambda text: float(text) + 0)
pieces = st.integers(2, 40) | st.just(PIECE_BYTES)


def reader_of(text, piece_bytes=PIECE_BYTES, passes_on=False, reserve=lambda _: None):
    options = {"passes_on": passes_on, "unique_keys": passes_on, "piece_bytes": piece_bytes}
    return JsonReader(text.encode(), reserve, **options)


def parsed(text, *options):
    reader = reader_of(text, *options)

    async def whole(value):
        if isinstance(value, LongList):
            items = [await whole(item) async for run in reader.runs(value) for item in run]
            assert len(items) == len(value)
            return items
        if isinstance(value, dict):
            return {key: await whole(item) for key, item in value.items()}
        return value

    async def read():
        return await whole(await reader.read())

    return asyncio.run(read())


def as_array(text, datatype, piece_bytes=PIECE_BYTES):
    async def read():
        reader = reader_of(text, piece_bytes)
        values = TensorBuilder(reader, datatype)
        await values.add(await reader.read())
        return Tensor("t", values.datatype, values.shape, values.content()).array()

    return asyncio.run(read())


@given(documents, pieces, st.sampled_from([None, 1]), st.booleans())
def test_any_document_is_read_as_python_reads_it(document, piece_bytes, indent, passes_on):
    text = json.dumps(document, indent=indent)
    assert json.dumps(parsed(text, piece_bytes, passes_on), indent=indent) == text


@given(documents, pieces, st.integers(0, 999), st.sampled_from(["", *'",:[]{}\\1 ', ",,"]))
def test_a_damaged_document_is_refused_if_python_refuses_it(document, piece_bytes, at, put):
    text = json.dumps([document, document])
    at %= len(text)
    text = text[:at] + put + text[at + 1 :]
    try:
        expected = json.loads(text, **AS_FLOATS)
    except ValueError:
        with pytest.raises(GuardError, match="expected JSON"):
            parsed(text, piece_bytes)
    else:
        found = json.loads(json.dumps(parsed(text, piece_bytes)), **AS_FLOATS)
        assert json.dumps(found) == json.dumps(expected)


@pytest.mark.parametrize("piece_bytes", [4, 16, PIECE_BYTES])
@pytest.mark.parametrize(
    "text",
    [
        '{"a": [1, 2], "b": ":", "a": [3, 4]}',
        '{"inputs": [{"data": [1], "d\\u0061ta" : [2]}]}',
        '{"b": [0, [{"a": NaN, "a": 1}]]}',
    ],
)
def test_what_is_passed_on_has_no_key_twice(text, piece_bytes):
    with pytest.raises(GuardError, match="twice in one object"):
        parsed(text, piece_bytes, True)
    assert parsed(text, piece_bytes, False) == json.loads(text)


@given(arrays(st.sampled_from(list(DTYPES.values())), array_shapes(max_side=6)), pieces)
def test_every_type_of_number_is_read_exactly(array, piece_bytes):
    found = as_array(json.dumps(array.tolist()), DATATYPES[array.dtype], piece_bytes)
    np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize("piece_bytes", [32, PIECE_BYTES])
@pytest.mark.parametrize(
    ("datatype", "last", "expected"),
    [
        ("FP32", "NaN", np.nan),
        ("FP32", "null", np.nan),
        ("FP32", "-Infinity", -np.inf),
        ("FP32", "1e39", np.inf),
        ("FP64", "1e999", np.inf),
        ("FP64", "0.1", 0.1),
        ("FP64", str(10**30), 1e30),
        ("INT64", str(2**53 + 1), 2**53 + 1),
        ("UINT64", str(2**64 - 1), 2**64 - 1),
        ("FP32", "true", "got a bool"),
        ("FP32", '"1.5"', "got a str"),
        ("FP32", '"12345678"', "got a str"),
        ("FP32", "[1.5]", "ragged"),
        ("INT64", "1.5", "got a float"),
        ("INT64", str(2**63), "tensor 't'"),
        ("UINT64", str(2**64), "past their range"),
        ("UINT8", "256", "tensor 't'"),
    ],
)
def test_one_unusual_value_among_many(datatype, last, expected, piece_bytes):
    text = "[" + ("2.0," if datatype.startswith("FP") else "2,") * 40 + last + "]"
    if isinstance(expected, str):
        with pytest.raises(GuardError, match=expected):
            as_array(text, datatype, piece_bytes)
    else:
        truth = np.array([2] * 40 + [expected], DTYPES[datatype])
        np.testing.assert_array_equal(as_array(text, datatype, piece_bytes), truth, strict=True)


@pytest.mark.parametrize("piece_bytes", [8, 64, PIECE_BYTES])
def test_ragged_lists_are_refused_though_their_values_add_up(piece_bytes):
    rows = [[1.0] * 10] * 4 + [[1.0] * 9, [1.0] * 11]
    with pytest.raises(GuardError, match="ragged"):
        as_array(json.dumps(rows), "FP32", piece_bytes)


def test_whole_numbers_of_an_unknown_type_become_floats_at_the_first_fraction():
    assert as_array(json.dumps([*range(50)]), None, 16).dtype == np.int64
    assert as_array(json.dumps([*range(50), 0.5]), None, 16).tolist() == [*range(50), 0.5]


@given(tensors, st.booleans())
def test_a_tensor_is_written_as_its_lists(array, flat):
    text = write_json(values_of(Tensor.of("t", array), flat=flat))
    if array.dtype.kind == "f":
        array = np.where(np.isfinite(array), array, None)
    assert json.loads(text) == (array.ravel() if flat else array).tolist()


def test_a_long_text_is_written_in_pieces_that_add_up():
    wide = np.random.default_rng(0).normal(size=(3, 40_000))
    tall = np.arange(90_000).reshape(-1, 3)
    rows = NamedRows({"a": tall, "b": tall[:, 0]})
    texts = list(LongJson({"k": [{"wide": wide}], "rows": rows}, write_json))
    assert max(map(len, texts)) < 4 * PIECE_BYTES < sum(map(len, texts))
    assert json.loads(b"".join(texts)) == {
        "k": [{"wide": wide.tolist()}],
        "rows": [{"a": row, "b": row[0]} for row in tall.tolist()],
    }
