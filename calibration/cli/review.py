"""`guard review`"""

from pathlib import Path

import click

from calibration.cli.options import argument, option, out_option
from calibration.config import Group
from guard.atomic import check_writable, replacing_file
from guard.cli.commands import Command
from guard.errors import GuardError, needs_extra


@click.command(
    cls=Command,
    examples={
        "Make a page of the flagged inputs to look through.": (
            "guard review flagged -o review.html"
        ),
    },
)
@argument("folder", metavar="DIR", meaning="The folder that `guard serve --review-inputs` wrote.")
@out_option(
    "PAGE",
    "Write to this file. An .html file is a page to look through, and a .csv file lists all "
    "inputs, to label and to retrain on.",
)
@option(
    "--limit",
    group=Group.COMMON,
    type=click.IntRange(min=1),
    metavar="N",
    default=300,
    help="Show at most this many inputs on an .html page.",
)
def review(folder: Path, out: Path, limit: int) -> None:
    """The most brittle inputs come first, and those that the calibration does not cover come last.
    A table's rows come with the columns whose change flips them.
    """
    with needs_extra("data"):
        from calibration.data.folders import visible_files
        from calibration.data.result_files import is_csv, to_csv
        from calibration.data.reviews import kept_inputs
        from calibration.report.review import by_brittleness, review_page, review_table

    if out.is_dir() or not (is_csv(out) or out.suffix.lower() in (".html", ".htm")):
        raise GuardError(f"cannot write {out}; give a file name that ends in .html or .csv")
    check_writable(out)
    if not folder.is_dir():
        raise GuardError(f"{folder} is no folder; give that of `guard serve --review-inputs`")
    kept = by_brittleness(kept_inputs(folder, visible_files(folder)))
    text = to_csv(review_table(kept), left_out=()) if is_csv(out) else review_page(kept, limit)
    with replacing_file(out) as file:
        file.write(text.encode(errors="replace"))
    shown = len(kept) if is_csv(out) else min(limit, len(kept))
    click.echo(f"Wrote {shown:,} of {len(kept):,} flagged inputs to {out}.")
