"""--keep-columns copies values and types, and an output never harms the data or passes for it."""

import csv
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.tables import applicants

ROWS = 600  # Three chunks. Only the last has nulls.
FRAME = applicants(ROWS, seed=6)
OTHERS = {
    name: pa.array([value] * (ROWS - 1) + [None], kind)
    for name, value, kind in [
        ("zip", "00123", pa.string()),
        ("account", 2**63 - 1, pa.int64()),
        ("day", date(2030, 1, 31), pa.date32()),
        ("seen", datetime(2030, 1, 31, 12, tzinfo=UTC), pa.timestamp("ns", "UTC")),
        ("price", Decimal("-1.10"), pa.decimal128(9, 2)),
        ("tags", [1, 2], pa.list_(pa.int8())),
        ("kind", "=1+1\rx", pa.dictionary(pa.int32(), pa.string())),
    ]
}
KEPT = ",".join([*OTHERS, "kids"])


@pytest.fixture
def score(guard, scorecard_bundle):
    def run(data, *flags):
        code, out, errors = guard("score", scorecard_bundle, data, "--no-reasons", *flags)
        assert code == 0, errors
        return out

    return run


@pytest.fixture
def data(tmp_path):
    pq.write_table(pa.table({**dict(FRAME.items()), **OTHERS}), tmp_path / "rows.parquet")
    return tmp_path / "rows.parquet"


def test_parquet_keeps_each_type_and_value(score, data, tmp_path):
    score(data, "--keep-columns", KEPT, "-o", tmp_path / "out.parquet")
    found, names = pq.read_table(tmp_path / "out.parquet"), KEPT.split(",")
    assert found.select(range(len(names))).equals(pq.read_table(data).select(names))


def test_the_other_forms_keep_every_digit(score, data, tmp_path):
    for name in ("out.csv", "out.npz"):
        score(data, "--keep-columns", KEPT, "-o", tmp_path / name)
    with (tmp_path / "out.csv").open(newline="") as file:
        first, *_, last = csv.DictReader(file)
    texts = ["00123", str(2**63 - 1), "2030-01-31", "-1.10", "[1,2]", "'=1+1\rx"]
    assert [first[name] for name in OTHERS if name != "seen"] == texts
    assert pd.Timestamp(first["seen"]) == datetime(2030, 1, 31, 12, tzinfo=UTC)
    assert {last[name] for name in OTHERS} == {""}
    arrays = np.load(tmp_path / "out.npz")
    assert arrays["account"][[0, -1]].tolist() == [str(2**63 - 1), ""]
    assert arrays["day"][[0, -1]].tolist() == [date(2030, 1, 31), None]
    np.testing.assert_array_equal(arrays["kids"], FRAME["kids"].to_numpy(), strict=True)
    listed = json.loads(score(data, "--keep-columns", KEPT, "--json"))
    assert all(listed[name] == OTHERS[name].to_pylist() for name in ("zip", "account", "tags"))


def test_the_cells_of_a_text_file_stay_as_they_were_written(score, tmp_path):
    cells = ["007", "1.50", "NA", " a, b", None, "-1e-05"] * (ROWS // 6)
    FRAME.assign(code=cells).to_csv(tmp_path / "rows.csv", index=False)
    score(tmp_path / "rows.csv", "--keep-columns", "code", "-o", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["code"].to_pylist() == cells
    printed = csv.DictReader(score(tmp_path / "rows.csv", "--keep-columns", "code").splitlines())
    assert [row["code"] or None for row in printed] == cells


@pytest.mark.parametrize("index", [range(5, 5 + 3 * ROWS, 3), np.arange(ROWS) ** 2])
def test_pandas_gets_back_its_index_and_its_nullable_integers(score, tmp_path, index):
    accounts = pd.array([2**62 + 1] * (ROWS - 1) + [None], "Int64")
    frame = FRAME.assign(account=accounts).set_axis(pd.Index(index, name="customer"))
    frame.to_parquet(tmp_path / "rows.parquet")
    flags = "--keep-columns", "account,customer", "-o", tmp_path / "out.parquet"
    score(tmp_path / "rows.parquet", *flags)
    found = pd.read_parquet(tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(
        found[["customer", "account"]], frame.reset_index()[["customer", "account"]]
    )


def test_partitions_are_columns_and_keep_their_zeros(score, tmp_path):
    for folder in ("year=2030/zip=007", "year=2031/zip=__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / "parts" / folder).mkdir(parents=True)
        FRAME[:1].to_parquet(tmp_path / "parts" / folder / "part-0.parquet")
    found = json.loads(score(tmp_path / "parts", "--keep-columns", "year,zip", "--json"))
    assert (found["year"], found["zip"]) == ([2030, 2031], ["007", None])


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.npz"])
def test_a_name_that_the_score_file_has_loses_neither_column(score, tmp_path, caplog, name):
    own = {"risk": 7, "data_risk": 8, "scores_0": 9, "header": 10, "example": 11, "id": 12}
    FRAME[:5].assign(**own).to_parquet(tmp_path / "rows.parquet")
    score(tmp_path / "rows.parquet", "--keep-columns", ",".join(own), "-o", tmp_path / name)
    read = {"parquet": pd.read_parquet, "csv": pd.read_csv, "npz": np.load}[name[4:]]
    found = read(tmp_path / name)
    names = ["data_data_risk", "data_risk", "data_scores_0", "data_header", "example", "id"]
    assert [found[name][0] for name in names] == [*own.values()]
    assert found["risk"].max() <= 1
    assert "'risk' is kept as 'data_data_risk'" in caplog.text


def test_a_column_that_is_not_there_is_named(guard, scorecard_bundle, linear, data):
    code, _, errors = guard("score", scorecard_bundle, data, "--keep-columns", "town")
    assert (code, "no column 'town'" in errors, "--keep-columns" in errors) == (2, True, True)
    code, _, errors = guard("score", linear.bundle, linear.data, "--keep-columns", "town")
    assert (code, "--keep-columns names a table's columns" in errors) == (2, True)


def test_an_output_among_the_parts_is_no_data_and_replaces_none(
    guard, score, scorecard_bundle, data
):
    folder, before = data.parent, data.read_bytes()
    for name in ("scores.parquet", "scores.parquet", "more.parquet"):
        assert json.loads(score(folder, "-o", folder / name, "--json"))["rows"] == ROWS
    code, _, errors = guard("score", scorecard_bundle, folder, "-o", data)
    assert (code, "would replace a part" in errors, data.read_bytes()) == (2, True, before)


def test_a_kept_column_does_not_give_up_its_place_among_unnamed_features(guard, linear, tmp_path):
    x = np.load(linear.data)["x"][:20].reshape(20, -1)
    frame = pd.DataFrame(x).add_prefix("f").assign(region="north")
    frame.to_csv(data := tmp_path / "d.csv", index=False)
    command = [
        "score",
        linear.bundle,
        data,
        "--keep-columns",
        "f0,region",
        "-o",
        tmp_path / "s.csv",
    ]
    assert guard(*command)[0] == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "s.csv")["f0"], x[:, 0], rtol=1e-6)

    frame.drop(columns="region").assign(label=1).to_csv(data, index=False)
    code, _, said = guard("score", linear.bundle, data, "--keep-columns", "f0")
    assert code == 2
    assert "--drop-columns" in said
