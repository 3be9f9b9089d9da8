"""Long runs: every core, kill -9, and what is kept between runs."""

import re
import sqlite3
import subprocess
import threading
import time
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

from calibration.running import local, tasks
from calibration.running.journal import open_journal
from guard import GuardError
from support.graphs import random_rows, relu_model, save
from support.measuring import attack
from support.running import GUARD, on_every_core, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A model and data of many chunks."""
    folder = tmp_path_factory.mktemp("job")
    x = random_rows(6000)
    x[5000:5100] = x[:100]  # Rows that come twice must not shift the chunks of a resumed run.
    np.save(folder / "x.npy", x)
    return save(relu_model((12, 128, 128, 4)), folder), folder / "x.npy"


def kill_once_rows_are_kept(command, journal):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while not journal.exists() or journal.stat().st_size < 200_000:
                assert process.poll() is None, "it ended before it could be killed"
                time.sleep(0.01)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "name", "files"),
    [
        (["margins", "--save-examples"], "out.npz", [""]),
        (
            ["calibrate", "--eps", "0.05", "--no-clever", "--no-adaptive-attack"],
            "out",
            ["margins.npz", "manifest.json", "held_out.npz"],
        ),
    ],
    ids=["margins", "calibrate"],
)
def test_a_killed_run_resumes_to_the_same_result(guard, job, tmp_path, arguments, name, files):
    whole, out = tmp_path / "whole" / name, tmp_path / name
    assert guard(*arguments, *job, "-o", whole)[0] == 0

    command = [*GUARD, *arguments, *job, "-o", out]
    kill_once_rows_are_kept(command, tmp_path / f"{name}.resume")
    assert not out.exists()
    resumed = run(*command, env=on_every_core())

    assert resumed.returncode == 0
    assert 1000 <= int(re.search(r"(\d+)/6000 rows", resumed.stderr)[1]) < 6000
    assert all((out / file).read_bytes() == (whole / file).read_bytes() for file in files)
    assert {path.name for path in tmp_path.iterdir()} - {"out.report.html"} == {"whole", name}


def test_progress_under_other_settings_is_not_taken(guard, job, tmp_path, monkeypatch):
    arguments = ["margins", *job, "--limit", 50, "-o", tmp_path / "m.npz"]
    with monkeypatch.context() as patch:
        patch.setattr(tasks.Search, "__call__", interrupt)
        assert guard(*arguments, "--std", 2)[0] == 130
    assert (tmp_path / "m.npz.resume").exists()
    assert guard(*arguments)[0] == 0
    np.testing.assert_array_equal(
        np.load(tmp_path / "m.npz")["margin"], attack(*job, limit=50)["margin"]
    )


def interrupt(*_):
    raise KeyboardInterrupt


def test_every_core_works_and_their_number_changes_nothing(job, monkeypatch):
    alone = attack(*job, limit=3000)["margin"]
    together, real = threading.Barrier(3, timeout=60), tasks.Attack.__call__

    def when_all_are_at_work(*arguments):
        together.wait()
        return real(*arguments)

    monkeypatch.setattr(local, "allowed_cores", lambda: 3)
    monkeypatch.setattr(tasks.Attack, "__call__", when_all_are_at_work)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        np.testing.assert_array_equal(attack(*job, limit=3000)["margin"], alone)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_a_second_run_on_the_same_output_is_refused(tmp_path):
    with open_journal(tmp_path / "out"):
        with pytest.raises(GuardError, match="another run"), open_journal(tmp_path / "out"):
            pass
        assert (tmp_path / "out.resume").exists()


@pytest.mark.parametrize("kind", ["text", "database"])
def test_someone_elses_file_is_left_alone(tmp_path, kind):
    path = tmp_path / "out.resume"
    if kind == "text":
        path.write_text("Ten years of experience.")
    else:
        with closing(sqlite3.connect(path)) as database:
            database.execute("CREATE TABLE jobs (title)")
    before = path.read_bytes()
    with pytest.raises(GuardError, match="move it away"), open_journal(tmp_path / "out"):
        pass
    assert path.read_bytes() == before


def test_a_full_disk_is_named_and_keeps_what_was_done(tmp_path):
    def fill():
        database = sqlite3.connect(tmp_path / "out.resume")
        with (
            mock.patch.object(sqlite3, "connect", return_value=database),
            open_journal(tmp_path / "out") as journal,
        ):
            journal.add(b"task", [b"row"], np.ones((1, 1)))
            database.execute("PRAGMA max_page_count = 1")
            journal.add(b"task", [b"large"], np.ones((1, 100_000)))

    with pytest.raises(GuardError, match="free some space"):
        fill()
    with open_journal(tmp_path / "out") as journal:
        assert journal.rows(b"task") == {b"row"}
