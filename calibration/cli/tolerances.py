"""`guard tolerances`"""

from pathlib import Path
from typing import Any

import click

from calibration.cli.options import PATH, out_option, setting_options
from calibration.config import DataSettings
from calibration.memory import naming_lack_of_memory
from guard.atomic import check_writable, replacing_file
from guard.errors import GuardError, needs_extra


@click.command()
@click.argument("data", type=PATH)
@out_option("FILE", "A new .toml file.  [default: standard output]", required=False)
@setting_options(DataSettings)
@naming_lack_of_memory()
def tolerances(data: Path, out: Path | None, **keywords: Any) -> None:
    """Write a first file for --tolerances from the table DATA, for you to edit."""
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
