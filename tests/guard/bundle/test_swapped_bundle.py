"""A reader gets one whole bundle, at whichever moment another takes its place."""

import hashlib
import itertools
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from calibration.inputs.base_config import BaseConfig
from guard import GuardError
from guard.atomic import replacing_folder
from guard.bundle.folder import BACKWARD, read_bundle, write_bundle
from support.outside import ROOT

OLD, NEW = (ROOT / f"tests/fixtures/bundle-v{version}" for version in (4, "5-top-k"))


def move_link(path):
    link = path.with_name("next")
    link.symlink_to(shutil.copytree(NEW, path.with_name("new")))
    link.replace(path)


def move_link_and_remove(path):
    old = path.resolve()
    move_link(path)
    shutil.rmtree(old)


def replace_folder(path):
    with replacing_folder(path) as staged:
        shutil.copytree(NEW, staged, dirs_exist_ok=True)


def linked(folder):
    (folder / "current").symlink_to(shutil.copytree(OLD, folder / "old"))
    return folder / "current"


def as_served(path):
    bundle = read_bundle(path)
    return bundle.manifest.calibration_id, dict(bundle.files), bundle.baseline(False).score.tolist()


def as_settings(path):
    base = BaseConfig.read(path)
    return base.manifest.calibration_id, base.record, base.gates


SWAPS = pytest.mark.parametrize("swap", [move_link, move_link_and_remove, replace_folder])


@SWAPS
@pytest.mark.parametrize("read", [as_served, as_settings])
def test_a_swap_before_any_file_gives_one_bundle_or_the_other(tmp_path, monkeypatch, swap, read):
    whole, real = [read(OLD), read(NEW)], Path.open
    for step in itertools.count():
        (tmp_path / str(step)).mkdir()
        path, opened = linked(tmp_path / str(step)), itertools.count()

        def open_(file, *arguments, path=path, opened=opened, step=step, **keywords):
            if next(opened) == step:
                swap(path)
            return real(file, *arguments, **keywords)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", open_)
            assert read(path) in whole
        if next(opened) <= step:
            break
    assert step >= 2


@SWAPS
def test_the_baseline_is_that_of_the_bundle_that_was_read(tmp_path, swap):
    bundle = read_bundle(path := linked(tmp_path))
    swap(path)
    np.testing.assert_array_equal(
        bundle.baseline(False).score, np.load(OLD / "held_out.npz")["score"]
    )


@pytest.fixture
def large(tmp_path):
    """A link to a bundle with a file that is too large to be kept in memory, and its content."""
    path, content, bundle = linked(tmp_path), bytes(17 << 20), read_bundle(NEW)
    sha256 = {**bundle.manifest.sha256, BACKWARD: hashlib.sha256(content).hexdigest()}
    manifest = replace(bundle.manifest, sha256=sha256)
    write_bundle(replace(bundle, manifest=manifest, files=bundle.files | {BACKWARD: content}), path)
    return path, content


@SWAPS
def test_a_deferred_file_outlasts_its_folder(large, swap):
    path, content = large
    bundle = read_bundle(path)
    before = bundle.deferred(BACKWARD)
    swap(path)
    assert before() == before() == bundle.deferred(BACKWARD)() == content


def test_a_deferred_file_takes_no_memory_and_is_refused_if_it_was_overwritten(large):
    path, _ = large
    tracemalloc.start()
    try:
        read = read_bundle(path).deferred(BACKWARD)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
    (path / BACKWARD).write_bytes(b"other")
    with pytest.raises(GuardError, match="has changed since it was loaded"):
        read()
