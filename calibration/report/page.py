"""A report as one self-contained HTML page. The template escapes everything but the charts."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from calibration.report import text
from calibration.report.charts import draw_charts
from calibration.report.examples import Exhibit
from calibration.report.figures import Report

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(percent="{:.1%}".format, count="{:,}".format)


def page(report: Report, exhibits: list[Exhibit]) -> str:
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        text=text,
        charts=draw_charts(report),
        exhibits=exhibits,
        class_name=lambda decision: text.class_name(report, decision),
    )
