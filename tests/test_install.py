"""Installs into fresh environments, used outside the checkout. These need a package index."""

import json
import re
import shutil
import sys
import tomllib
from itertools import chain

import pytest

from guard import Client
from support.graphs import random_rows
from support.outside import ROOT, absent, program
from support.running import run, serving, succeed

pytestmark = pytest.mark.install
PINNED = ["--constraint", ROOT / "constraints.txt"]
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
def install(tmp_path):
    def into_fresh_environment(*arguments):
        succeed(sys.executable, "-m", "venv", tmp_path / "venv")
        succeed(tmp_path / "venv/bin/pip", "install", "--no-compile", *arguments)
        return tmp_path / "venv/bin"

    yield into_fresh_environment
    shutil.rmtree(tmp_path / "venv")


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


def test_the_wheel_runs_the_demo_and_so_does_an_install_from_git(wheel, install, tmp_path):
    assert_the_demo_runs(programs := install(f"{wheel}[cpu,calibrate]", *PINNED), tmp_path)
    if run(program("git"), "-C", ROOT, "rev-parse", "HEAD").returncode:
        absent("needs a git checkout")
    succeed(programs / "pip", "uninstall", "--yes", "margin-guard")
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips need a host.
    succeed(programs / "pip", "install", f"margin-guard[cpu,calibrate] @ {url}", *PINNED)
    assert_the_demo_runs(programs, tmp_path)


def test_the_cpu_extra_serves_without_torch(wheel, install, linear, tmp_path):
    programs = install(f"{wheel}[cpu]", "protobuf>=7")
    installed = set(re.findall(r"^[\w-]+", succeed(programs / "pip", "freeze"), re.MULTILINE))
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


def test_the_lowest_versions_that_are_allowed_run_the_main_job(wheel, tmp_path):
    """Each bound is installed exactly, so one that no longer installs or works is found out."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [project["optional-dependencies"][name] for name in ("cpu", "data", "calibrate")]
    ranges = [each for each in chain(project["dependencies"], *extras) if ">=" in each]
    lowest = [re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", each) for each in ranges]
    programs, folder = tmp_path / "venv/bin", tmp_path / "work"
    folder.mkdir()
    succeed(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    try:
        install = ["pip", "install", "--no-cache", "--python", programs.parent]
        succeed(sys.executable, "-m", "uv", *install, f"{wheel}[cpu,calibrate]", *lowest)
        succeed(programs / "python", "-c", THE_USERS_FILES, cwd=folder)
        for model, data, flags in [
            ("table.pt2", "rows.csv", ["--trust-model", "--label-column", "y", "--eps", 0.5]),
            ("table.pt2", "rows.parquet", ["--trust-model", "--label-column", "y", "--eps", 0.5]),
            ("images.pt2", "images", ["--trust-model", "--eps", 0.03, "--scorer", "gradient"]),
        ]:
            succeed(programs / "guard", "calibrate", model, data, *flags, "-o", "b", cwd=folder)
            audit = succeed(programs / "guard", "audit", "b", data, "--json", cwd=folder)
            assert json.loads(audit)["recall"] >= 0.95
        shutil.rmtree(folder)
        assert_the_demo_runs(programs, tmp_path)
    finally:
        shutil.rmtree(programs.parent)
