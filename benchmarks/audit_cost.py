"""The CPU of `guard audit` beside `guard margins` on the same rows, and the rows that each finds.

Usage: python benchmarks/audit_cost.py [SHARED]

Both commands run in this process on one core, so that neither pays for importing torch. The bundle
is calibrated on other rows. Exits 1 past a sixth of the CPU, or under 99.5% of the brittle rows.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import calibration
from calibration.inputs.problem import load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.running.triage import measure_at_eps
from calibration.running.work import working
from guard.cli import main as guard
from rig import shared, timed, use_cores
from scorers import MODELS

ROWS, CALIBRATION_ROWS = 4000, 380


def run(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        guard(list(map(str, arguments)))
    return out.getvalue()


def compare(name: str, folder: Path) -> bool:
    _, eps, options = MODELS[name]
    model, x = shared(f"models/{name}.onnx"), np.load(shared("data/cifar10_test.npz"))["x"]
    bundle, data, margins = folder / name, folder / "x.npy", folder / f"{name}.npz"
    calibration.calibrate(model, x[-CALIBRATION_ROWS:], eps=eps, out=bundle, **options)
    np.save(data, x[:ROWS])
    flags = [f"--{key}={','.join(map(str, values))}" for key, values in options.items()]
    _, full_seconds = timed(run, "margins", model, data, *flags, "-o", margins)
    said, seconds = timed(run, "audit", bundle, data, "--json")
    audit = json.loads(said)

    # An audit gives only counts, so its attack is repeated for the rows.
    with working(load_problem(model, data, **options)) as work:
        threat = ThreatModel.of("linf", work.problem.preprocessing)
        ours = measure_at_eps(work, threat, eps, "standard").bounds.brittle(eps)
    theirs = np.load(margins)["margin"] <= eps
    print(
        f"{name}: margins {full_seconds:.1f} s, audit {seconds:.1f} s, "
        f"1/{full_seconds / seconds:.1f}; found {ours[theirs].sum()} of {theirs.sum()} "
        f"({ours[theirs].mean():.2%}) and {ours[~theirs].sum()} more; the audit counted "
        f"{audit['brittle_rows']}, attacked {audit['triage']['attacked_rows']} in full and tried "
        f"{len(audit['triage']['checks'])} cuts",
        flush=True,
    )
    return bool(seconds <= full_seconds / 6 and ours[theirs].mean() >= 0.995)


if __name__ == "__main__":
    use_cores(1)
    with tempfile.TemporaryDirectory() as path:
        met = [compare(name, Path(path)) for name in list(MODELS)[:3]]
    sys.exit(int(not all(met)))
