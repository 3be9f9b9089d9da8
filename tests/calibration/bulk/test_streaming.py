"""`guard score` reads data a chunk at a time. No answer depends on where a chunk ends."""

import csv
import io
import json
import re
import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto
from onnx.helper import make_node

import calibration
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.data.stream import open_stream
from calibration.data.tabular import records
from calibration.data.tabular.blocks import PLACE
from calibration.data.text_encoding import find_encoding
from guard import Guard, GuardError
from support.bundles import PLAIN
from support.graphs import exact_margin, make_model, save
from support.outside import ROOT
from support.tables import applicants, logit

FIXTURES = ROOT / "tests/fixtures"
ROWS = 700  # Three chunks.
FRAME = applicants(ROWS, seed=5).astype({"income": float, "debt": float}).round(4)
PROBABILITY = 1 / (1 + np.exp(-logit(FRAME)))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(records, "BLOCK_CHARACTERS", 2000)


@pytest.fixture
def scored(guard, scorecard_bundle, tmp_path):
    def run(data, *flags, bundle=scorecard_bundle):
        out = tmp_path / "scores.parquet"
        code, _, errors = guard("score", bundle, data, "--no-reasons", "-o", out, *flags)
        return pd.read_parquet(out) if code == 0 else errors

    return run


def written(folder, content, name="rows.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def with_lines(changed):
    """The frame as CSV, with other lines for some rows."""
    header, *lines = FRAME.to_csv(index=False).splitlines()
    return "\n".join([header, *(changed.get(row, line) for row, line in enumerate(lines))])


def streamed(path, reading):
    return np.concatenate([chunk.rows.values for chunk in open_stream(path, None, reading).chunks])


GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
TOTAL = ";".join(f"{total:.2f}".replace(".", ",") for total in FRAME.iloc[:, :4].sum()) + ";Total\n"


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_csv(index=False),
        FRAME.to_csv(index=False, sep="\t", na_rep="NA").replace("\tNA\n", "\t\n").encode("utf-16"),
        f"Applicants;;;;\n\n{GERMAN}{TOTAL}".replace("\n", "\r\n").encode("cp1252"),
        FRAME.assign(note='two\n"lines"').to_csv(index=False, quoting=csv.QUOTE_ALL),
        FRAME.iloc[:, ::-1].to_parquet(),
        FRAME.astype({"home": "category", "kids": "Int8"}).to_parquet(row_group_size=99),
    ],
    ids=["csv", "utf-16", "spreadsheet", "quoted", "parquet", "row groups"],
)
def test_each_form_gives_the_models_own_scores_in_order(scored, tmp_path, content):
    found = scored(written(tmp_path, content))
    np.testing.assert_allclose(found["scores_0"], PROBABILITY, atol=1e-5)
    np.testing.assert_array_equal(found["prediction"], PROBABILITY > 0.2)
    assert not found["uncovered"].any()


def test_decimals_and_booleans_are_numbers(tmp_path):
    columns = {"a": [Decimal("0.1"), None], "b": [True, None], "c": [None, None]}
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    found = streamed(tmp_path / "rows.parquet", Reading(in_float64=True))
    np.testing.assert_array_equal(found, [[0.1, 1, np.nan], [np.nan] * 3])


def test_parts_may_differ_in_type_and_have_a_feature_as_their_partition(scored, tmp_path):
    ordered = FRAME.sort_values("kids", kind="stable")
    for kids, part in ordered.groupby("kids"):
        (folder := tmp_path / f"parts/kids={kids}").mkdir(parents=True)
        part = part.drop(columns="kids").astype({"age": "int16" if kids % 2 else float})
        part[:0].to_parquet(folder / "part-0.parquet", index=False)
        part.to_parquet(folder / "part-1.parquet", index=False)
    found = scored(tmp_path / "parts")
    np.testing.assert_allclose(found["scores_0"], PROBABILITY[ordered.index], atol=1e-5)


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "rows.npy"])
def test_a_limit_and_a_sample_take_the_rows_that_calibration_would(scored, linear, tmp_path, name):
    x, path = np.load(linear.data)["x"], tmp_path / name
    frame = pd.DataFrame(x).add_prefix("f")
    saves = {"csv": lambda to: frame.to_csv(to, index=False), "parquet": frame.to_parquet}
    saves.get(name[5:], lambda to: np.save(to, x))(path)
    truth = linear.logits(x).argmax(1)
    assert scored(path, "--limit", 600, bundle=linear.bundle)["prediction"].tolist() == [
        *truth[:600]
    ]
    found = scored(path, "--sample", 600, "--seed", 3, bundle=linear.bundle)
    rows = found["line"] - 2 if name == "rows.csv" else found["row"]
    assert rows.tolist() == load_dataset(path, None, Reading(sample=600, seed=3)).numbers.tolist()
    np.testing.assert_array_equal(found["prediction"], truth[rows])


def test_a_bad_row_of_any_kind_is_uncovered_and_no_other(scored, tmp_path, caplog):
    bad = {
        0: ("lots,0.5,1,30,rent", "not_a_number"),
        3: ("0.5,0.5,1,30,rent,extra", "long_line"),
        255: ("inf,0.5,1,30,rent", "out_of_bounds"),
        256: (",0.5,1,30,rent", "missing_value"),
        300: ('"0,5",0.5,1,30,rent', "not_a_number"),
        400: ("0.5,0.5,1.5,30,rent", "fraction"),
        500: ("0.5,0.5,1,30,barge", "unknown_category"),
        600: ("0.5,0.5,1,30,rent,1,2,3", "long_line"),
        699: ("0.5,0.5", "short_line"),
    }
    found = scored(written(tmp_path, with_lines({row: line for row, (line, _) in bad.items()})))
    marked, others = found[found["uncovered"]], found[~found["uncovered"]]
    assert marked["reason"].to_dict() == {row: reason for row, (_, reason) in bad.items()}
    assert marked["brittle"].all()
    assert not marked[["confirmed", "proven"]].any(axis=None)
    assert (found["prediction"][[0, 3, 699]] == -1).all()
    np.testing.assert_allclose(others["scores_0"], PROBABILITY[others.index], atol=1e-5)
    assert "line 2, column 'income': 'lots' is not a number" in caplog.text


def test_a_long_line_without_a_header_spoils_no_other(scored, linear, tmp_path):
    lines = [",".join(map(str, row)) for row in np.load(linear.data)["x"][:9]]
    lines[2] += ",1"
    found = scored(written(tmp_path, "\n".join(lines)), bundle=linear.bundle)
    assert found["reason"].tolist() == ["", "", "long_line", *[""] * 6]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FRAME.drop(columns="age").to_csv(index=False), "no column 'age'"),
        (FRAME.assign(age="old").to_csv(index=False), "line 2, column 'age': 'old' is text"),
        (FRAME.assign(age="old").to_parquet(), "row 0, column 'age': 'old' is text"),
        (with_lines(dict.fromkeys(range(600, 700), '"0,5",1,1,30,rent')), "line 602.*decimal mark"),
        (with_lines({650: '0.5,0.5,1,30,"rent'}), "line 652: a quote is never closed"),
        (
            "income;debt;kids;age;home\n" + "1;1;1;30;rent\n" * 600 + "1.234;1;1;30;rent",
            "--decimal",
        ),
        (FRAME[:0].to_parquet(), "holds no rows"),
    ],
    ids=["column", "text", "text in parquet", "marks", "quote", "thousands", "empty"],
)
def test_data_that_is_wrong_as_a_whole_stops_and_writes_nothing(scored, tmp_path, content, cause):
    assert re.search(cause, scored(written(tmp_path, content)))
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


def test_the_last_row_can_decide_the_decimal_mark_and_the_encoding_of_the_first(tmp_path):
    content = "a;b\n" + "1.234;x\n" * ROWS + "0,5;é\n"
    reading = Reading(vocabularies=(None, ("x", "é")))
    found = streamed(written(tmp_path, content.encode("cp1252")), reading)
    assert found.tolist() == [[1234, 0]] * ROWS + [[0.5, 1]]


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_a_missing_value_among_pixel_levels_leaves_its_chunk_as_levels(tmp_path, name):
    frame = pd.DataFrame({"p0": [51] * ROWS, "p1": [None, *[255] * (ROWS - 1)]}, dtype="Int64")
    path = written(tmp_path, frame.to_csv(index=False) if "csv" in name else frame.to_parquet())
    np.testing.assert_allclose(streamed(path, Reading(white=255))[1:], [[0.2, 1]] * (ROWS - 1))


def test_subtotals_are_found_across_blocks(tmp_path):
    groups = np.random.default_rng(0).uniform(1, 9, (4, 300, 1)).round(2)
    lines = [[*(f"n,{x}" for (x,) in group), f"Subtotal,{group.sum():.2f}"] for group in groups]
    content = "\n".join(["id,a", *np.ravel(lines), f"All,{groups.sum():.2f}"])
    found = streamed(written(tmp_path, content), Reading(id_column="id"))
    np.testing.assert_array_equal(found, np.float32(groups.reshape(-1, 1)))


@given(st.lists(st.text('a1 ,"\n\ufeff', max_size=3), min_size=2, max_size=12), st.integers(1, 30))
def test_blocks_hold_the_records_that_the_csv_module_finds(tmp_path_factory, cells, size):
    text = "h,h\n" + "".join(cell + ",\n"[n % 2] for n, cell in enumerate(cells))
    path = written(tmp_path_factory.getbasetemp(), text, "records.csv")
    reader, expected, line = csv.reader(io.StringIO(f"{text}\nend")), [], 1
    for row in reader:
        expected += [(line, *[*row, "", ""][:2])] if "".join(row).strip() else []
        line = reader.line_num + 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK_CHARACTERS", size)
        blocks = records.read_records(find_encoding(path), ",", 2, 0)
        if row != ["end"]:
            with pytest.raises(GuardError, match="never closed"):
                list(blocks)
            return
        found = pa.concat_tables(blocks).select([PLACE, "0", "1"]).to_pylist()
    assert [tuple(row.values()) for row in found] == expected[:-1]


@pytest.mark.parametrize("mark", ".,")
def test_the_quick_reading_of_numbers_agrees_with_the_whole_file(tmp_path, mark):
    cells = [
        "1",
        "+2",
        "-.5",
        "5.",
        "1E-3",
        "007",
        "inf",
        "-Infinity",
        "NaN",
        "n/a",
        "true",
        "1 000",
    ]
    cells += ["0x1F", "nan(1)", "1_0", "1d3", "1e", "--1", "+nan", "\u22123", "."]
    reading = Reading(takes_missing=True, decimal=mark, in_float64=True)
    for cell in (cell if cell == "." else cell.replace(".", mark) for cell in cells):
        path = written(tmp_path, f"a;b\n1;1\n2;1\n{cell};1\n")
        (chunk,) = open_stream(path, None, reading).chunks
        if chunk.rows.faults or np.isinf(chunk.rows.values).any():
            with pytest.raises(GuardError, match="line 4" if chunk.rows.faults else "infinite"):
                load_dataset(path, None, reading)
        else:
            np.testing.assert_array_equal(chunk.rows.values, load_dataset(path, None, reading).x[:])


def test_a_damaged_image_is_uncovered_and_a_folder_of_them_stops(scored, pictures, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    paths = [folder / path.name for path in pictures.photos[:40]]
    for source, path in zip(pictures.photos, paths, strict=False):
        shutil.copy(source, path)
    truth = pictures.logits_of(path.read_bytes() for path in paths)
    paths[0].write_bytes(b"no image")
    paths[35].write_bytes(paths[35].read_bytes()[:100])
    found = scored(folder, bundle=pictures.bundle)
    assert found["id"].tolist() == [path.name for path in paths]
    assert found["reason"][found["uncovered"]].to_dict() == dict.fromkeys(
        (0, 35), "unreadable_image"
    )
    scores = found.filter(like="scores_").drop([0, 35])
    np.testing.assert_allclose(scores, truth[scores.index], atol=1e-4)
    for path in paths:
        path.write_bytes(b"no image")
    assert paths[0].name in scored(folder, bundle=pictures.bundle)


def test_a_row_on_which_the_model_fails_is_uncovered(scored, tmp_path):
    nodes = [
        make_node("Softplus", ["x"], ["positive"]),
        make_node("Cast", ["positive"], ["index"], to=TensorProto.INT64),
        make_node("Gather", ["table", "index"], ["looked_up"]),
        make_node("Add", ["x", "looked_up"], ["y"]),
    ]
    model = save(make_model(nodes, ["N", 2], ["N", 2], table=np.zeros(1000)), tmp_path)
    x = np.float32(np.random.default_rng(0).uniform(3, 4, (300, 2)))
    options = {"eps": 0.2, "only_eps": True, "effort": "fast", **PLAIN}
    calibration.calibrate(model, x, out=tmp_path / "bundle", **options)
    x[7, 0] = 5000
    np.save(tmp_path / "x.npy", x)
    found = scored(tmp_path / "x.npy", bundle=tmp_path / "bundle")
    assert found["reason"][found["uncovered"]].to_dict() == {7: "model_failure"}
    np.testing.assert_array_equal(found["prediction"].drop(7), np.delete(x, 7, 0).argmax(1))


def test_verify_decides_a_linear_models_rows_as_their_exact_margins_say(scored, linear):
    margins = exact_margin(linear.weight, linear.bias, np.load(linear.data)["x"][:60])
    plain = scored(linear.data, "--limit", 60, bundle=linear.bundle)
    assert not plain[["confirmed", "proven"]].any(axis=None)
    found = scored(linear.data, "--limit", 60, "--verify", bundle=linear.bundle)
    np.testing.assert_array_equal(found["proven"], margins > linear.eps)
    np.testing.assert_array_equal(found["confirmed"], (margins <= linear.eps) & found["brittle"])


def test_a_stored_score_file_of_version_2_is_what_is_written_today(guard, tmp_path):
    bundle, data, out = FIXTURES / "bundle-v9", FIXTURES / "loans.csv", tmp_path / "now.parquet"
    assert guard("score", bundle, data, "-o", out)[0] == 0
    now, then = pq.read_table(out), pq.read_table(FIXTURES / "scores-v2.parquet")
    pd.testing.assert_frame_equal(now.to_pandas(), then.to_pandas(), atol=1e-5)
    header = json.loads(now.schema.metadata[b"margin-guard"])
    assert (header["format"], header["format_version"]) == ("margin-guard-scores", 2)
    verdicts = Guard.load(bundle).predict(pd.read_csv(data))
    for name in ("confirmed", "proven", "uncovered"):
        assert now[name].to_pylist() == getattr(verdicts, name).tolist()
        assert any(now[name].to_pylist())


def test_the_summary_names_the_columns_at_fault_and_no_value(guard, scorecard_bundle, tmp_path):
    frame = FRAME.astype({"age": object})
    frame.loc[[0, 300, 699], "home"] = "houseboat"
    frame.loc[[1, 400], "income"] = np.nan
    frame.loc[400, "age"] = np.nan
    frame.to_csv(tmp_path / "x.csv", index=False)
    _, out, _ = guard("score", scorecard_bundle, tmp_path / "x.csv", "-o", tmp_path / "out.csv")
    assert "3 unknown_category (3 in 'home'), 2 missing_value (2 in 'income', 1 in 'age')." in out
    assert "houseboat" not in out
