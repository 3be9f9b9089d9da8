"""--limit must not pass off the first classes as all of the data. --sample takes from all."""

import numpy as np
import pytest

import calibration
from calibration.config import CalibrateSettings
from calibration.data.dataset import load_dataset
from calibration.data.reading import Reading
from calibration.inputs.problem import load_problem, open_problem
from guard import GuardError
from support.graphs import linear_model, random_rows, save


def opened(model, data, **keywords):
    return open_problem(model, data, CalibrateSettings.of({"eps": 0.1, **keywords}), None)


@pytest.mark.parametrize("rare", [0.5, 0.04])
@pytest.mark.parametrize("form", ["labelled", "bare", "batches"])
def test_a_limit_stops_on_sorted_rows_and_on_no_others(tmp_path, form, rare):
    x = random_rows(3000, 2)
    level = np.quantile(x[:, 0], 1 - rare)
    model = save(linear_model(np.array([[0.0, 1], [0, 0]]), np.array([0, -level])), tmp_path)

    def data(rows):
        if form == "batches":
            return iter(np.split(rows, 30))
        return rows, (rows[:, 0] > level) if form == "labelled" else None

    by_class = x[np.argsort(x[:, 0] > level, kind="stable")]
    with pytest.raises(GuardError, match=r"sorted by class.*--sample 1000"):
        opened(model, data(by_class), limit=1000)
    assert len(opened(model, data(x), limit=1000)) == 1000
    assert len(load_problem(model, data(by_class), limit=1000)) == 1000  # It promises nothing.
    sampled = opened(model, data(by_class), sample=1000)
    assert sampled.prediction.mean() == pytest.approx(rare, rel=0.4)


@pytest.mark.parametrize("command", ["audit", "compare", "robust-accuracy"])
def test_each_command_that_judges_traffic_stops(guard, linear, tmp_path, command):
    x = random_rows(1000, seed=5)
    y = linear.logits(x).argmax(1)
    np.savez(tmp_path / "x.npz", x=x[y.argsort()], y=np.sort(y))
    bundles = [linear.bundle] * (1 + (command == "compare"))
    code, _, error = guard(command, *bundles, tmp_path / "x.npz", "--limit", 200)
    assert (code, "--sample 200" in error) == (2, True)


def test_a_sample_follows_the_seed_and_names_its_rows():
    x = np.arange(200.0).reshape(100, 2)
    first, again, other = (
        load_dataset((x, np.arange(100)), None, Reading(sample=20, seed=seed)) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first.x[:], x[first.identifiers["row"]])
    assert first.labels.tolist() == first.numbers.tolist() == again.numbers.tolist()
    assert first.numbers.tolist() != other.numbers.tolist()
    assert len(set(first.numbers)) == 20
    assert load_dataset(x, None, Reading(sample=500)).identifiers == {}
    x[first.numbers[7]] = np.nan
    with pytest.raises(GuardError, match=f"row {first.numbers[7]} "):
        load_dataset(x, None, Reading(sample=20))
    with pytest.raises(GuardError, match="give only one"):
        calibration.verify("model.onnx", x, eps=1, sample=2, limit=2)
