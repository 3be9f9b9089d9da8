"""A calibration's report as one HTML page, with no scripts and no links."""

from functools import partial

from calibration.inputs.base_config import Identity
from calibration.report import overview, text
from calibration.report.charts import draw_charts
from calibration.report.classes import weakest_first
from calibration.report.examples import Exhibit
from calibration.report.figures import Report
from calibration.report.templates import TEMPLATES
from calibration.report.units import Unit


def pages(report: Report, exhibits: list[Exhibit], data: Identity) -> tuple[str, str]:
    """The report's two pages: the bundle's report.html, and BUNDLE.report.html beside it.

    A bundle holds no row of the data, so only the second names the data and shows the `exhibits`.
    """
    render = partial(
        TEMPLATES.get_template("page.html").render,
        report=report,
        text=text,
        overview=overview,
        weakest_first=weakest_first,
        charts=draw_charts(report),
        unit=Unit.of(report.eps),
        class_name=lambda decision: text.class_name(report, decision),
    )
    return render(private=False, data=report.data), render(
        private=True, data=data, exhibits=exhibits
    )
