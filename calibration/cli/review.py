"""`guard review`"""

from pathlib import Path

import click

from calibration.cli.options import PATH, out_option
from guard.atomic import check_writable, replacing_file
from guard.errors import GuardError, needs_extra


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@out_option("PAGE", "An .html page to look through, or a .csv table of all inputs to label.")
@click.option(
    "--limit", type=click.IntRange(min=1), default=300, help="The most that the page shows."
)
def review(folder: Path, out: Path, limit: int) -> None:
    """Show the inputs that `guard serve --review-inputs DIR` kept, the most brittle first."""
    with needs_extra("data"):
        from calibration.data.folders import visible_files
        from calibration.data.reviews import kept_inputs
        from calibration.data.tables import is_csv, to_csv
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
