"""The charts of a comparison's page. They need whole margins."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from calibration.report.comparison.outcomes import Outcomes
from calibration.report.drawing import BLUE, GREEN, GREY, RED, draw_all
from calibration.report.units import Unit
from guard.tensors import Array

_POINTS = 800
_REACH = 4  # Of the axes, in multiples of eps.


@dataclass(frozen=True)
class _Margins:
    """In the page's unit."""

    old: Array
    new: Array
    eps: float
    unit: Unit


def draw_charts(found: Outcomes, eps: float) -> dict[str, str]:
    unit = Unit.of(eps)
    both = found.old.margins.bounds, found.new.margins.bounds
    old, new = (unit.divisor * each.margin[each.measured] for each in both)
    return draw_all((_margins, _brittleness), _Margins(old, new, unit.divisor * eps, unit))


def _margins(axes: Axes, margins: _Margins) -> None:
    eps = margins.eps
    some = np.random.default_rng(0).permutation(len(margins.old))[:_POINTS]
    old, new = (np.minimum(each[some], _REACH * eps) for each in (margins.old, margins.new))
    for rows, colour, marker, label in (
        ((old <= eps) == (new <= eps), GREY, ".", "as before"),
        ((old > eps) & (new <= eps), RED, "x", "became brittle"),
        ((old <= eps) & (new > eps), GREEN, "+", "became robust"),
    ):
        axes.plot(old[rows], new[rows], marker, color=colour, ms=4, clip_on=False, label=label)
    axes.axvline(eps, color=GREY, lw=0.8, ls="--")
    axes.axhline(eps, color=GREY, lw=0.8, ls="--")
    axes.set(xlabel=margins.unit.axis("Old margin"), ylabel=margins.unit.axis("New margin"))
    axes.set(xlim=(0, _REACH * eps), ylim=(0, 1.15 * _REACH * eps))
    axes.locator_params(nbins=5)
    axes.legend(loc="upper center", ncols=3, fontsize=8, columnspacing=0.3, handletextpad=0)


def _brittleness(axes: Axes, margins: _Margins) -> None:
    sizes = np.linspace(0, _REACH * margins.eps, 101)
    for margin, colour, label in ((margins.old, GREY, "old"), (margins.new, BLUE, "new")):
        share = np.sort(margin).searchsorted(sizes, side="right") / len(margin)
        axes.plot(sizes, share, color=colour, label=label)
    axes.axvline(margins.eps, color=GREY, lw=0.8, ls="--")
    axes.set(xlabel=margins.unit.axis("eps"), ylabel="Share that is brittle")
    axes.set(xlim=(0, sizes[-1]), ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params(nbins=5)
    axes.legend(loc="lower right", frameon=False)
