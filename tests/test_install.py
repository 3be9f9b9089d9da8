"""Installs into fresh environments, used outside the checkout. These need a package index."""

import json
import re
import shutil
import sys
import tomllib
from importlib.metadata import distribution
from itertools import chain

import numpy as np
import pytest

from guard import Client
from support.docs import code_blocks, commands
from support.graphs import random_rows
from support.outside import ROOT, absent, program, shared
from support.running import on_every_core, run, serving, succeed

pytestmark = pytest.mark.install
PINNED = ["--constraint", ROOT / "constraints.txt"]
# Unpacking these again and compiling their modules would take a minute.
LARGE = [
    *("fonttools", "grpcio", "imagecodecs", "matplotlib", "networkx", "numpy", "onnx"),
    *("onnxruntime", "onnxscript", "pandas", "pyarrow", "scikit-learn", "scipy", "sympy", "torch"),
]
THE_USERS_FILES = """
import pathlib, numpy, pandas, torch
from PIL import Image
from torch import nn

torch.manual_seed(0)
x = torch.randn(300, 6)
table = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3)).eval()
torch.export.save(torch.export.export(table, (x[:2],)), "table.pt2")
frame = pandas.DataFrame(x.numpy(), columns=list("abcdef")).assign(y=table(x).argmax(1).numpy())
frame.to_csv("rows.csv", index=False)
frame.to_parquet("rows.parquet")

pixels = torch.randint(256, (300, 3, 6, 6), dtype=torch.uint8)
images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)).eval()
images[3].bias.data -= images(pixels / 255).mean(0)
torch.export.save(torch.export.export(images, (pixels[:2] / 255,)), "images.pt2")
pathlib.Path("images").mkdir()
for number, image in enumerate(pixels.permute(0, 2, 3, 1).numpy()):
    Image.fromarray(image).save(f"images/{number}.png")
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that both are known to be whole."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The bin folder of an empty environment."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # The checkout would stand in for the install.
    succeed(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")


def pip(programs, *arguments):
    return succeed(sys.executable, "-m", "pip", "--python", programs / "python", *arguments)


def site_packages(programs):
    (folder,) = programs.parent.glob("lib/*/site-packages")
    return folder


def lend(names, programs, folder):
    """Show these packages of ours to another environment, whose pip can then not change them."""
    for package in map(distribution, names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (folder / top).symlink_to(package.locate_file(top))
    (site_packages(programs) / "lent.pth").write_text(str(folder))


def installed_files(programs):
    """The content of each file of the product."""
    site = site_packages(programs)
    files = [*site.glob("guard/**/*"), *site.glob("calibration/**/*")]
    files += [programs / "guard", *site.glob("margin_guard-*/METADATA")]
    return {path: path.read_bytes() for path in files if path.is_file() and path.suffix != ".pyc"}


def assert_the_demo_runs(programs, folder):
    out = succeed(programs / "guard", "demo", cwd=folder)
    counts = [tuple(map(int, pair)) for pair in re.findall(r"(\d+) of +(\d+) flagged", out)]
    brittle, others, attacked, _ = (flagged / sent for flagged, sent in counts)
    assert brittle > 0.9
    assert others < 0.5
    assert attacked == 1
    flagged, sent = map(sum, zip(*counts, strict=True))
    assert f'guard_predictions_total{{model="digits"}} {sent}.0' in out
    assert f'guard_brittle_predictions_total{{model="digits"}} {flagged}.0' in out
    assert [path.name for path in folder.iterdir()] == ["venv"]


def assert_the_readmes_job_runs(programs, folder):
    """Calibrate the README's ResNet, serve it, and call it, all with the installed programs."""
    (folder / "resnet.onnx").symlink_to(shared("models/resnet_2b.onnx"))
    (folder / "cifar10.npz").symlink_to(shared("data/cifar10_test.npz"))
    (_, *calibrate), (_, _, *serve) = commands("README.md", "guard calibrate")
    succeed(programs / "guard", *calibrate, cwd=folder, env=on_every_core())
    with serving(*serve, guard=[programs / "guard"], cwd=folder) as server:
        client = code_blocks("README.md", "python")[0].replace("127.0.0.1:8001", server.grpc)
        client += "np.save('flags.npy', verdicts.brittle)"
        succeed(programs / "python", "-c", client, cwd=folder)
    truth = np.load(shared("truth/resnet_2b_linf.npz"))
    assert truth["rows"][-8:].tolist() == list(range(9992, 10000))
    flags, margin = np.load(folder / "flags.npy"), truth["margin"][-8:] * 255
    assert set(flags[margin < 1]) == {True}  # In levels, of which eps is 2.
    assert set(flags[margin > 4]) == {False}


def test_the_wheel_runs_the_demo_and_the_readme_and_so_does_an_install_from_git(
    wheel, programs, tmp_path, tmp_path_factory
):
    lend(LARGE, programs, tmp_path_factory.mktemp("lent"))
    out = pip(programs, "install", "--no-compile", f"{wheel}[cpu,calibrate]", *PINNED)
    required = re.findall(r"already satisfied: ([\w-]+)", out.lower())
    assert set(required) >= set(LARGE)  # So the loan hides no dependency that the wheel forgot.
    assert_the_demo_runs(programs, tmp_path)
    assert_the_readmes_job_runs(programs, tmp_path_factory.mktemp("wheel"))

    if run(program("git"), "-C", ROOT, "rev-parse", "HEAD").returncode:
        absent("needs a git checkout")
    from_the_wheel = installed_files(programs)
    pip(programs, "uninstall", "--yes", "margin-guard")
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips need a host.
    pip(programs, "install", "--no-compile", f"margin-guard[cpu,calibrate] @ {url}", *PINNED)
    if installed_files(programs) != from_the_wheel:  # Otherwise these very files have just run it.
        assert_the_readmes_job_runs(programs, tmp_path_factory.mktemp("git"))


def test_the_cpu_extra_serves_without_torch(wheel, programs, linear, tmp_path):
    pip(programs, "install", "--no-compile", f"{wheel}[cpu]", "protobuf>=7")
    installed = set(re.findall(r"^[\w-]+", pip(programs, "freeze"), re.MULTILINE))
    assert "onnxruntime" in installed
    assert installed.isdisjoint({"torch", "onnx", "scipy", "scikit-learn"})

    guard = programs / "guard"
    with serving(linear.bundle, guard=[guard], cwd=tmp_path) as server:
        with Client(server.grpc) as client:
            assert len(client.predict(random_rows(3))) == 3
        served = succeed(guard, "predict", server.grpc, linear.data, cwd=tmp_path)
    assert served == succeed(guard, "score", linear.bundle, linear.data, cwd=tmp_path)

    refusal = run(guard, "demo", cwd=tmp_path)
    assert refusal.returncode == 2
    assert refusal.stderr.endswith("pip install 'margin-guard[calibrate]'\n")


@pytest.mark.release
def test_the_lowest_versions_that_are_allowed_run_the_main_job(wheel, programs, tmp_path):
    """Each bound is installed exactly, so one that no longer installs or works is found out."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = ("cpu", "data", "calibrate", "boosters", "hf")
    extras = [project["optional-dependencies"][name] for name in names]
    ranges = [each for each in chain(project["dependencies"], *extras) if ">=" in each]
    lowest = [re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", each) for each in ranges]
    (folder := tmp_path / "work").mkdir()
    install = ["pip", "install", "--no-cache", "--python", programs.parent]
    succeed(sys.executable, "-m", "uv", *install, f"{wheel}[cpu,boosters,hf]", *lowest)
    succeed(programs / "python", "-c", THE_USERS_FILES, cwd=folder)
    for model, data, flags in [
        ("table.pt2", "rows.csv", ["--trust-model", "--label-column", "y", "--eps", 0.5]),
        ("table.pt2", "rows.parquet", ["--trust-model", "--label-column", "y", "--eps", 0.5]),
        ("images.pt2", "images", ["--trust-model", "--eps", 0.03, "--scorer", "gradient"]),
    ]:
        succeed(programs / "guard", "calibrate", model, data, *flags, "-o", "b", cwd=folder)
        audit = succeed(programs / "guard", "audit", "b", data, "--json", cwd=folder)
        assert json.loads(audit)["calibration_rows"] == 300
        scores = succeed(programs / "guard", "score", "b", data, "--json", cwd=folder)
        assert 0 < json.loads(scores)["flagged_rows"] < 300
    shutil.rmtree(folder)
    assert_the_demo_runs(programs, tmp_path)
