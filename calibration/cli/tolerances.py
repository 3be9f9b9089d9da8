"""`guard tolerances`"""

from pathlib import Path
from typing import Any

import click

from calibration.cli.options import argument, out_option, setting_options
from calibration.config import DataSettings
from calibration.memory import naming_lack_of_memory
from guard.atomic import check_writable, replacing_file
from guard.cli.commands import Command
from guard.errors import GuardError, needs_extra


@click.command(
    cls=Command,
    examples={
        "Draft tolerances for every column but the labels.": (
            "guard tolerances loans.csv --label-column bad -o tolerances.toml"
        ),
    },
)
@argument("data", meaning="A CSV, TSV or Parquet table with named columns.")
@out_option(
    "FILE",
    "Write to this .toml file, and not to standard output. A file that already holds something "
    "else is never overwritten.",
    required=False,
)
@setting_options(DataSettings)
@naming_lack_of_memory()
def tolerances(data: Path, out: Path | None, **keywords: Any) -> None:
    """Edit the file's amounts, and then give it to `guard calibrate` as --tolerances. This command
    reads no model, so leave out the columns that the model does not take with --label-column,
    --id-column and --drop-columns.
    """
    with needs_extra("data"):
        from calibration.inputs.bare_table import survey_table
        from calibration.report.first_tolerances import first_tolerances

    if out is not None:
        check_writable(out)
    content = first_tolerances(*survey_table(data, DataSettings.of(keywords))).encode()
    if out is None:
        click.echo(content, nl=False)
        return
    if out.exists() and not (out.is_file() and out.read_bytes() in (b"", content)):
        raise GuardError(
            f"{out} exists, and may hold your edits; give -o another name, or remove it"
        )
    with replacing_file(out) as file:
        file.write(content)
    click.echo(f"Wrote {out}. Edit its amounts, and then give it as --tolerances.")
