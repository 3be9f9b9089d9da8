"""What a killed writer leaves is removed by the next, and a living writer's work is not."""

import errno
import signal
import sys

import pytest

from guard import GuardError
from guard.atomic import replacing_file, replacing_folder
from support.running import run

KILLED = """
import os, pathlib, signal, sys
from guard import atomic

with getattr(atomic, sys.argv[1])(pathlib.Path(sys.argv[2])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("replacing", [replacing_file, replacing_folder])
def test_the_next_write_removes_what_a_killed_one_left(tmp_path, replacing):
    out = tmp_path / "out[1].v2"
    assert run(sys.executable, "-c", KILLED, replacing.__name__, out).returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*.tmp"))
    others = [".other.0123abcd.tmp", f".{out.name}.mine.tmp"]
    for name in others:
        (tmp_path / name).touch()
    with replacing(out):
        pass
    assert names(tmp_path) == [*others, out.name]


def test_a_living_writer_of_the_same_output_is_left_alone(tmp_path):
    out = tmp_path / "out"
    with replacing_folder(out) as first:
        (first / "first").touch()
        with replacing_folder(out) as second:
            (second / "second").touch()
        assert names(out) == ["second"]
    assert (names(tmp_path), names(out)) == (["out"], ["first"])


def test_a_folder_that_a_kill_left_aside_comes_back(tmp_path):
    for name in (".out.0123abcd.old", ".out.0123abcd.tmp"):
        (tmp_path / name).mkdir()
    (tmp_path / ".out.0123abcd.old/notes").touch()
    with pytest.raises(GuardError, match="unchanged"), replacing_folder(tmp_path / "out"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (names(tmp_path), names(tmp_path / "out")) == (["out"], ["notes"])


def test_a_file_system_without_locks_is_written_to(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with replacing_file(tmp_path / "out") as first, replacing_file(tmp_path / "out"):
        first.write(b"first")
    assert (names(tmp_path), (tmp_path / "out").read_bytes()) == (["out"], b"first")
