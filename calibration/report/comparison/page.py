"""A comparison as one self-contained HTML page, with rows of each kind that changed."""

from dataclasses import dataclass

import numpy as np

from calibration.config import CalibrateSettings
from calibration.margins.threats.threat_model import ThreatModel
from calibration.report.comparison import text
from calibration.report.comparison.charts import draw_charts
from calibration.report.comparison.figures import Comparison
from calibration.report.comparison.outcomes import Outcome, Outcomes
from calibration.report.examples import Exhibit, most_brittle, picture
from calibration.report.templates import TEMPLATES
from calibration.report.text import class_name
from calibration.report.units import Unit
from calibration.running.local import one_torch_thread
from guard.tensors import Array

_CHANGED_AN_EXHIBIT = 2  # Changed predictions take less room on the page than exhibits.


@dataclass(frozen=True)
class _Changed:
    """A row whose prediction changed, as the page shows it."""

    name: str
    old: int | list[int]
    new: int | list[int]
    label: int | list[int] | None
    picture: str | None


def page(comparison: Comparison, found: Outcomes, settings: CalibrateSettings) -> str:
    """The comparison as HTML. It shows rows of the data, unless --report-examples is 0."""
    has_margins = None not in (comparison.old.median_margin, comparison.new.median_margin)
    return TEMPLATES.get_template("comparison/page.html").render(
        comparison=comparison,
        text=text,
        charts=draw_charts(found, comparison.eps) if has_margins else None,
        newly_brittle=_exhibits(found, found.new, found.old, settings),
        newly_robust=_exhibits(found, found.old, found.new, settings),
        changed=_changed(found, _CHANGED_AN_EXHIBIT * settings.report_examples),
        is_table=found.new.problem.preprocessing.is_table,
        unit=Unit.of(comparison.eps),
        class_name=lambda decision: class_name(comparison, decision),
    )


def _exhibits(
    found: Outcomes, weak: Outcome, strong: Outcome, settings: CalibrateSettings
) -> list[Exhibit]:
    """Examples for rows that are brittle only for `weak`, where the two margins differ most."""
    upper = weak.margins.bounds.upper
    rows = _distinct(found, (upper <= settings.eps) & ~strong.brittle)
    gain = np.zeros(len(upper))
    gain[rows] = strong.margins.bounds.margin[rows] - weak.margins.bounds.found[rows]
    threat = ThreatModel.of(settings.norm, weak.problem.preprocessing)
    with one_torch_thread():
        return most_brittle(weak.problem, -gain, rows, threat, settings)


def _changed(found: Outcomes, most: int) -> list[_Changed]:
    """A random sample of up to `most` distinct rows whose prediction changed."""
    rows = np.random.default_rng(0).permutation(_distinct(found, found.changed))[:most]
    problem = found.new.problem
    ids = problem.dataset.ids
    labels = problem.dataset.labels
    classes = range(problem.model.spec.decisions)
    old = found.old.problem.prediction
    new = problem.prediction
    return [
        _Changed(
            name=f"Row {found.numbers[row]}" if ids is None else str(ids[row]),
            old=old[row].tolist(),
            new=new[row].tolist(),
            label=labels[row].tolist()
            if labels is not None and labels[row].max() in classes
            else None,
            picture=picture(problem, row),
        )
        for row in np.sort(rows).tolist()
    ]


def _distinct(found: Outcomes, rows: Array) -> Array:
    return np.unique(found.first_copy[rows])
