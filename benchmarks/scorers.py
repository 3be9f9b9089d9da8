"""Each scorer's quality and cost on six models, and the robust-accuracy estimate's error.

Usage: python benchmarks/scorers.py [SHARED [KEEP [MODEL...]]]

Calibration takes rows 0 to 3,999. Other rows, with margins from an independent attack, judge it.
Each figure is the mean of three seeds, which share one attack.
Costs are CPU time over the plain model's in ONNX Runtime, in turns on one core, in batches of 32:
for the bundle's model and scorer, and for all of `Guard.predict`, with its checks and its risk.
Bundles in the folder KEEP spare the next run its attacks. Exits 1 past a limit.
"""

import logging
import os
import sys
import tempfile
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import calibration
from calibration.inputs.problem import load_problem
from calibration.margins.threats.threat_model import ThreatModel
from calibration.report.quality import quality
from calibration.running.measure import measure_by_attack
from calibration.running.work import working
from calibration.stats.evaluation import calibration_error, reliability
from calibration.stats.robust_count import count_robust
from guard import Guard
from guard.backends.onnx_runtime import OnnxGraph, open_session
from guard.bundle.folder import MODEL, read_bundle
from guard.detection.scorers import ScorerGraphs, gather_evidence
from guard.detection.verdicts import logit_margin
from guard.tensors import Array
from rig import RESNET, shared, timed, use_cores

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
MODELS: dict[str, tuple[str, float, dict[str, Any]]] = {
    "resnet_2b": ("cifar10", 2 / 255, RESNET),
    "resnet_4b": ("cifar10", 2 / 255, RESNET),
    "cifar10_vit_pgd_2_3_16": ("cifar10", 2 / 255, RESNET | {"std": (0.2023, 0.1994, 0.2010)}),
    "cifar10_resnet20_standard": ("cifar10", 0.25 / 255, IMAGENET),
    "mnist_lenet5_pgd_eps0.3": ("mnist", 0.3, {}),
    "cifar10_resnet20_pgd8": ("cifar10", 8 / 255, {}),
}
# Each with its budget, where it has one.
SCORERS = {
    "logit": ("logit", 3),
    "auto": ("auto", 3),
    "cascade, 2": ("cascade", 2),
    "cascade, 3": ("cascade", 3),
    "gradient": ("gradient", 3),
}
# The most FPR at 95% recall, in percent, for each of those but the first.
LIMITS = {
    "resnet_2b": (1.5, 0.3, 0.2, 0.2),
    "resnet_4b": (2.4, 0.8, 0.2, 0.2),
    "cifar10_vit_pgd_2_3_16": (1.3, 0.3, 0.2, 0.2),
    "cifar10_resnet20_standard": (4.5, 1, 0.3, 0.2),
    "mnist_lenet5_pgd_eps0.3": (16, 16, 16, 9),
    "cifar10_resnet20_pgd8": (7.3, 1.8, 0.7, 0.6),
}
MOST_FREE_COST, MOST_GRADIENT_COST, BUDGET_ERROR = 1.25, 6, 0.15
SEEDS = 3
ROWS, BATCH_ROWS, TURN_ROWS, TIMED_SECONDS = 4000, 32, 320, 3
SURVEYS, SURVEYED_ROWS = 1000, 500


class Figures(NamedTuple):
    fpr: float  # At 95% recall.
    tau: float
    recall: float  # At the bundle's threshold, as is the next.
    false_flags: float
    ece: float
    cost: float
    whole_cost: float


def costs(path: Path, plain: bytes, batch: Array) -> list[float]:
    cores = os.sched_getaffinity(0)
    use_cores(1)
    bundle, session = read_bundle(path), open_session(plain)
    manifest, name = bundle.manifest, session.get_inputs()[0].name
    model, scorer = OnnxGraph(bundle.files[MODEL]), ScorerGraphs.of(bundle).open()
    contenders: list[Callable[[Array], object]] = [
        lambda part: session.run(None, {name: part}),
        lambda part: scorer(gather_evidence(part, model.run(part), manifest.model)),
        Guard.load(path).predict,
    ]

    def turn(contender: Callable[[Array], object], rows: Array) -> float:
        # A copy is in the cache, as a request is. The first batch only brings the code there too.
        parts = np.split(rows, TURN_ROWS // BATCH_ROWS)
        return sum([timed(contender, part.copy())[1] for part in parts][1:])

    seconds, turns = (
        np.zeros(len(contenders)),
        cycle(np.array_split(batch, len(batch) // TURN_ROWS)),
    )
    while seconds.sum() < TIMED_SECONDS:
        rows = next(turns)[:TURN_ROWS]
        seconds += [turn(contender, rows) for contender in contenders]
    os.sched_setaffinity(0, cores)
    return [float(each / seconds[0]) for each in seconds[1:]]


def judge(bundle: Path, plain: bytes, x: Array, margin: Array, eps: float) -> Figures:
    guard = Guard.load(bundle)
    verdicts, brittle = guard.predict(batch := guard.prepare(x)), margin <= eps
    found = quality(verdicts.margin, margin, eps)
    return Figures(
        found.fpr_at_95_recall,
        found.kendall_tau or 0,
        float(verdicts.brittle[brittle].mean()),
        float(verdicts.brittle[~brittle].mean()),
        calibration_error(reliability(verdicts.risk, brittle)),
        *costs(bundle, plain, batch),
    )


def compare(model: str, folder: Path) -> bool:
    data, eps, options = MODELS[model]
    models, truths = ("eps8", "eps8") if "pgd8" in model else ("models", "truth")
    path, truth = shared(f"{models}/{model}.onnx"), np.load(shared(f"{truths}/{model}_linf.npz"))
    x = np.load(shared(f"data/{data}_test.npz"))["x"]
    plain = load_problem(path, x[:8], **options).model.proto.SerializeToString()  # Batch freed.
    print(f"\n{model}")
    print("scorer          FPR at 95%    tau  recall  false flags    ECE   cost  whole  by seed")
    table, out = {}, folder / model
    for label, (scorer, budget) in SCORERS.items():
        found, chosen = [], set()
        for seed in range(1 if scorer == "logit" else SEEDS):
            checks: dict[str, Any] = {"adaptive_attack": False, "clever": False}
            settings = {"eps": eps, "scorer": scorer, "budget": budget, "seed": seed, **options}
            chosen.add(
                calibration.calibrate(path, x[:ROWS], out=out, **settings, **checks).report.scorer
            )
            found.append(judge(out, plain, x[truth["rows"]], truth["margin"], eps))
        table[label] = row = Figures(*np.mean(found, axis=0))
        label = f"auto: {'/'.join(sorted(chosen))}" if scorer == "auto" else label
        print(
            f"{label:14} {row.fpr:11.2%} {row.tau:6.3f} {row.recall:7.1%} {row.false_flags:12.1%}"
            f" {row.ece:6.3f} {row.cost:6.3f} {row.whole_cost:6.3f} ",
            *(f"{each.fpr:.2%}" for each in found),
            flush=True,
        )
    missed = misses(model, table)
    print(*(f"MISSED: {limit}\n" for limit in missed), sep="", end="")
    return not missed


def misses(model: str, table: dict[str, Figures]) -> list[str]:
    limits = dict(zip(list(SCORERS)[1:], LIMITS[model], strict=True))
    met = {f"the FPR of {name}": 100 * table[name].fpr <= most for name, most in limits.items()}
    met["the cost of auto"] = table["auto"].cost <= MOST_FREE_COST
    met["the cost of gradient"] = table["gradient"].cost <= MOST_GRADIENT_COST
    for name, (scorer, budget) in SCORERS.items():
        if scorer == "cascade":
            met[f"the cost of {name}"] = abs(table[name].cost / budget - 1) <= BUDGET_ERROR
    if "lenet" not in model:  # There our attack finds a third more brittle rows than the other.
        met["ECE"] = all(row.ece <= 0.02 for row in table.values())
        met["the tau of gradient"] = table["gradient"].tau >= 0.93
    return [name for name, is_met in met.items() if not is_met]


def flag_share(model: str, folder: Path) -> bool:
    """With the margins of the bundle that `compare` left, and judged on the same other rows."""
    truth = np.load(shared(f"truth/{model}_linf.npz"))
    x, out = np.load(shared("data/cifar10_test.npz"))["x"], folder / f"{model}-share"
    options: dict[str, Any] = {"scorer": "auto", "adaptive_attack": False, "clever": False}
    eps = calibration.calibrate(
        folder / model, x[:ROWS], flag_share=0.1, out=out, **options
    ).report.eps
    guard = Guard.load(out)
    flagged = guard.predict(guard.prepare(x[truth["rows"]])).brittle
    recall = flagged[truth["margin"] <= eps].mean()
    print(f"{model:24} eps {255 * eps:.2f}/255 flags {flagged.mean():.1%}, recall {recall:.1%}")
    return bool(0.08 <= flagged.mean() <= 0.12)


def survey(model: str) -> bool:
    """Each seed draws from the margins of one full attack."""
    data, eps, options = MODELS[model]
    problem = load_problem(
        shared(f"models/{model}.onnx"), shared(f"data/{data}_test.npz"), **options
    )
    right = np.flatnonzero(problem.prediction == problem.dataset.labels)
    with working(problem) as work:
        threat = ThreatModel.of("linf", work.problem.preprocessing)
        margin = measure_by_attack(work, threat, "standard", index=right).bounds.margin
    score, robust = logit_margin(problem.logits[right]), np.sum(margin > eps)
    counts = [
        count_robust(score, margin.__getitem__, eps, SURVEYED_ROWS, 0.95, rng)
        for rng in map(np.random.default_rng, range(SURVEYS))
    ]
    points = 100 / len(problem)
    error = points * np.mean([abs(count.estimate - robust) for count in counts])
    width = points * np.mean([count.high - count.low for count in counts])
    covered = np.mean([count.low <= robust <= count.high for count in counts])
    print(f"{model:24} {points * robust:11.2f} {error:11.2f} {width:15.2f} {covered:9.1%}")
    return bool(error <= 0.7 and covered >= 0.95)


def main(folder: Path) -> int:
    logging.disable(logging.WARNING)
    models = sys.argv[3:] or list(MODELS)
    met = [compare(model, folder) for model in models]
    print("\nWith --flag-share 0.1")
    met += [flag_share(model, folder) for model in list(MODELS)[:3] if model in models]
    print(f"\nRobust accuracy in points, from {SURVEYED_ROWS} attacks, over {SURVEYS} seeds")
    print("model                    full attack  mean error  interval width  coverage")
    met += [survey(model) for model in list(MODELS)[:3] if model in models]
    return int(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(sys.argv[2] if sys.argv[2:] else name)))
