"""A table as people save it gives the clean one's rows, or a message that names the cause."""

import csv
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.data import text_encoding
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.data.result_files import to_csv
from calibration.data.tabular import parquet
from guard import GuardError
from guard.rows import numbers

NAMES = ("größe", "age", "depth (cm)")
X = np.array([[1.5, 30, -0.25], [1234.5, 41, 2e-5], [0.125, 7, 3]], np.float32)
FRAME = pd.DataFrame(X.astype(str).astype(float), columns=NAMES).assign(kind=["b", "a", "b"])
CLEAN = FRAME.to_csv(index=False)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
READING = Reading(label_column="kind", row_shape=(3,))


def read(folder, content, reading=READING, name="data.csv", limit=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(folder / name, limit, reading)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        GERMAN,
        "sep=;\n" + GERMAN.replace("1234,5", "1.234,5"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("-0.25", "\u22120.25"),
        FRAME.to_csv(index=False, decimal=","),
        FRAME.to_csv(index=False, sep="\t"),
        FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
        FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
        CLEAN.encode("utf-8-sig"),
        GERMAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n"),
        "Measurements, by site\n\n" + CLEAN,
        "Measurements;;;\nMade in May;2030;;\n;;;\n" + GERMAN,
        "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        FRAME.to_csv(),
        CLEAN + "Total,78,2.75,\n",
        CLEAN + ",,,\nSource: the office,,,\n",
        FRAME.reset_index(names="Unnamed: 0").to_csv(index=False),
        FRAME.reset_index(names="id").to_csv(index=False),
        FRAME.to_csv(index_label=False),
        FRAME[["kind", *NAMES]].to_csv(index=False),
        FRAME.to_parquet(),
        FRAME.set_axis(["p", "q", "r"]).astype({"kind": "category", "age": "Int64"}).to_parquet(),
    ],
    ids=range(25),
)
def test_each_form_gives_the_same_rows(tmp_path, content):
    dataset = read(tmp_path, content, name="DATA.CSV")
    np.testing.assert_array_equal(dataset.x[:], X)
    assert (dataset.columns, dataset.labels.tolist()) == (NAMES, [1, 0, 1])


@pytest.mark.parametrize("header", [False, ["0", "1", "2"]])
def test_a_table_without_names_loses_no_row(tmp_path, header):
    content = FRAME[list(NAMES)].to_csv(index=False, header=header)
    dataset = read(tmp_path, content, Reading(row_shape=(3,), columns=NAMES))
    np.testing.assert_array_equal(dataset.x[:], X)


def test_a_bundles_columns_are_found_in_any_order_among_others(tmp_path):
    content = FRAME.assign(note="x").iloc[:, ::-1].rename(columns={"age": "Age "}).to_csv()
    reading = Reading(row_shape=(3,), columns=NAMES)
    np.testing.assert_array_equal(read(tmp_path, content, reading).x[:], X)
    with pytest.raises(GuardError, match="no column 'age'"):
        read(tmp_path, FRAME.drop(columns="age").to_csv(), reading)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("41.0", "n/a"), "line 3, column 'age': 'n/a' is not a number"),
        ("Title\n\n" + CLEAN.replace("41.0", ""), "line 5, column 'age': the cell is empty"),
        (CLEAN.replace("41.0", "1e99"), "line 3, column 'age'.*infinite"),
        (CLEAN.replace("41.0", '"4,1"'), "line 3.*decimal mark"),
        (CLEAN.replace(",a\n", ",\n"), "line 3, column 'kind': the cell is empty"),
        (CLEAN + "1,2\n", "line 5"),
        (CLEAN + "1,2,3,a,5\n", "line 5"),
        (CLEAN + "1,2,3,a\n" * 300 + "1,2,3,a,5\n", "line 305"),
        (CLEAN + "Total,1,1,\n", "line 5: it looks like a summary.*--accept totals"),
        ('a,b,c,kind\n1,2,3,"x\ny"\n1,?,3,z\n', "line 4, column 'b'"),
        ("a,b,c,kind\n1,it came late and broke,3,x\n", "is free text"),
        ("a,b,c,kind\n1,rent,3,x\n1,own,3,x\n", "is text, where the model takes a number"),
        ('a,b,c,kind\n"1,234",2,3,a\n', "line 2.*'1,234' may have a decimal comma"),
        (CLEAN.replace("kind", "type"), "no column 'kind'"),
        (CLEAN.replace("age", "größe"), "2 columns 'größe'"),
        (FRAME.assign(site=[4, 4, 5]).to_csv(index=False), "4 columns of features.*--drop-columns"),
        (CLEAN.splitlines()[0], "holds no rows"),
        ("", "holds no table"),
        (CLEAN.encode("utf-16-le"), "not text in UTF-8"),
        (FRAME.replace(41, None).to_parquet(), "row 1, column 'age'"),
        (FRAME.to_parquet()[:-9], "is damaged"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_named_with_its_place(tmp_path, content, cause):
    with pytest.raises(GuardError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "spelling", ["", " ", "NA", "n/a", "NaN", "NULL", "None", "#N/A", "?", ".", "\\N"]
)
@pytest.mark.parametrize("content", [CLEAN, GERMAN], ids=["point", "comma"])
def test_each_spelling_of_a_missing_value_is_read_if_the_model_takes_one(
    tmp_path, content, spelling
):
    content = content.replace("41.0", spelling).replace("41,0", spelling)
    dataset = read(tmp_path, content, replace(READING, takes_missing=True))
    np.testing.assert_array_equal(dataset.x[:], np.where(X == 41, np.nan, X))
    assert (dataset.low, dataset.high) == (-0.25, 1234.5)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a,b,c\n1,2,3\n4,5,\n7,8\n", "line 4, column 'c': the line ends before this column"),
        ("a,b,c\n1,2,3\n4,-,6\n", "line 3, column 'b': '-' is not a number"),
        ("a,b,c\n1,2,3\n4,owner,6\n", "line 3, column 'b': 'owner' is not a number; repair"),
    ],
)
def test_other_faults_do_not_pass_for_missing_values(tmp_path, content, cause):
    with pytest.raises(GuardError, match=cause):
        read(tmp_path, content, Reading(takes_missing=True))


def test_one_row_needs_no_header(tmp_path):
    assert read(tmp_path, "1,2.5,3\n", Reading()).x[:].tolist() == [[1, 2.5, 3]]


def test_a_first_row_with_missing_values_is_no_header(tmp_path):
    assert len(read(tmp_path, "1,NA,NA\n4,5,6\n7,8,9\n", Reading(takes_missing=True))) == 3


def test_texts_keep_the_models_codes_and_only_an_empty_one_is_missing(tmp_path):
    reading = Reading(vocabularies=(None, (" Private", "007")))
    dataset = read(tmp_path, "a,b\n1, Private\n2,NA\n3,\n4,007\n", reading)
    assert (dataset.vocabularies, dataset.unknown_texts) == (reading.vocabularies, {1: {"NA": 1}})
    np.testing.assert_array_equal(dataset.x[:][:, 1], [0, 2, np.nan, 1])


def test_points_that_may_group_thousands_stop_the_run_unless_commas_split_the_file(tmp_path):
    content = "a;b;c\n2.706;12;1.050\n950;3;2.100\n"
    with pytest.raises(GuardError, match=r"line 2, column 'a': '2\.706' may have.*--decimal"):
        read(tmp_path, content, Reading())
    for clear, reading, first in (
        (content.replace(";", ","), Reading(), 2.706),
        (content.replace("12", "1.2"), Reading(), 2.706),
        (content.replace("12", "1,2"), Reading(), 2706),
        (content, Reading(decimal=","), 2706),
        (content, Reading(decimal="."), 2.706),
    ):
        assert read(tmp_path, clear, reading).x[:][0, 0] == np.float32(first)
    with pytest.raises(GuardError, match=r"line 2.*'1\.2' does not have.*--decimal"):
        read(tmp_path, content.replace("12", "1.2"), Reading(decimal=","))


def test_a_guessed_encoding_stops_only_at_a_text_that_it_may_have_spoilt(tmp_path):
    reading = Reading(vocabularies=(None, ("Łódź", "Köln")))
    content = "a,city\n1,Köln\n2,Leeds\n3,Łódź\n".encode("cp1250")
    assert read(tmp_path, content, reading, limit=2).x[:][:, 1].tolist() == [1, 2]
    with pytest.raises(GuardError, match=r"line 4, column 'city'.*--encoding"):
        read(tmp_path, content, reading)
    assert read(tmp_path, content, replace(reading, encoding="cp1250")).x[:][2, 1] == 0
    with pytest.raises(GuardError, match=r"no column 'łata'.*--encoding"):
        read(tmp_path, "łata,b\n1,2\n".encode("cp1250"), Reading(columns=("łata", "b")))
    for wrong in ("utf-8", "klingon", "hex"):
        with pytest.raises(GuardError, match=f"--encoding '{wrong}'"):
            read(tmp_path, content, replace(reading, encoding=wrong))


def test_rows_say_where_they_came_from_once_any_is_left_out(tmp_path):
    assert read(tmp_path, "Title\na,b,c\n1,2,3\n4,5,6\n\n", Reading()).identifiers == {}
    lines = read(tmp_path, "a,b\n,\n1,2\n3,4\n,\n5,6\n", Reading()).identifiers["line"]
    assert lines.tolist() == [3, 4, 6]
    numbered = "a,b\n" + "".join(f"{line},0\n" for line in range(2, 102))
    sample = read(tmp_path, numbered, Reading(sample=10))
    assert sample.identifiers["line"].tolist() == sample.x[:][:, 0].tolist() != list(range(2, 12))


def test_a_folder_of_parquet_parts_is_one_table(tmp_path):
    frame = pd.DataFrame({"a": np.arange(12.0), "b": 1.0})
    for part in range(12):
        frame[part : part + 1][["b", "a"] if part % 2 else ["a", "b"]].to_parquet(
            tmp_path / f"part-{part}.parquet", index=False
        )
    (tmp_path / "_SUCCESS").touch()
    np.testing.assert_array_equal(load_dataset(tmp_path).x[:], frame)
    frame[["a"]].to_parquet(tmp_path / "part-12.parquet")
    with pytest.raises(GuardError, match=r"part-12\.parquet has the column 'b'"):
        load_dataset(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(GuardError, match="deleted rows"):
        load_dataset(tmp_path)


def test_names_keep_a_no_break_space_and_lose_an_escape(tmp_path):
    dataset = read(tmp_path, "id,m\u00a0s\nA\u00a01,1\nB\x1b2,2\n", Reading(id_column="id"))
    assert (dataset.ids.tolist(), dataset.columns) == (["A\u00a01", "B?2"], ("m\u00a0s",))


@given(
    st.text("äöüßéÃ©€°µ±\u00a0\u2019;,.-019az\n", min_size=1, max_size=30),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([0, 2000]),
)
def test_text_reads_back_from_each_encoding(tmp_path_factory, text, encoding, lines):
    text = "1;2,5\n" * lines + "ä;" + text
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_bytes(text.encode(encoding))
    assert text_encoding.read_characters(path) == (text, "cp1252" if encoding == "cp1252" else None)


def test_columns_without_a_header_are_ordered_by_number_and_remembered(tmp_path):
    dataset = read(tmp_path, "1,2,3\n4,5,6\n", Reading(columns=("2", "0")))
    assert (dataset.x[:].tolist(), dataset.columns) == ([[3, 1], [6, 4]], ("2", "0"))


def test_a_header_of_numbers_is_known_by_a_bundles_columns(tmp_path):
    dataset = read(tmp_path, "404,400,402\n1,2,3\n", Reading(columns=("400", "402", "404")))
    assert dataset.x[:].tolist() == [[2, 3, 1]]


def test_a_bad_first_row_is_not_taken_for_a_header(tmp_path):
    with pytest.raises(GuardError, match="line 1, column '1': 'x'"):
        read(tmp_path, "1,x,3\n4,5,6\n7,8,9\n", Reading(row_shape=(3,)))


def test_what_is_passed_over_is_told(tmp_path, caplog):
    read(tmp_path, "My title\n" + CLEAN.replace("b\n", "b\n\n", 1))
    assert "'My title'" in caplog.text
    read(tmp_path, "id,a\np,1\nq,2\nTotal,3\n", Reading(id_column="id"))
    assert "passed over: line 4" in caplog.text


@pytest.mark.parametrize(
    ("module", "limit", "content"),
    [(text_encoding, "TEXT", CLEAN), (parquet, "PARQUET", FRAME.to_parquet())],
    ids=["text", "parquet"],
)
def test_a_table_past_its_limit_is_refused(tmp_path, monkeypatch, module, limit, content):
    monkeypatch.setattr(module, f"MAX_{limit}_BYTES", 50)
    with pytest.raises(GuardError, match="save a sample"):
        read(tmp_path, content)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=5), st.booleans())
def test_any_float_reads_back_with_either_mark(values, comma):
    values = [0.5, *values]
    cells = [repr(value).replace(".", "," if comma else ".") for value in values]
    assert numbers.parse_columns({0: numbers.joined(cells)}).columns[0].tolist() == values


@given(st.text("=+-@;\"', a1\uff1d", max_size=8))
def test_no_id_becomes_a_formula_however_a_spreadsheet_splits_it(text):
    written = to_csv({"margin": np.array([1.0]), "id": np.array([text])})
    for delimiter in ",;":
        for cell in list(csv.reader(io.StringIO(written), delimiter=delimiter))[1]:
            assert not cell.strip().startswith(tuple("=+-@\uff1d")) or cell[1:].isdecimal()
    assert list(csv.reader(io.StringIO(written)))[1][1].replace("'", "") == text.replace("'", "")


@pytest.mark.parametrize("flags", [["--id-column", "who"], ["--drop-columns", "who"]])
def test_margins_and_scores_keep_each_rows_id(guard, linear, tmp_path, flags):
    frame = pd.DataFrame(np.load(linear.data)["x"][:3]).add_prefix("f")
    frame.assign(who=["=1+1", "Zoë, B", "007"]).to_csv(tmp_path / "in.csv", index=False)
    for command, model in (("margins", linear.model), ("score", linear.bundle)):
        assert guard(command, model, tmp_path / "in.csv", *flags, "-o", tmp_path / "o.csv")[0] == 0
        ids = pd.read_csv(tmp_path / "o.csv", dtype=str)["id"].tolist()
        assert ids == ["'=1+1", "Zoë, B", "007"]
