"""The server uses grpcio's private binding, so each minor version that we admit is tested."""

import os
import re
import sys
import tomllib

import grpc
import pytest

from support.outside import ROOT
from support.running import succeed

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
LOWEST, END = map(int, re.search(r"grpcio>=1\.(\d+),<1\.(\d+)", " ".join(DEPENDENCIES)).groups())
NEVER_RELEASED = (77, 79)
BETWEEN = [minor for minor in range(LOWEST + 1, END - 1) if minor not in NEVER_RELEASED]


def test_all_other_tests_run_on_the_highest():
    assert grpc.__version__.startswith(f"1.{END - 1}.")


def test_one_file_uses_the_private_binding():
    sources = [*ROOT.glob("guard/**/*.py"), *ROOT.glob("calibration/**/*.py")]
    assert [path.name for path in sources if "cygrpc" in path.read_text()] == ["transport.py"]


@pytest.mark.install
@pytest.mark.parametrize(
    "minor", [LOWEST, *(pytest.param(minor, marks=pytest.mark.release) for minor in BETWEEN)]
)
def test_the_transport_works_on(minor, tmp_path):
    install = ["pip", "install", "--no-cache", "--no-deps", "--python", sys.executable]
    succeed(sys.executable, "-m", "uv", *install, "--target", tmp_path, f"grpcio==1.{minor}.*")
    other = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "cwd": ROOT}
    version = succeed(sys.executable, "-c", "import grpc; print(grpc.__version__)", **other)
    assert version.startswith(f"1.{minor}.")
    tests = "tests/guard/server/grpc/test_transport.py"
    succeed(
        sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", tests, **other
    )
