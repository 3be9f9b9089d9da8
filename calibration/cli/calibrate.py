"""`guard calibrate`"""

import shlex
from pathlib import Path
from typing import Any

import click

from calibration.cli.gates import exit_if_failed, gate_options, take_limits
from calibration.cli.options import EPS_HELP, measuring_options, out_option, typed
from calibration.cli.values import number

_GATES = {
    "max_false_positive_rate": "more of the rows that are not brittle are flagged",
    "max_flagged_ratio": "more of all rows are flagged",
    "max_brittle_ratio": "more of all rows are brittle",
    "min_tau": "the scorer's Kendall's tau is lower",
    "min_robust_accuracy": "robust accuracy is lower",
}


@click.command()
@click.option("--eps", type=number, help=EPS_HELP)
@click.option(
    "--flag-share",
    type=number,
    help="In place of --eps: take the largest that flags about this share of traffic.",
)
@out_option("BUNDLE", "The folder to write.")
@click.option("--recall", type=number, default="0.95", help="The share of brittle inputs to flag.")
@click.option("--confidence", type=number, default="0.95", help="How sure that promise is.")
@click.option(
    "--scorer",
    type=click.Choice(["auto", "logit", "pseudo", "gradient", "cascade", "verified"]),
    default="auto",
    help="auto takes verified for trees in Linf, and otherwise the better of logit and pseudo, "
    "which are free. gradient and cascade cost gradients.",
)
@click.option(
    "--features",
    default="auto",
    metavar="auto|none|TENSOR",
    help="What the pseudo-margin reads beside the logits. auto tries the penultimate layer.",
)
@click.option(
    "--budget",
    type=number,
    default="3",
    help="The cascade's mean compute, as a multiple of the plain model's.",
)
@click.option(
    "--report-examples",
    type=int,
    default=6,
    metavar="N",
    help="Rows of your data that report.html shows. 0 keeps all data out of the bundle.",
)
@click.option(
    "--max-nodes",
    type=int,
    default=1000,
    metavar="N",
    help="A served row's budget for a tree proof.",
)
@click.option(
    "--prove",
    type=int,
    default=0,
    metavar="N",
    help="Try proofs on N random rows of a network, for the report. Trees always get them.",
)
@click.option(
    "--only-eps",
    is_flag=True,
    help="Only settle each row at eps, for a fraction of the time. The bundle serves no other eps.",
)
@click.option(
    "--adaptive-attack/--no-adaptive-attack",
    default=None,
    help="The report's attack on the flag.  [default: on, unless --only-eps]",
)
@click.option(
    "--clever/--no-clever",
    default=None,
    help="The report's cross-check by CLEVER.  [default: on, unless --only-eps]",
)
@gate_options(_GATES)
@measuring_options
def calibrate(model: Path, data: Path, out: Path, as_json: bool, **settings: Any) -> None:
    """Measure MODEL's margins on DATA, and write a bundle to serve.

    MODEL is an ONNX or .pt2 file, package.module:factory, or a bundle. DATA is an .npy file, an
    .npz with x and optional labels y, a folder of images, a CSV, TSV or Parquet file, or a
    capture.
    """
    from calibration.extra import needs_calibrate_extra

    with needs_calibrate_extra():
        from calibration.workflows.calibrate import calibrate

    gates = take_limits(_GATES, settings)
    result = calibrate(model, data, out=out, gates=gates, progress=True, **typed(settings))
    click.echo(
        result.report.to_json() if as_json else f"\n{result}\n\nReport: {out / 'report.html'}"
    )
    exit_if_failed(result.report.gates)
    if not as_json:
        click.echo(f"Next: guard serve {shlex.quote(str(out))}")
