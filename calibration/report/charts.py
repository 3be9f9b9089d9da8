"""The charts of a calibration's report."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from calibration.report.curves import Points
from calibration.report.drawing import BLUE, GREEN, GREY, ORANGE, RED, draw_all
from calibration.report.figures import Report
from calibration.report.quality import SCORER_NAMES
from calibration.report.units import Unit

_COLOURS = {"logit": GREY, "pseudo": BLUE, "gradient": GREEN, "cascade": ORANGE, "verified": RED}


def draw_charts(report: Report) -> dict[str, str]:
    """Each chart as an SVG element, by the name that the page's template uses."""
    of_margins = (_scores, _robustness, _clever) if report.has_margins else ()
    return draw_all((_roc, _precision, _reliability, *of_margins), report)


def _scores(axes: Axes, report: Report) -> None:
    points = report.curves.score_against_margin
    unit = Unit.of(report.eps)
    margin, score = unit.divisor * np.array([points.x, points.y])
    eps, threshold = unit.divisor * np.array([report.eps, report.threshold])
    brittle, flagged = margin <= eps, score <= threshold
    for rows, colour, marker, label in (
        (brittle == flagged, BLUE, ".", "correct"),
        (~brittle & flagged, ORANGE, "+", "false flag"),
        (brittle & ~flagged, RED, "x", "missed"),
    ):
        axes.plot(margin[rows], score[rows], marker, color=colour, ms=4, alpha=0.7, label=label)
    axes.axvline(eps, color=GREY, lw=0.8, ls="--", label="eps")
    axes.axhline(threshold, color=GREY, lw=0.8, label="threshold")
    measured = "Margin by attack" if report.triage is None else "Estimated margin"
    axes.set(xlabel=unit.axis(measured), ylabel=unit.axis("Score"))
    axes.set(xscale="log", yscale="log")
    # The few rows that nearly tie would stretch both axes, and push the rest into a corner.
    axes.set_xlim(left=max(margin.min(initial=eps), eps / 20))
    axes.set_ylim(bottom=max(score.min(initial=threshold), threshold / 20) or None)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
    axes.legend(loc="lower right", edgecolor="none")


def _roc(axes: Axes, report: Report) -> None:
    _each_scorer(axes, report, report.curves.roc)
    axes.plot(report.false_positive_rate, report.recall, "ko", ms=4)
    widest = max(report.false_positive_rate, *(q.fpr_at_95_recall for q in report.scorers.values()))
    axes.set(xlabel="False flags", ylabel="Recall")
    axes.set(xlim=np.array([-0.02, 1]) * np.clip(3 * widest, 0.05, 1), ylim=(0.5, 1.01))


def _precision(axes: Axes, report: Report) -> None:
    _each_scorer(axes, report, report.curves.precision_against_recall)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.01), ylim=(None, 1.01))


def _each_scorer(axes: Axes, report: Report, curves: Mapping[str, Points]) -> None:
    for name, points in curves.items():
        width = 2.2 if name == report.scorer else 1.1
        axes.plot(points.x, points.y, color=_COLOURS[name], lw=width, label=SCORER_NAMES[name])
    _in_percent(axes)
    if curves:  # There are none without a brittle row.
        axes.legend(frameon=False, loc="lower center")


def _reliability(axes: Axes, report: Report) -> None:
    rows, risk, brittle = np.array([list(vars(each).values()) for each in report.reliability]).T
    axes.plot([0, 1], [0, 1], color=GREY, lw=0.8)
    axes.scatter(risk, brittle, 12 + 150 * rows / rows.max(), BLUE, alpha=0.8, clip_on=False)
    axes.set(xlabel="guard_risk", ylabel="Share that is brittle")
    _in_percent(axes)


def _robustness(axes: Axes, report: Report) -> None:
    points = report.curves.robust_against_eps
    unit = Unit.of(report.eps)
    eps = unit.divisor * np.array(points.x)
    axes.plot(eps, points.y, color=BLUE)
    axes.axvline(unit.divisor * report.eps, color=GREY, lw=0.8, ls="--")
    label = "Share that is not brittle" if report.accuracy is None else "Robust accuracy"
    axes.set(xlabel=unit.axis("eps"), ylabel=label, xlim=(0, eps[-1]), ylim=(0, 1.01))
    axes.locator_params(nbins=5)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _clever(axes: Axes, report: Report) -> None:
    points = report.curves.clever_against_attack
    axes.axline((0, 0), slope=1, color=GREY, lw=0.8)
    unit = Unit.of(report.eps)
    axes.plot(*unit.divisor * np.array([points.x, points.y]), ".", color=BLUE)
    axes.set(xlabel=unit.axis("Margin by attack"), ylabel=unit.axis("CLEVER"))
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.locator_params(nbins=5)


def _in_percent(axes: Axes) -> None:
    axes.locator_params(nbins=5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
