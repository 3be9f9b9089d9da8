"""`guard margins`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from calibration.cli.options import (
    check_settings,
    data_argument,
    json_option,
    model_argument,
    out_option,
    setting_options,
)
from calibration.config import MarginsSettings
from calibration.memory import naming_lack_of_memory
from guard.cli.commands import Command
from guard.errors import GuardError, needs_extra
from guard.tensors import Array


@click.command(
    cls=Command,
    examples={
        "Measure the margins of 100 random rows in the L2 norm.": (
            "guard margins model.onnx test.npz --norm l2 --sample 100 -o margins.csv"
        ),
    },
)
@model_argument
@data_argument
@out_option("OUT", "Write each row's prediction and margin to this .npz or .csv file.")
@setting_options(MarginsSettings)
@json_option
@needs_extra("calibrate")
@naming_lack_of_memory()
def margins(model: Path, data: Path, out: Path, as_json: bool, **keywords: Any) -> None:
    """A row's margin is the size of the smallest change that flips its decision, in the data's
    units. The command writes no bundle, and a killed run resumes.
    """
    check_settings(MarginsSettings, model, keywords)
    from calibration.data.result_files import check_table_path, is_csv, write_table

    check_table_path(out, data)
    with needs_extra("calibrate"):
        from calibration.inputs.base_config import resolve
        from calibration.inputs.decisions import class_places
        from calibration.inputs.problem import open_problem
        from calibration.margins.bounds.sampling import Sampling
        from calibration.margins.threats.threat_model import ThreatModel
        from calibration.report import explanations
        from calibration.running.measure import measure_by_clever, measure_margins
        from calibration.running.work import ComputeTarget, working

    settings, base = resolve(MarginsSettings, model, keywords)
    compute = ComputeTarget(settings.device, settings.ray)
    problem = open_problem(model, data, settings, base, progress=True)
    save_examples, target, seed = settings.save_examples, settings.target, settings.seed
    explains = save_examples and problem.preprocessing.is_table
    if save_examples and is_csv(out) and not explains:
        raise GuardError("--save-examples needs a table, or an OUT that ends in .npz")
    rival = None
    if target is not None:
        namings = [problem.dataset.classes]
        (rival,) = class_places("--target", [target], problem.model.spec.decisions, namings)
    threat = ThreatModel.of(settings.norm, problem.preprocessing)
    with working(problem, compute, out=out, progress=True) as work:
        if settings.method == "attack":
            found = measure_margins(
                work, threat, settings.effort, seed, keep_examples=save_examples
            )
        else:
            sampling = Sampling(
                settings.radius, settings.batches, settings.batch_samples, seed, rival
            )
            found = measure_by_clever(work, np.arange(len(problem)), threat, sampling)
        table = found.table(problem)
        features: list[explanations.FeatureFigures] = []
        if explains and found.examples is not None:
            told, features = explanations.explanation_columns(
                problem, found.examples, found.columns["margin"]
            )
            table |= told
        write_table(out, table, found.header)
    summary = _summary(found.columns, problem.exempt, as_json)
    if isinstance(summary, dict):
        click.echo(
            json.dumps(summary | ({"features": list(map(asdict, features))} if explains else {}))
        )
    else:
        click.echo(
            " ".join(filter(None, [*summary, explanations.on_features(features), f"Wrote {out}."]))
        )


def _summary(columns: dict[str, Array], exempt: Array, as_json: bool) -> dict[str, Any] | list[str]:
    margin = columns["margin"]
    found = margin[np.isfinite(margin)]
    median = float(np.median(found)) if len(found) else None
    unbroken = int((np.isinf(margin) & ~exempt).sum())
    if as_json:
        counts = {"rows": len(margin), "not_found_rows": int(np.isnan(margin).sum())}
        others = {"unbroken_rows": unbroken, "exempt_rows": int(exempt.sum())}
        return counts | {"median_margin": median} | others
    sentences = [f"Found margins for {len(found):,} of {len(margin):,} rows."]
    if median is not None:
        sentences.append(f"The median is {median:.3g}.")
    if "capped" in columns and (capped := int(columns["capped"].sum())):
        sentences.append(f"The radius capped {capped:,} of them.")
    if unbroken:
        sentences.append(f"No attack flipped {unbroken:,} rows within the threat model.")
    if exempt.any():
        sentences.append(f"No flip counts from the class of {exempt.sum():,} rows.")
    return sentences
