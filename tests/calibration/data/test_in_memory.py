import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from calibration.data.dataset import load_dataset
from calibration.data.labels import match_labels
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
        PAIRS,
        DataLoader(PAIRS, batch_size=3),
        DataLoader([{"pixel_values": x, "label": y} for x, y in PAIRS], batch_size=4),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("limit", [None, 6])
def test_each_kind_of_object_gives_the_same_rows(data, limit):
    dataset = load_dataset(data, limit)
    np.testing.assert_array_equal(dataset.x[:], X[:limit])
    assert (dataset.labels.tolist(), dataset.cut) == (Y[:limit].tolist(), limit is not None)


def test_an_endless_loader_is_read_up_to_the_limit():
    assert len(load_dataset(iter(lambda: torch.ones(4, 2), None), 50)) == 50


def test_a_loader_that_drops_rows_is_told_of(caplog):
    assert len(load_dataset(DataLoader(PAIRS, batch_size=4, drop_last=True))) == 8
    assert "drop_last" in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [(iter([X, X[:, :1]]), "batch at row 10"), (iter([]), "no batches"), ({"x": X}, "is a dict")],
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
