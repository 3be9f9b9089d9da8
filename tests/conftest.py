import os
import shutil
from dataclasses import dataclass
from pathlib import Path

# Each worker has one core. A pool of torch or BLAS would spin on the other worker's, which makes
# both several times slower. They read this at import, and the commands that tests start inherit it.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import settings
from onnx.helper import make_node

import calibration
from guard.cli import main
from support import photos
from support.bundles import PLAIN
from support.docs import commands
from support.graphs import linear_model, make_model, random_linear, random_rows, relu_model, save
from support.outside import shared
from support.running import GUARD, on_every_core, serving, succeed
from support.tables import THREAT, applicants, scorecard

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "release: downloads much; only `make release-check` runs it")


def pytest_collection_modifyitems(items):
    """Files with long tests go first. If one came last, the other core would stand idle."""
    installs, slow = (
        {item.path for item in items if item.get_closest_marker(name)}
        for name in ("install", "slow")
    )
    items.sort(key=lambda item: (item.path not in installs, item.path not in slow))


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """`made_once(name, fill)` is a folder for all workers. The first to ask calls `fill` on it."""
    base = tmp_path_factory.getbasetemp()

    def make(name, fill):
        folder = (base if worker_id == "master" else base.parent) / name
        with FileLock(folder.with_suffix(".lock")):
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)  # What a failed attempt left.
                folder.mkdir()
                fill(folder)
                folder.with_suffix(".done").touch()
        return folder

    return make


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
def linear(made_once):
    (weight, bias), eps = random_linear(classes=5), 0.06

    def fill(folder):
        model, x = save(linear_model(weight, bias, batch=1), folder), random_rows(1500)
        np.savez(folder / "data.npz", x=x, y=(x @ weight + bias).argmax(1))
        calibration.calibrate(model, folder / "data.npz", eps=eps, out=folder / "linear")

    folder = made_once("linear", fill)
    return Linear(weight, bias, eps, folder / "model.onnx", folder / "data.npz", folder / "linear")


@pytest.fixture(scope="session")
def cascade(made_once):
    """The bundle of a Relu network with all that one can hold: features, gradients and a band."""

    def fill(folder):
        model, out = save(relu_model(), folder), folder / "cascade"
        options = {"scorer": "cascade", "features": "h2", "norm": "l2"}
        options["budget"] = 2.2  # With the default, so small a model gets gradients for all rows.
        calibration.calibrate(model, random_rows(2000), eps=0.3, out=out, **options)

    return made_once("cascade", fill) / "cascade"


@pytest.fixture(scope="session")
def scorecard_bundle(made_once):
    """Of `support.tables`, cut at 0.2, where only a flip from deny to grant counts."""

    def fill(folder):
        decision = {"cutoff": 0.2, "flips": [(1, 0)], "class_names": ["grant", "<b>deny"]}
        model, out = save(scorecard(), folder), folder / "scorecard"
        calibration.calibrate(model, applicants(800), eps=0.4, out=out, **decision, **THREAT)

    return made_once("scorecard", fill) / "scorecard"


@dataclass(frozen=True)
class Pictures:
    """A calibrated linear model of photos, which it takes as `support.photos.by_pillow` says."""

    weight: np.ndarray
    model: Path
    photos: list
    bundle: Path

    def logits(self, x):
        return np.float32(x.reshape(len(x), -1) @ self.weight)

    def logits_of(self, files):
        return self.logits(np.stack(list(map(photos.by_pillow, files))))


@pytest.fixture(scope="session")
def pictures(made_once):
    weight = np.random.default_rng(0).normal(size=(192, 3)) / 4

    def fill(folder):
        nodes = [make_node("Flatten", ["x"], ["a"]), make_node("MatMul", ["a", "w"], ["y"])]
        model = save(make_model(nodes, ["N", 3, 8, 8], ["N", 3], w=weight), folder)
        photos.write_photos(folder / "photos", 400)
        options = {"resize": (10, 10), "crop": 8, "interpolation": "bicubic", "mean": 0.5}
        options |= {"class_names": photos.NAMES, "out": folder / "pictures", **PLAIN}
        calibration.calibrate(model, folder / "photos", eps=2 / 255, **options)

    folder = made_once("pictures", fill)
    paths = sorted((folder / "photos").iterdir())
    return Pictures(weight, folder / "model.onnx", paths, folder / "pictures")


@pytest.fixture(scope="session")
def resnet_folder(made_once):
    """The folder in which the README's `guard calibrate` wrote the bundle resnet."""

    def fill(folder):
        (folder / "resnet.onnx").symlink_to(shared("models/resnet_2b.onnx"))
        (folder / "cifar10.npz").symlink_to(shared("data/cifar10_test.npz"))
        _, *arguments = commands("README.md", "guard calibrate")[0]
        succeed(*GUARD, *arguments, cwd=folder, env=on_every_core())

    return made_once("readme", fill)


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
