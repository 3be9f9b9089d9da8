import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader, TensorDataset

from calibration.data.dataset import load_dataset
from calibration.data.labels import match_labels
from calibration.data.reading import Reading
from guard import GuardError

X, Y = np.arange(20, dtype=np.float32).reshape(10, 2), np.arange(10) % 3
PAIRS = TensorDataset(torch.tensor(X), torch.tensor(Y))


@pytest.mark.parametrize(
    "data",
    [
        (X.tolist(), np.eye(3)[Y]),
        (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
        (torch.tensor(X).bfloat16(), Y),
        (pd.DataFrame(X), pd.Series(np.array(["a", "b", "c"])[Y])),
        (pl.DataFrame(X), pl.Series(Y)),
        (pa.table({"a": X[:, 0], "b": X[:, 1]}), pa.array(Y)),
        PAIRS,
        DataLoader(PAIRS, batch_size=3),
        DataLoader([{"pixel_values": x, "label": y} for x, y in PAIRS], batch_size=4),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("limit", [None, 6])
def test_each_kind_of_object_gives_the_same_rows(data, limit):
    dataset = load_dataset(data, limit)
    np.testing.assert_array_equal(dataset.x[:], X[:limit])
    assert (dataset.labels.tolist(), dataset.cut is None) == (Y[:limit].tolist(), limit is None)


def test_batches_of_frames_are_matched_by_the_first_ones_names():
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(y=Y)
    batches = [
        frame[:4],
        pl.from_pandas(frame[4:7][["y", "b", "a"]]),
        pa.record_batch(frame[7:].to_dict("list")),
    ]
    dataset = load_dataset(iter(batches), reading=Reading(label_column="y"))
    np.testing.assert_array_equal(dataset.x[:], X)
    assert (dataset.columns, dataset.labels.tolist()) == (("a", "b"), Y.tolist())


def test_a_loader_may_reuse_its_memory():
    def batches():
        held = np.empty((2, 2), np.float32)
        for start in range(0, 10, 2):
            held[:] = X[start : start + 2]
            yield held

    np.testing.assert_array_equal(load_dataset(batches()).x[:], X)


def test_a_sample_of_a_dataset_loads_only_its_own_items():
    class Huge(torch.utils.data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, number):
            return np.array([number % 1000, 0.5]), number % 2

    dataset = load_dataset(Huge(), reading=Reading(sample=20))
    assert dataset.x[:][:, 0].tolist() == (dataset.identifiers["row"] % 1000).tolist()
    assert dataset.labels.tolist() == (dataset.numbers % 2).tolist()
    assert dataset.numbers.max() > 10**8


def test_an_endless_loader_is_read_up_to_the_limit():
    assert len(load_dataset(iter(lambda: torch.ones(4, 2), None), 50)) == 50


def test_a_loader_that_drops_rows_is_told_of(caplog):
    assert len(load_dataset(DataLoader(PAIRS, batch_size=4, drop_last=True))) == 8
    assert "drop_last" in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (iter([X, X[:, :1]]), "batch at row 10"),
        (iter([]), "no batches"),
        ({"x": X}, "is a dict"),
        (pl.DataFrame(X).lazy(), r"collect\(\)"),
        (sparse.csr_array(X), "sparse"),
    ],
)
def test_other_objects_are_refused(data, cause):
    with pytest.raises(GuardError, match=cause):
        load_dataset(data)


@pytest.mark.parametrize(
    ("labels", "names", "own", "expected"),
    [
        ([0, 1], None, None, [0, 1]),
        ([1, 3, 2], None, None, [0, 2, 1]),
        ([2, 1], None, (1, 2, 5), [1, 0]),
        ([0, 1], ["cat", "dog"], ("dog", "cow", "cat"), [2, 0]),
        ([0, 1], ["cat", "dog"], None, None),
    ],
)
def test_labels_are_matched_to_three_classes_or_not_used(labels, names, own, expected):
    matched = match_labels(np.array(labels), names, 3, own)
    assert expected == (None if matched is None else matched.tolist())
