import errno
import json
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from guard import Guard, GuardError
from guard.bundle.folder import read_bundle, write_bundle
from support.outside import ROOT
from support.running import run

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def bundle(linear, tmp_path):
    return shutil.copytree(linear.bundle, tmp_path / "bundle")


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def with_another_seed(path):
    old = read_bundle(path)
    return replace(old, manifest=replace(old.manifest, seed=123))


@pytest.mark.parametrize(
    ("bundle", "scores", "eps"),
    [
        ("bundle-v1", "scores-v1.npz", None),
        ("bundle-v2", "scores-of-v2.npz", None),
        ("bundle-v2", "scores-of-v2-at-0.1.npz", 0.1),
    ],
)
def test_a_stored_bundle_gives_the_verdicts_it_gave(bundle, scores, eps):
    then = np.load(FIXTURES / scores)
    guard = Guard.load(FIXTURES / bundle)
    now = guard.predict(guard.prepare(np.load(FIXTURES / "rows.npy")), eps=eps)
    assert 0 < then["brittle"].sum() < len(now)
    for column in ("prediction", "brittle", "margin", "risk", "logit_margin"):
        np.testing.assert_allclose(getattr(now, column), then[column], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("bundle-*")))
def test_a_stored_bundle_keeps_its_id_and_its_margin_file(name):
    folder = FIXTURES / name
    report, margins = (
        json.loads((folder / "report.json").read_text()),
        np.load(folder / "margins.npz"),
    )
    assert read_bundle(folder).manifest.calibration_id == report["calibration_id"]
    assert json.loads(margins["header"].item())["format_version"] == 1
    assert np.mean(~(margins["margin"] > report["eps"])) == report["brittle_ratio"]


@pytest.mark.parametrize("name", ["bundle-v1", "bundle-v4"])
def test_the_id_outlasts_an_editor_and_a_copy_but_not_a_change(tmp_path, name):
    path = shutil.copytree(FIXTURES / name, tmp_path / "edited")
    stored = read_bundle(path).manifest.calibration_id
    text = (path / "manifest.json").read_bytes().replace(b"\n ", b"\r\n\t ").rstrip()
    (path / "manifest.json").write_bytes(b"\xef\xbb\xbf" + text)
    write_bundle(read_bundle(path), tmp_path / "copy")
    for each in (path, tmp_path / "copy"):
        assert read_bundle(each).manifest.calibration_id == stored

    changed = with_another_seed(path)
    write_bundle(changed, path)
    assert read_bundle(path).manifest.calibration_id == changed.manifest.calibration_id != stored


@pytest.mark.parametrize(
    ("version", "table"),
    [
        (3, "rows.csv"),
        (4, "applicants.csv"),
        ("4-verified", "forest-rows.npy"),
        ("5-verified", "points.npy"),
        ("5-top-k", "points.npy"),
        (6, "applicants.csv"),
        ("6-bgr", "rows.npy"),
        ("6-gradient", "points.npy"),
        (7, "points.npy"),
        ("7-cascade", "points.npy"),
        (8, "photos"),
        (9, "loans.csv"),
        ("9-linear", "loans.csv"),
    ],
)
def test_a_stored_bundle_scores_a_table_as_it_did(guard, tmp_path, version, table):
    files = FIXTURES / f"bundle-v{version}", FIXTURES / table
    assert guard("score", *files, "-o", tmp_path / "now.npz")[0] == 0
    now, then = np.load(tmp_path / "now.npz"), np.load(FIXTURES / f"scores-of-v{version}.npz")
    assert list(now.get("id", ())) == list(then.get("id", ()))
    if "reasons" in then:  # Where several sets of columns flip a row, a search may find any.
        assert list(map(bool, now["reasons"])) == list(map(bool, then["reasons"]))
        assert (now["reasons"] != then["reasons"]).sum() <= 1
    for column in ("prediction", "brittle", "margin", "risk", "logit_margin"):
        np.testing.assert_allclose(now[column], then[column], rtol=1e-4, atol=1e-5)


def test_a_stored_bundle_of_a_table_takes_bytes_as_numbers():
    guard = Guard.load(FIXTURES / "bundle-v5-top-k")
    rows = np.ones_like(np.load(FIXTURES / "points.npy"))
    np.testing.assert_array_equal(guard.prepare(np.uint8(rows)), guard.prepare(rows))


def test_a_stored_bundle_has_its_gates_and_accepted_checks():
    manifest = read_bundle(FIXTURES / "bundle-v6").manifest
    assert [(gate.name, gate.limit) for gate in manifest.gates] == [("max_flagged_ratio", 0.9)]
    assert manifest.accepted == ("unknown-texts",)


def test_a_stored_bundle_takes_its_gates_from_its_report(tmp_path):
    path = shutil.copytree(FIXTURES / "bundle-v4", tmp_path / "b")
    report = json.loads((path / "report.json").read_text())
    gate = {"name": "min_tau", "limit": 0.99, "value": 0.5, "passed": False}
    (path / "report.json").write_text(json.dumps(report | {"gates": [gate]}))
    assert read_bundle(path).failed_gates == ("--min-tau",)


def test_version_1_answers_only_at_its_own_eps():
    guard = Guard.load(FIXTURES / "bundle-v1")
    batch = guard.prepare(np.load(FIXTURES / "rows.npy"))
    assert guard.predict(batch, eps=8 / 255).brittle.sum() == guard.predict(batch).brittle.sum()
    with pytest.raises(GuardError, match=r"version 1.*calibrate again"):
        guard.predict(batch, eps=4 / 255)


def test_files_that_only_the_old_bundle_had_do_not_linger(linear, tmp_path):
    path = shutil.copytree(FIXTURES / "bundle-v2", tmp_path / "b")
    write_bundle(read_bundle(linear.bundle), path)
    assert {file.name for file in path.glob("*.onnx")} == {
        "model.onnx",
        "scorer.onnx",
        "backward.onnx",
    }


def test_a_manifest_that_does_not_fit_its_model_is_refused(bundle):
    path = bundle / "manifest.json"
    path.write_text(path.read_text().replace('"logits_tensor": "y"', '"logits_tensor": "z"'))
    with pytest.raises(GuardError, match="fails on its own probes"):
        Guard.load(bundle)


def test_a_bundle_holds_no_pickle_and_no_whole_row(linear):
    row = np.load(linear.data)["x"][0].tobytes()
    assert {path.suffix for path in linear.bundle.iterdir()} == {".json", ".onnx", ".npz", ".html"}
    assert not any(row in content for content in contents(linear.bundle).values())
    for path in linear.bundle.glob("*.npz"):
        assert all(array.dtype != object for array in np.load(path, allow_pickle=False).values())


def test_the_probes_are_the_models_logits(linear):
    probes = np.load(linear.bundle / "probes.npz")
    expected = probes["input"] @ linear.weight + linear.bias
    np.testing.assert_allclose(probes["logits"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 10}, "format_version is 10.*upgrade"),
        ({"scorer": "cascade"}, "band"),
        ({"format_version": 0}, "format_version is 0"),
        ({"format_version": None}, "format_version is missing"),
        ({"format": "other"}, "not a bundle's"),
        ({"threshold": "low"}, "threshold"),
        ({"threshold": -1}, "threshold"),
        ({"threshold": float("nan")}, "damaged"),
        ({"eps": 0}, "eps"),
    ],
)
def test_a_manifest_that_we_cannot_trust_is_refused_by_name(bundle, change, cause):
    path = bundle / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(GuardError, match=cause):
        Guard.load(bundle)


@pytest.mark.parametrize(
    "name",
    [
        "manifest.json",
        *(f"{name}.onnx" for name in ("model", "scorer", "gradient", "logits_only")),
        *(f"{name}.npz" for name in ("probes", "rules", "logits_only_rules")),
    ],
)
def test_a_cut_or_missing_file_is_named(tmp_path, name):
    bundle = shutil.copytree(FIXTURES / "bundle-v2", tmp_path / "b")
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-20])
    with pytest.raises(GuardError, match=name):
        Guard.load(bundle)
    (bundle / name).unlink()
    with pytest.raises(GuardError, match=name):
        Guard.load(bundle)


@pytest.mark.parametrize("in_one_step", [True, False])
def test_replacing_keeps_the_users_files_and_link(bundle, tmp_path, monkeypatch, in_one_step):
    if not in_one_step:
        monkeypatch.setattr("ctypes.CDLL", lambda _: None)  # A libc without renameat2.
    (bundle / "notes").mkdir()
    (bundle / "notes/manifest.json").write_text("mine")
    link = tmp_path / "current"
    link.symlink_to(bundle)
    write_bundle(with_another_seed(bundle), link)
    assert read_bundle(bundle).manifest.seed == 123
    assert (bundle / "notes/manifest.json").read_text() == "mine"
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [bundle, link]


@pytest.mark.parametrize("failing", ["model.onnx", "manifest.json"])
def test_a_full_disk_leaves_the_old_bundle_whole(bundle, tmp_path, monkeypatch, failing):
    before, real = contents(tmp_path), Path.write_bytes

    def write_bytes(path, content):
        real(path, content[:10] if path.name == failing else content)
        if path.name == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(GuardError, match="No space left"):
        write_bundle(with_another_seed(bundle), bundle)
    assert contents(tmp_path) == before


KILLED_WHILE_WRITING = """
import dataclasses, itertools, os, pathlib, signal, sys
from guard.bundle.folder import read_bundle, write_bundle

path, calls = pathlib.Path(sys.argv[1]), itertools.count()
old = read_bundle(path)
files = {name: b"new" for name in os.listdir(path)}
new = dataclasses.replace(old, manifest=dataclasses.replace(old.manifest, seed=123), files=files)

def die(event, _):
    touches_disk = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
    if touches_disk and next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
write_bundle(new, path)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps two folders in one step")
@pytest.mark.slow
def test_kill_9_at_any_step_leaves_the_old_bundle_or_the_new(linear, tmp_path):
    old, outcomes = contents(linear.bundle), set()
    for step in range(100):
        bundle = shutil.copytree(linear.bundle, tmp_path / str(step))
        result = run(sys.executable, "-c", KILLED_WHILE_WRITING, bundle, step)
        if result.returncode != -signal.SIGKILL:
            break
        now = contents(bundle)
        assert now.keys() == old.keys()
        outcomes.add(sum(now[name] != old[name] for name in old))
    assert result.returncode == 0, result.stderr
    assert outcomes == {0, len(old)}
    assert list(tmp_path.glob(".*.tmp"))
    for bundle in list(tmp_path.glob("[0-9]*")):
        write_bundle(read_bundle(linear.bundle), bundle)
    assert not list(tmp_path.glob(".*"))
