"""Segments and their figures, against pandas, scipy and simulation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from calibration.data.reading import text_array
from calibration.stats.grouping import group_rows
from calibration.stats.segments import JudgedRows, measure_segments
from support.traffic import too_often


def grouped(values, **options):
    values = text_array(values) if isinstance(values[0], str) else np.asarray(values, float)
    return group_rows(values, np.arange(len(values)), **options)


def sizes(grouping):
    return {name: len(group.rows) for name, group in grouping.groups.items()}


def test_few_numbers_are_their_own_segments_and_rare_ones_are_pooled():
    values = np.repeat([-0.0, 0, 2.5, 10, 7, 8, np.nan], [20, 20, 30, 50, 29, 1, 35])
    assert sizes(grouped(values)) == {"0": 40, "2.5": 30, "10": 50, "(missing)": 35, "(pooled)": 30}


def test_many_numbers_fall_into_round_bands_unless_they_are_codes():
    values = np.repeat(np.arange(20, 70), 40)
    names = ["under 30", "30 to under 40", "40 to under 50", "50 to under 60", "60 and over"]
    assert sizes(grouped(values)) == dict.fromkeys(names, 400)
    assert sizes(grouped(values, is_category=True)) == dict.fromkeys(map(str, range(20, 70)), 40)


@given(
    seed=st.integers(0, 1000),
    rows=st.integers(100, 2000),
    scale=st.sampled_from([1e-9, 1, 1e12]),
    common=st.sampled_from([0, 0.3, 0.85]),
    place=st.floats(0, 1),
)
@settings(max_examples=60, derandomize=True)
def test_bands_are_large_enough_and_no_edge_is_a_rows_value(seed, rows, scale, common, place):
    rng = np.random.default_rng(seed)
    values = scale * (rng.lognormal(size=rows) - 1)
    values[: int(common * rows)] = np.quantile(values, place)
    found = grouped(values)
    assert found.edges or common
    assert not np.isin(found.edges, values).any()
    if found.edges:
        bands = pd.cut(values, [-np.inf, *found.edges, np.inf], right=False).value_counts()
        assert list(sizes(found).values()) == bands.tolist()
        assert bands.min() >= 30


def test_a_column_that_is_mostly_one_number_still_gets_bands():
    debts = np.r_[np.zeros(1700), np.linspace(1000, 5000, 300)]
    first, *others = sizes(grouped(debts)).values()
    assert (first, len(others)) == (1700, 4)


def test_earlier_bands_are_kept_while_two_of_them_can_be_compared():
    ages = np.repeat(np.arange(20, 70), 10)
    assert sizes(grouped(ages, edges=[26])) == {"under 26": 60, "26 and over": 440}
    assert grouped(ages, edges=[1000]).edges == grouped(ages).edges != ()


def test_a_real_value_keeps_its_name_beside_the_pooled_and_the_missing():
    long = "x" * 200
    names = ["(pooled)", "(pooled) 2", "(missing)", "", "rare", f"{long}a", f"{long}b"]
    found = grouped(np.repeat(names, [31, 32, 33, 34, 5, 36, 37]).tolist())
    assert [(name[:12], each.kind, len(each.rows)) for name, each in found.groups.items()] == [
        ("(missing)", "value", 33),
        ("(pooled)", "value", 31),
        ("(pooled) 2", "value", 32),
        (long[:12], "value", 36),
        (long[:12], "value", 37),
        ("(missing) 2", "missing", 34),
        ("(pooled) 3", "pooled", 5),
    ]


def test_ids_and_thousands_of_values_give_a_short_report():
    assert sizes(grouped([f"id{n}" for n in range(5000)])) == {"(pooled)": 5000}
    towns = sizes(grouped([f"town{n}" for n in range(1000) for _ in range(30 + (n >= 950))]))
    assert towns == {f"town{n}": 31 for n in range(950, 1000)} | {"(pooled)": 950 * 30}


def test_one_input_that_is_sent_often_gives_no_name():
    first_copy = np.r_[np.zeros(40, int), 40:80]
    found = group_rows(text_array(["Ada"] * 40 + ["north"] * 40), first_copy)
    assert sizes(found) == {"north": 40, "(pooled)": 40}


def test_the_figures_are_those_of_pandas_and_scipy():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.random((600, 3)) < 0.4, columns=["flagged", "brittle", "scored"])
    rows["job"] = rng.choice(["a", "b", "c"], len(rows))
    rows.loc[rows["job"] == "c", "brittle"] = False
    marks = {name: rows[name].to_numpy() for name in ("flagged", "brittle", "scored")}
    judged = JudgedRows(**marks, first_copy=np.arange(len(rows)))
    found = measure_segments({"job": grouped(rows["job"].tolist())}, judged)
    for job, some in rows.groupby("job"):
        segment, scored = vars(found.segments["job"][job]), some[some["scored"]]
        for key, hits in {
            "brittle_ratio": some["brittle"],
            "flagged_ratio": scored["flagged"],
            "recall": scored["flagged"][scored["brittle"]],
        }.items():
            if (job, key) == ("c", "recall"):
                assert segment[key] is segment[f"{key}_interval"] is None
                continue
            exact = binomtest(int(hits.sum()), len(hits)).proportion_ci()
            assert (segment[key], *segment[f"{key}_interval"]) == pytest.approx(
                (hits.mean(), *exact)
            )
    shares = rows[rows["scored"]].groupby("job")["flagged"].mean()
    gap = found.segment_gaps["job"]
    assert (gap.highest, gap.lowest) == (shares.idxmax(), shares.idxmin())
    assert gap.gap == found.widest_gap == pytest.approx(shares.max() - shares.min())


def test_the_gaps_interval_is_little_wider_than_walds_on_many_rows():
    rows = np.arange(4000)
    flagged = rows // 2 < np.where(rows % 2, 820, 460)
    found = measure_segments({"": grouped(rows % 2)}, JudgedRows(flagged, flagged, rows))
    error = 1.96 * np.sqrt((0.41 * 0.59 + 0.23 * 0.77) / 2000)
    assert found.segment_gaps[""].interval == pytest.approx((0.18 - error, 0.18 + error), abs=1e-3)


@pytest.mark.parametrize(("rare", "gap"), [(29, None), (30, 1)])
def test_the_pool_counts_for_the_gap_once_it_is_large_enough(rare, gap):
    names = ["common"] * 100 + [f"rare{n}" for n in range(rare)]
    rows = np.arange(len(names))
    columns = {"name": grouped(names), "parity": grouped(rows % 2)}
    assert measure_segments(columns, JudgedRows(rows >= 100, rows < 0, rows)).widest_gap == gap


@pytest.mark.parametrize(
    ("shares", "most_copies"), [([0.41, 0.23], 1), ([0.41, 0.23], 200), ([0.3] * 12, 1)]
)
def test_the_intervals_cover_the_true_shares_and_gap(shares, most_copies):
    rng, runs, inputs = np.random.default_rng(0), 200, 60 * len(shares)
    misses = np.zeros(2, int)
    for _ in range(runs):
        segment = np.arange(inputs) % len(shares)
        flagged = rng.random(inputs) < np.take(shares, segment)
        sent = np.repeat(np.arange(inputs), rng.zipf(2, inputs).clip(1, most_copies))
        columns = {"": group_rows(segment[sent].astype(float), sent)}
        found = measure_segments(columns, JudgedRows(flagged[sent], flagged[sent], sent))
        intervals = found.segments[""]["0"].flagged_ratio_interval, found.segment_gaps[""].interval
        truths = shares[0], np.ptp(shares)
        misses += [not low <= x <= high for (low, high), x in zip(intervals, truths, strict=True)]
    assert not any(too_often(int(count), runs) for count in misses)
