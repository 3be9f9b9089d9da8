"""A Guard travels with its whole bundle, as Spark, Ray and Dask send it."""

import copy
import pickle
import shutil
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from prometheus_client import CollectorRegistry

from guard import Guard, GuardError
from guard.bundle import folder as bundle_folder
from support.bundles import save_bundle
from support.outside import ROOT
from support.running import succeed

FIXTURES = ROOT / "tests/fixtures"
WAYS = {
    "pickle": lambda guard: pickle.loads(pickle.dumps(guard)),
    "cloudpickle": lambda guard: cloudpickle.loads(cloudpickle.dumps(lambda: guard))(),
    "deepcopy": copy.deepcopy,
}


def assert_as_stored(verdicts, version):
    then = np.load(FIXTURES / f"scores-of-v{version}.npz")
    for name in ("prediction", "brittle", "margin", "risk"):
        np.testing.assert_allclose(getattr(verdicts, name), then[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("version", "data"), [("7-cascade", "points.npy"), ("9", "loans.csv")])
def test_a_used_guard_is_copied_after_its_folder_was_replaced(tmp_path, way, version, data):
    rows = (np.load if data.endswith("npy") else pd.read_csv)(FIXTURES / data)
    shutil.copytree(FIXTURES / f"bundle-v{version}", folder := tmp_path / "bundle")
    with Guard.load(folder, registry=CollectorRegistry(), capture=tmp_path / "capture") as guard:
        before = guard.predict(rows, outputs=["guard_confirmed", "guard_proven"])
        shutil.rmtree(folder)
        shutil.copytree(FIXTURES / "bundle-v2", folder)
        twice = WAYS[way](WAYS[way](guard))
    after = twice.predict(rows, outputs=["guard_confirmed", "guard_proven"])
    assert_as_stored(after, version)
    np.testing.assert_array_equal(
        [after.confirmed, after.proven], [before.confirmed, before.proven]
    )


def test_a_pickle_works_in_a_process_without_the_folder(tmp_path):
    shutil.copytree(FIXTURES / "bundle-v7", tmp_path / "bundle")
    (tmp_path / "guard.pickle").write_bytes(pickle.dumps(Guard.load(tmp_path / "bundle")))
    shutil.rmtree(tmp_path / "bundle")
    script = """
import pathlib, pickle, sys, numpy
guard = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(guard.predict(numpy.load(sys.argv[2]))))
"""
    succeed(sys.executable, "-c", script, tmp_path / "guard.pickle", FIXTURES / "points.npy")
    assert_as_stored(pickle.loads((tmp_path / "guard.pickle").read_bytes()), 7)


def test_a_copy_of_a_stale_guard_flags_every_row(tmp_path):
    bundle = bundle_folder.read_bundle(FIXTURES / "bundle-v7")
    probes = bundle.arrays("probes.npz")
    save_bundle(bundle, tmp_path / "stale", probes | {"logits": probes["logits"] + 1})
    stale = WAYS["pickle"](Guard.load(tmp_path / "stale"))
    assert stale.predict(np.load(FIXTURES / "points.npy")).uncovered.all()


def test_threads_must_be_a_count():
    with pytest.raises(GuardError, match="threads is 0"):
        Guard.load(FIXTURES / "bundle-v7", threads=0)
