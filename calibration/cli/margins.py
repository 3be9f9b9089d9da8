"""`guard margins`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from calibration.cli.options import measuring_options, out_option
from calibration.cli.values import number
from guard.errors import GuardError
from guard.tensors import Array


@click.command()
@out_option("OUT", "An .npz or .csv file.")
@click.option("--method", type=click.Choice(["attack", "clever"]), default="attack")
@click.option(
    "--save-examples",
    is_flag=True,
    help="Keep the attack's examples too, and for a table what they change.",
)
@click.option(
    "--radius",
    type=number,
    help="CLEVER's ball, in data units.  [default: twice each row's first-order distance]",
)
@click.option(
    "--target",
    metavar="CLASS",
    help="CLEVER's distance to this class alone.",
)
@click.option("--batches", type=click.IntRange(5, 10_000), default=50, help="CLEVER's batches.")
@click.option(
    "--batch-samples", type=click.IntRange(1, 4096), default=64, help="Points in each of them."
)
@measuring_options
def margins(
    out: Path,
    method: str,
    save_examples: bool,
    radius: float | None,
    target: str | None,
    batches: int,
    batch_samples: int,
    norm: str,
    effort: str,
    seed: int,
    device: str,
    ray: str | None,
    as_json: bool,
    **inputs: Any,
) -> None:
    """Measure how far each row of DATA lies from MODEL's decision boundary."""
    from calibration.data.tables import check_table_path, is_csv, write_table
    from calibration.extra import needs_calibrate_extra

    check_table_path(out, inputs["data"])
    if save_examples and method != "attack":
        raise GuardError("--save-examples needs --method attack")
    if radius is not None and (radius <= 0 or method != "clever"):
        raise GuardError("--radius needs --method clever, and a distance above 0")
    if target is not None and method != "clever":
        raise GuardError("--target needs --method clever")
    with needs_calibrate_extra():
        from calibration.inputs.decisions import class_places
        from calibration.inputs.problem import load_problem
        from calibration.margins.bounds.clever import Sampling
        from calibration.margins.threats.threat_model import ThreatModel
        from calibration.report import explanations
        from calibration.running.measure import measure_by_clever, measure_margins
        from calibration.running.work import Place, working

    place = Place(device, ray)
    problem = load_problem(effort=effort, progress=True, **inputs)
    explains = save_examples and problem.preprocessing.is_table
    if save_examples and is_csv(out) and not explains:
        raise GuardError("--save-examples needs a table, or an OUT that ends in .npz")
    rival = None
    if target is not None:
        namings = [problem.dataset.classes]
        (rival,) = class_places("--target", [target], problem.model.spec.decisions, namings)
    threat = ThreatModel.of(norm, problem.preprocessing)
    with working(problem, place, out=out, progress=True) as work:
        if method == "attack":
            found = measure_margins(work, threat, effort, seed, keep_examples=save_examples)
        else:
            sampling = Sampling(radius, batches, batch_samples, seed, rival)
            found = measure_by_clever(work, np.arange(len(problem)), threat, sampling)
        table = found.table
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
