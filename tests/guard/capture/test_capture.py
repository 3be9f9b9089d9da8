import errno
import json
import os
import re
import resource
import shutil
import subprocess
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chisquare

from calibration.data.dataset import load_dataset
from guard import Client, GuardError
from guard.atomic import replacing_file
from guard.bundle.folder import read_bundle
from guard.capture.audit_metrics import audit_stamps, read_audits
from guard.capture.recorder import Recorder
from guard.capture.store import KEPT_DAYS, Quota, Store
from support.graphs import random_rows
from support.outside import ROOT
from support.running import GUARD, eventually, run, serving
from support.wire import MockUpstream

pytestmark = pytest.mark.slow

DAY = date(2030, 1, 1)


@pytest.fixture
def replica(linear, tmp_path):
    """A recorder without its thread, and a function that sends it rows marked with a number."""
    calibrated = read_bundle(linear.bundle).manifest

    def start(seed=0, rows=100, size=1 << 30, name="m", day=DAY, **changes):
        manifest = replace(calibrated, preprocessing=replace(calibrated.preprocessing, **changes))
        recorder = Recorder(name, tmp_path, Quota(rows, size), np.random.default_rng(seed))
        offer = recorder.follow(manifest, False, day)

        def send(mark, count, day=DAY, batch=50):
            recorder.flush(day)
            for start in range(0, count, batch):
                offer(np.full((min(batch, count - start), 12), mark, np.float32))
                recorder.flush(day)

        return send

    return start


def marks(folder):
    return load_dataset(folder).x[:][:, 0].astype(int)


def assert_sent_rows_only(folder, sent):
    kept = load_dataset(folder).x[:]
    assert set(map(bytes, kept)) <= set(map(bytes, sent))
    return len(kept)


def test_the_sample_is_uniform_over_replicas_restarts_bursts_and_days(replica, tmp_path):
    first, second = (replica(seed, rows=1000) for seed in (1, 2))
    sent, tomorrow = np.array([1000, 8000, 3000, 6000, 2000, 500]), DAY + timedelta(1)
    first(0, sent[0], batch=500)
    second(1, sent[1], batch=8000)
    first(2, sent[2], batch=1000)
    replica(3, rows=1000)(3, sent[3], batch=1000)
    first(4, sent[4], tomorrow, batch=500)
    second(5, sent[5], tomorrow, batch=100)
    kept = marks(tmp_path)
    assert 1000 < len(kept) < 1300
    for part in (kept, kept[:400]):
        assert chisquare(np.bincount(part), sent / sent.sum() * len(part)).pvalue > 0.001


def test_light_days_add_up_until_they_are_old_or_crowded_out(replica, tmp_path):
    send = replica()
    for day in range(6):
        send(day, 30, DAY + timedelta(day))
    assert np.bincount(marks(tmp_path)).tolist() == [0, 0, 30, 30, 30, 30]
    send(9, 1, DAY + timedelta(5 + KEPT_DAYS))
    assert set(marks(tmp_path)) == {5, 9}


def test_the_disk_in_use_stays_within_its_bound(replica, tmp_path):
    for day in range(4):
        for restart in range(3):
            today = DAY + timedelta(day)
            replica(10 * day + restart, 4000, 300_000, day=today)(day, 300, today)
            assert sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*")) <= 600_000
    assert len(marks(tmp_path)) > 50


def test_rows_come_back_in_data_units_and_strays_are_counted(replica, tmp_path, caplog):
    replica(mean=(1,), std=(2,), bounds=(0, 10))(3, 5)
    send = replica(1, mean=(2,), std=(4,), bounds=(0, 10))
    send(2, 4)
    send(3, 2)
    next(path for path in tmp_path.rglob("*.npy") if np.load(path)[0] == 2).write_bytes(b"")
    assert sorted(marks(tmp_path)) == [7] * 5 + [10] * 3
    assert "2 rows that are outside the bounds" in caplog.text
    assert "1 row that is damaged" in caplog.text


@pytest.mark.parametrize("own", [(0.1, 0.7), (0.1, None), (None, 0.7)])
def test_a_features_own_bounds_leave_strays_out_and_forgive_rounding(
    replica, tmp_path, caplog, own
):
    send = replica(bounds=None, feature_bounds=(own, *[(None, None)] * 11))
    for mark in (-5, 0.1 - 1e-6, 0.5, 0.7 + 1e-6, 5):
        send(mark, 1)
    kept = np.sort(load_dataset(tmp_path).x[:][:, 0])
    low, high = (0.1 - 1e-6, -5), (0.7 + 1e-6, 5)
    expected = [0.5, *([0.1] if own[0] else low), *([0.7] if own[1] else high)]
    assert kept.tolist() == np.sort(np.float32(expected)).tolist()
    assert re.search(f"{5 - len(kept)} (row that is|rows that are) outside the bounds", caplog.text)


def test_models_are_kept_apart_whatever_their_names(replica, tmp_path):
    for mark, name in enumerate(["..", "../up", "é" * 200]):
        replica(name=name)(mark, 2)
    assert sorted(marks(folder)[0] for folder in tmp_path.iterdir()) == [0, 1, 2]
    with pytest.raises(GuardError, match="captures of 3 models; give one"):
        load_dataset(tmp_path)


def test_the_released_format_opens_and_a_newer_one_is_refused(tmp_path):
    fixtures = ROOT / "tests/fixtures"
    kept, sent = load_dataset(fixtures / "capture-v1").x[:], np.load(fixtures / "rows.npy")[:5]
    np.testing.assert_allclose(np.sort(kept, None), np.sort(sent, None) / 255, atol=1e-6)
    (header,) = shutil.copytree(fixtures / "capture-v1", tmp_path / "new").rglob("capture.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 3}))
    with pytest.raises(GuardError, match=r"format_version 3.*upgrade"):
        load_dataset(tmp_path / "new")


def test_only_the_latest_audit_of_each_served_model_is_exported(tmp_path):
    def write(file, model, when):
        lines = ["# TYPE guard_audit_timestamp_seconds gauge", "guard_predictions_total 1"]
        lines.insert(1, f'guard_audit_timestamp_seconds{{model="{model}"}} {when}')
        (tmp_path / file).write_text("\n".join(lines))

    for file, model, when in [("a", "m", 2), ("b", "m", 1), ("c", "n", 3), ("d", "gone", 4)]:
        write(f"{file}.prom", model, when)
    (tmp_path / "e.prom").write_bytes(b"\xff{")
    (family,) = read_audits(tmp_path, ["m", "n"])
    assert [(s.labels["model"], s.value) for s in family.samples] == [("m", 2), ("n", 3)]


@pytest.mark.parametrize("sidecar", [False, True])
def test_a_server_keeps_what_it_scored_for_its_owner_alone(linear, tmp_path, sidecar):
    x, capture = random_rows(40), tmp_path / "capture"
    with MockUpstream(linear.logits).listening() as upstream:
        flags = ["--capture", capture, *(["--upstream", upstream.address] if sidecar else [])]
        with serving(linear.bundle, *flags, umask=0) as server, Client(server.grpc) as client:
            client.predict(x)
    assert assert_sent_rows_only(capture, x) == 40
    assert load_dataset(capture).capture.sidecar == sidecar
    assert {path.stat().st_mode & 0o777 for path in [capture, *capture.rglob("*")]} == {
        0o600,
        0o700,
    }


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(linear):
    ports = ["--port", "0", "--metrics-port", "0"]
    result = run(*GUARD, "serve", linear.bundle, *ports, "--capture", linear.data / "inside")
    assert result.returncode == 2
    assert "give --capture a folder" in result.stderr


@pytest.fixture
def clock(monkeypatch):
    """A list whose one entry is the time that the capture sees."""
    now = [1000.0]
    monkeypatch.setattr("guard.capture.recorder.time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


def recording(linear, folder, rows):
    recorder = Recorder("m", folder, Quota(rows, 1 << 30), np.random.default_rng(0))
    return recorder, recorder.follow(read_bundle(linear.bundle).manifest, False, DAY)


@pytest.mark.parametrize("stored", [3000, 4000], ids=["filling", "full"])
def test_light_traffic_seldom_lists_a_large_day(linear, tmp_path, clock, monkeypatch, stored):
    recorder, offer = recording(linear, tmp_path, 4000)
    offer(random_rows(stored))
    recorder.flush(DAY)
    listed, real, writes = [], os.listdir, [clock[0]]
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(names := real(path)) or names)
    for _ in range(180):
        clock[0] += 1
        offer(random_rows(5))
        if recorder.is_due(DAY):
            recorder.flush(DAY)
            writes.append(clock[0])
    assert stored < len(listed) < 6 * 4000
    assert np.diff([*writes, clock[0]]).max() <= 61
    recorder.flush(DAY)
    assert recorder.rows == len(load_dataset(tmp_path)) == min(4000, stored + 900)


def test_first_rows_a_burst_and_a_new_day_do_not_wait(linear, tmp_path, clock):
    recorder, offer = recording(linear, tmp_path, 4000)
    recorder.flush(DAY)
    for rows, is_due in [(0, False), (1, True), (2000, True), (1, False), (200, True)]:
        clock[0] += 1
        if rows:
            offer(random_rows(rows))
        assert recorder.is_due(DAY) == is_due
        if is_due:
            recorder.flush(DAY)
    assert recorder.is_due(DAY + timedelta(1))


def test_an_audit_is_stamped_anew_only_when_it_changes(tmp_path):
    with replacing_file(tmp_path / "a.prom") as file:
        file.write(b"1")
    first = audit_stamps(tmp_path)
    (tmp_path / "other").touch()
    assert audit_stamps(tmp_path) == first
    with replacing_file(tmp_path / "a.prom") as file:
        file.write(b"2")
    assert audit_stamps(tmp_path) != first


def test_rows_are_counted_though_the_disk_fills_in_a_write(linear, tmp_path, monkeypatch):
    real, room = os.open, iter(range(254))  # The header takes one file.

    def cramped(path, flags, *rest, **keywords):
        if flags & os.O_CREAT and next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", cramped)
    for day in (DAY, DAY, DAY + timedelta(1)):  # It fills, and then two servers start on it.
        recorder, offer = recording(linear, tmp_path, 4000)
        recorder.flush(day)
        offer(random_rows(400))
        recorder.flush(day)
        assert recorder.failures
        assert recorder.rows == len(list(tmp_path.rglob("*.npy"))) == 253


def test_a_hung_disk_delays_no_row(linear, tmp_path, monkeypatch):
    recorder, offer = recording(linear, tmp_path, 10)
    hanging, freed, add = threading.Event(), threading.Event(), Store.add
    monkeypatch.setattr(Store, "add", lambda *a: (hanging.set(), freed.wait(30), add(*a))[-1])
    flush = threading.Thread(target=recorder.flush, args=[DAY])
    flush.start()
    assert hanging.wait(30)
    offer(random_rows(5000))
    assert flush.is_alive()
    freed.set()
    flush.join()
    recorder.flush(DAY)
    assert len(load_dataset(tmp_path)) == 10


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and the options under which a server soon cannot write to it."""
    with suppress(OSError, subprocess.CalledProcessError):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path], check=True)
    yield tmp_path
    if tmp_path.is_mount():
        subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_fails_no_request_and_leaves_a_capture(linear, small_disk):
    x = random_rows(400)
    with (
        serving(linear.bundle, "--capture", small_disk, stderr=subprocess.PIPE) as server,
        Client(server.grpc) as client,
    ):
        client.predict(x[:20])
        eventually(lambda: server.metric("guard_capture_rows") == 20)
        if not small_disk.is_mount():  # Without the right to mount, writes fail by a limit.
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (64, 64))
        for number in (1, 2):
            assert all(len(client.predict(row[None])) == 1 for row in x[20:])
            eventually(lambda n=number: server.metric("guard_capture_failures_total") >= n)
        stored = len(list(small_disk.rglob("*.npy")))
        assert server.metric("guard_capture_rows") == stored
        server.process.terminate()
        assert server.process.stderr.read().count(b"cannot be captured") == 1
    assert 20 <= assert_sent_rows_only(small_disk, x) < 400
    with serving(linear.bundle, "--capture", small_disk) as server, Client(server.grpc) as client:
        assert len(client.predict(x)) == 400


def test_a_kill_in_the_midst_of_writing_leaves_a_capture(linear, tmp_path):
    x, kept = random_rows(12_000), 0
    for part in np.split(x, 3):
        flags = ["--capture", tmp_path, "--capture-rows", 20_000]
        with serving(linear.bundle, *flags) as server, Client(server.grpc) as client:
            assert len(client.predict(part)) == 4000
            eventually(lambda before=kept: len(list(tmp_path.glob("*/*/*.npy"))) > before)
            server.process.kill()
        before, kept = kept, assert_sent_rows_only(tmp_path, x)
        assert kept > before
