"""A sheet's totals are no data, and no row of data is taken for a total."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from guard import GuardError

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": [f"c{n}" for n in range(300)],
        "income": RNG.integers(900, 6000, 300),
        "rate": RNG.random(300).round(3),
        "balance": RNG.normal(0, 50, 300).round(2),
    }
)
X = np.float32(FRAME.iloc[:, 1:])


def total(rows, label="Total", **others):
    return pd.DataFrame([{"id": label, **rows.iloc[:, 1:].sum().round(2), **others}])


def read(folder, frames, reading=None, **options):
    pd.concat(frames).to_csv(folder / "data.csv", index=False, **options)
    return load_dataset(folder / "data.csv", None, reading or Reading(id_column="id")).x[:]


@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}], ids=["point", "comma"])
@pytest.mark.parametrize(
    "frames",
    [
        [FRAME, total(FRAME)],
        [FRAME, total(FRAME, "")],
        [FRAME, total(FRAME, "合計", rate=FRAME["rate"].mean().round(3))],
        [FRAME, total(FRAME, "Grand total:", rate=np.nan, balance=np.nan)],
        [total(FRAME, "All"), FRAME],
        [
            *(FRAME[:100], total(FRAME[:100], "North Total")),
            *(FRAME[100:], total(FRAME[100:], "Subtotal"), total(FRAME)),
        ],
        [FRAME, total(FRAME), pd.DataFrame({"id": ["Printed on 3 May"]})],
    ],
    ids=["labelled", "bare", "with a mean", "one sum", "first", "subtotals", "note"],
)
def test_totals_are_left_out(tmp_path, frames, options):
    np.testing.assert_array_equal(read(tmp_path, frames, **options), X)


def test_a_summary_that_does_not_add_up_stops_the_run(tmp_path):
    frames = [FRAME, FRAME[:1].assign(id="Average")]
    with pytest.raises(GuardError, match=r"line 302: .*--accept totals"):
        read(tmp_path, frames)
    assert len(read(tmp_path, frames, Reading(id_column="id", accept=("totals",)))) == 301


def test_a_row_below_the_totals_stops_the_run(tmp_path):
    with pytest.raises(GuardError, match="line 303: it looks like a summary"):
        read(tmp_path, [FRAME, total(FRAME), FRAME[:1].assign(id="Mittelwert")])


def test_a_category_named_total_loses_no_row_that_adds_up_by_chance(tmp_path):
    rng = np.random.default_rng(1)
    kinds = rng.choice(["total", "partial"], 20_000, p=[0.3, 0.7])
    frame = pd.DataFrame({"id": kinds, "claims": rng.integers(1, 9, len(kinds))})
    assert read(tmp_path, [frame])[:, 0].tolist() == frame["claims"].tolist()


def test_a_category_named_total_and_an_outlier_are_data(tmp_path):
    frame = FRAME.assign(id=RNG.choice(["total", "total loss", "partial"], 300))
    frame.loc[[0, 299], "income"] = 10**6, frame["income"][1:299].sum() + 10**6
    np.testing.assert_array_equal(read(tmp_path, [frame]), np.float32(frame.iloc[:, 1:]))


@given(st.integers(0, 10**6), st.integers(3, 60), st.integers(1, 6), st.sampled_from([0.05, 1, 9]))
def test_no_row_of_counts_is_lost(tmp_path_factory, seed, rows, width, mean):
    counts = np.random.default_rng(seed).geometric(1 / (1 + mean), (rows, width)) - 1
    frame = pd.DataFrame(counts).add_prefix("n")
    np.testing.assert_array_equal(read(tmp_path_factory.getbasetemp(), [frame], Reading()), counts)
