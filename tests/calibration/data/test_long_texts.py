"""One long text among many short ones takes its own length, and not that of every row."""

import csv
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.data.result_files import class_column, write_table
from support.graphs import random_rows

ROWS = 2000
TEXTS = ["é" * 10_000, *(f"n{number % 7}" for number in range(1, ROWS))]
PADDED_BYTES = 4 * len(TEXTS[0]) * ROWS


@contextmanager
def without_padding():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < PADDED_BYTES / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["scores.csv", "scores.npz"])
def test_a_long_id_is_scored_and_written_whole(guard, linear, tmp_path, name):
    pd.DataFrame(random_rows(ROWS), index=TEXTS).add_prefix("x").to_csv(
        tmp_path / "rows.csv", index_label="id"
    )
    out = tmp_path / name
    arguments = ["score", linear.bundle, tmp_path / "rows.csv", "--id-column", "id", "-o", out]
    assert guard(*arguments, "--limit", 1)[0] == 0  # Imports take memory too.
    with without_padding():
        assert guard(*arguments)[0] == 0
    assert out.stat().st_size < PADDED_BYTES / 50
    if out.suffix == ".csv":
        assert [row["id"] for row in csv.DictReader(out.read_text().splitlines())] == TEXTS
    else:
        assert np.load(out, allow_pickle=False)["id"].tolist() == TEXTS


def as_column(x):
    return pd.DataFrame(x).add_prefix("x").assign(y=TEXTS), Reading(label_column="y")


def as_batches(x):
    return ((x[n : n + 50], np.array(TEXTS[n : n + 50])) for n in range(0, ROWS, 50)), None


@pytest.mark.parametrize(
    "form",
    [as_column, as_batches, lambda x: ((x, TEXTS), None), lambda x: ((x, pd.Series(TEXTS)), None)],
    ids=["column", "batches", "list", "series"],
)
def test_a_long_label_is_read(form):
    data, reading = form(random_rows(ROWS))
    with without_padding():
        dataset = load_dataset(data, reading=reading)
    assert dataset.classes == sorted(set(TEXTS))
    assert [dataset.classes[label] for label in dataset.labels] == TEXTS


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1)], ids=["class", "top-k"])
def test_a_long_class_name_is_written(tmp_path, shape):
    prediction = np.array([0, -1, *[1] * (ROWS - 2)]).reshape(shape)
    with without_padding():
        write_table(tmp_path / "t.npz", class_column(prediction, [TEXTS[0], "b"]), "{}")
    assert np.load(tmp_path / "t.npz")["class"].tolist() == [TEXTS[0], "", *["b"] * (ROWS - 2)]


def test_batches_may_mix_texts_and_numbers_as_labels():
    x = random_rows(2)
    dataset = load_dataset(iter([(x, np.array([1, 2])), (x, np.array(["1", "x"]))]))
    assert [dataset.classes[label] for label in dataset.labels] == ["1", "2", "1", "x"]
