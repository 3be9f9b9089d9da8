"""A report as one self-contained HTML page. The template escapes everything but the charts."""

from datetime import datetime
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined

from calibration.inputs.base_config import Identity
from calibration.report import proof_text, text
from calibration.report.charts import draw_charts
from calibration.report.classes import weakest_first
from calibration.report.examples import Exhibit
from calibration.report.figures import Report
from calibration.report.gates import gate_text
from calibration.report.units import Unit


def _date(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp):%Y-%m-%d %H:%M} UTC"


TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters.update(
    percent="{:.1%}".format, count="{:,}".format, date=_date, gate_text=gate_text
)


def pages(report: Report, exhibits: list[Exhibit], data: Identity) -> tuple[str, str]:
    """The bundle's page, which holds nothing from the data, and the one that names and shows it."""
    render = partial(
        TEMPLATES.get_template("page.html").render,
        report=report,
        text=text,
        proof_text=proof_text,
        weakest_first=weakest_first,
        charts=draw_charts(report),
        unit=Unit.of(report.eps),
        class_name=lambda decision: text.class_name(report, decision),
    )
    return render(private=False, data=report.data), render(
        private=True, data=data, exhibits=exhibits
    )
