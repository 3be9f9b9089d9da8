from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings

import calibration
from guard.cli import main
from support.docs import commands
from support.graphs import linear_model, random_linear, random_rows, relu_model, save
from support.outside import shared
from support.running import GUARD, serving, succeed
from support.tables import THREAT, applicants, scorecard

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The installs take minutes. If they came last, the other core would stand idle."""
    items.sort(key=lambda item: item.get_closest_marker("install") is None)


@dataclass(frozen=True)
class Linear:
    """A calibrated linear model, whose margins have a closed form. Its batch is fixed at 1."""

    weight: np.ndarray
    bias: np.ndarray
    eps: float
    model: Path
    data: Path
    bundle: Path

    def logits(self, x):
        return np.float32(x @ self.weight + self.bias)


@pytest.fixture(scope="session")
def linear(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linear")
    weight, bias = random_linear(classes=5)
    model = save(linear_model(weight, bias, batch=1), folder)
    x = random_rows(1500)
    np.savez(folder / "data.npz", x=x, y=(x @ weight + bias).argmax(1))
    calibration.calibrate(model, folder / "data.npz", eps=0.06, out=folder / "linear")
    return Linear(weight, bias, 0.06, model, folder / "data.npz", folder / "linear")


@pytest.fixture(scope="session")
def cascade(tmp_path_factory):
    """The bundle of a Relu network with all that one can hold: features, gradients and a band."""
    folder = tmp_path_factory.mktemp("cascade")
    model, out = save(relu_model(), folder), folder / "cascade"
    options = {"scorer": "cascade", "features": "h2", "norm": "l2"}
    options["budget"] = 12  # So small a model's gradients cost tens of passes, mostly to start.
    calibration.calibrate(model, random_rows(2000), eps=0.3, out=out, **options)
    return out


@pytest.fixture(scope="session")
def scorecard_bundle(tmp_path_factory):
    """Of `support.tables`, cut at 0.2, where only a flip from deny to grant counts."""
    folder = tmp_path_factory.mktemp("scorecard")
    decision = {"cutoff": 0.2, "flips": [(1, 0)], "class_names": ["grant", "<b>deny"]}
    model, out = save(scorecard(), folder), folder / "scorecard"
    calibration.calibrate(model, applicants(800), eps=0.4, out=out, **decision, **THREAT)
    return out


@pytest.fixture(scope="session")
def resnet_folder(tmp_path_factory, worker_id):
    """The folder in which the README's `guard calibrate` wrote the bundle resnet."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "readme"  # One for all workers.
    model, data = shared("models/resnet_2b.onnx"), shared("data/cifar10_test.npz")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            (folder / "resnet.onnx").symlink_to(model)
            (folder / "cifar10.npz").symlink_to(data)
            succeed(*GUARD, *commands("README.md", "guard calibrate")[0][1:], cwd=folder)
    return folder


@pytest.fixture(scope="session")
def server(linear):
    with serving(linear.bundle) as running:
        yield running


@pytest.fixture
def guard(capfd):
    """Run the command in this process, and return its exit code, output and errors."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capfd.readouterr()

    return run
