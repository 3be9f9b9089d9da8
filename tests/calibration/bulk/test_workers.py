"""Worker processes and Ray change no result, and a run that stops leaves nothing behind."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from operator import call

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibration.running.processes import map_in_processes
from guard import GuardError
from guard.backends.devices import check_device
from support.docs import code_blocks, commands
from support.outside import ROOT
from support.running import GUARD, eventually, on_every_core, run, succeed
from support.tables import applicants, logit

LOANS = ROOT / "tests/fixtures/bundle-v9"
EARLIER = b"an earlier output"
PAGE = "docs/calibration.md"


@pytest.fixture(scope="module")
def folder(made_once):
    """It has a few chunks of loans, and more than any test waits for."""

    def fill(folder):
        loans = pd.read_csv(ROOT / "tests/fixtures/loans.csv")
        for name, rows in (("few", 1500), ("many", 600_000)):
            drawn = loans.sample(rows, replace=True, random_state=0).assign(number=np.arange(rows))
            drawn.to_parquet(folder / f"{name}.parquet", index=False)

    return made_once("bulk", fill)


@contextmanager
def midway(folder, out):
    """A run in a process group of its own, and its two workers, once it is writing."""
    out.write_bytes(EARLIER)
    command = [*GUARD, "score", LOANS, folder / "many.parquet", "--workers", 2, "-o", out]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(list(map(str, command)), start_new_session=True, **pipes) as process:
        try:
            eventually(lambda: any(each.stat().st_size for each in out.parent.glob(".*.tmp")), 120)
            workers = process.children()
            assert len(workers) == 2
            yield process, workers
        finally:
            if process.poll() is None:
                process.kill()
    eventually(lambda: not any(map(is_alive, workers)))
    assert out.read_bytes() == EARLIER


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_output_is_the_same_for_any_number_of_workers(guard, folder, tmp_path):
    for workers in (1, 3):
        flags = "--workers", workers, "--keep-columns", "number", "--explain"
        out = tmp_path / f"{workers}.csv"
        assert guard("score", LOANS, folder / "few.parquet", *flags, "-o", out)[0] == 0
    assert (tmp_path / "1.csv").read_bytes() == (tmp_path / "3.csv").read_bytes()
    assert pd.read_csv(tmp_path / "3.csv")["number"].tolist() == list(range(1500))


def test_workers_start_only_for_enough_work_and_nothing_loads_torch(folder, tmp_path):
    script = """
import os, sys
from calibration.workflows import score
from guard.cli import main

score.SECONDS_FOR_A_WORKER = float(sys.argv[1])
try:
    main(sys.argv[2:])
finally:
    print(os.times().children_user > 0.1, "torch" in sys.modules)
"""
    job = "score", LOANS, folder / "few.parquet", "-o", tmp_path / "out.parquet"
    for seconds, has_workers in ((1e6, False), (1e-6, len(os.sched_getaffinity(0)) > 1)):
        printed = succeed(sys.executable, "-c", script, seconds, *job, env=on_every_core())
        assert printed.endswith(f"{has_workers} False\n")


def test_a_worker_has_one_thread_may_print_and_passes_a_refusal_on():
    tasks = [partial(print, "noise", flush=True), partial(os.getenv, "OPENBLAS_NUM_THREADS")]
    tasks.append(partial(check_device, "abacus"))
    results = map_in_processes(partial(partial, call), call, tasks, 2)
    assert [next(results), next(results)] == [None, "1"]
    with pytest.raises(GuardError, match="abacus"):
        next(results)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_a_killed_run_leaves_no_output_and_no_worker(guard, folder, tmp_path, name):
    with midway(folder, tmp_path / name) as (process, _):
        process.kill()
    (hidden,) = tmp_path.glob(".*.tmp")
    with pytest.raises(pa.ArrowInvalid):
        pq.read_metadata(hidden)
    assert (
        guard("score", LOANS, folder / "few.parquet", "--limit", 9, "-o", tmp_path / name)[0] == 0
    )
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.slow
@pytest.mark.parametrize(("cause", "code"), [("Ctrl-C", 130), ("a dead worker", 2)])
def test_a_run_that_is_stopped_cleans_up(folder, tmp_path, cause, code):
    with midway(folder, tmp_path / "out.csv") as (process, workers):
        if cause == "Ctrl-C":
            os.killpg(process.pid, signal.SIGINT)
        else:
            workers[0].kill()
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors) == (code, False)
    assert ("a worker process was ended by signal 9" in errors) == (code == 2)
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.npz"])
def test_a_full_disk_keeps_the_earlier_output(folder, tmp_path, name):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    (out := tmp_path / name).write_bytes(EARLIER)
    job = "score", LOANS, folder / "few.parquet", "--no-reasons", "--keep-columns", "number"
    result = run(*GUARD, *job, "-o", out, preexec_fn=limit)
    (said,) = [line for line in result.stderr.splitlines() if line and "%|" not in line]
    assert (result.returncode, "cannot write" in said) == (2, True)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, EARLIER)]


@pytest.mark.slow
def test_ray_and_the_docs_examples_give_the_local_result(scorecard_bundle, pictures, tmp_path):
    frame = applicants(900, seed=7).assign(customer=np.arange(900), region="north")
    (tmp_path / "applications").mkdir()
    for part in range(3):
        rows = frame[300 * part :][:300]
        rows.to_parquet(tmp_path / f"applications/part-{part}.parquet", index=False)
    shutil.copytree(scorecard_bundle, tmp_path / "loans")
    (_, *documented), photos = commands(PAGE, "guard score")[0], pictures.photos[0].parent
    jobs = [documented[:-2], ["score", str(pictures.bundle), str(photos), "--limit", "70"]]
    (ray_data_job,) = (block for block in code_blocks(PAGE, "python") if "ray.data" in block)
    # One Ray serves all three, since starting it takes longer than they do.
    script = f"""
import contextlib
from calibration.running.on_ray import connected
from guard.cli import main

with connected("local"):
    for number, job in enumerate({jobs!r}):
        for name, flags in (("here", []), ("ray", ["--ray", "local"])):
            with contextlib.suppress(SystemExit):
                main([*job, *flags, "-o", f"{{name}}{{number}}.parquet"])
    exec({ray_data_job!r})
"""
    variables = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    succeed(sys.executable, "-c", script, cwd=tmp_path, env=variables)
    for number in range(len(jobs)):
        here, there = (tmp_path / f"{name}{number}.parquet" for name in ("here", "ray"))
        assert here.read_bytes() == there.read_bytes()
    scores, flagged = (pd.read_parquet(tmp_path / name) for name in ("here0.parquet", "flagged"))
    flagged = flagged.sort_values("customer")
    np.testing.assert_array_equal(flagged["prediction"], logit(frame) > np.log(0.2 / 0.8))
    np.testing.assert_array_equal(flagged["brittle"], scores["brittle"])
