"""Charts as SVG elements for a page. They hold numbers and our own words, never a user's."""

import io
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_T = TypeVar("_T")

# Okabe and Ito's, which readers with any colour vision can tell apart.
BLUE, RED, GREEN, ORANGE, GREY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#777777"


def draw_all(drawings: Iterable[Callable[[Axes, _T], None]], figures: _T) -> dict[str, str]:
    """Each under its function's name."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
        return {draw.__name__.lstrip("_"): _svg(draw, figures) for draw in drawings}


def _svg(draw: Callable[[Axes, _T], None], figures: _T) -> str:
    figure, file = Figure(figsize=(4, 3.1)), io.StringIO()
    axes = figure.add_axes((0.2, 0.15, 0.75, 0.81))
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes, figures)
    figure.savefig(file, format="svg", transparent=True)
    # In a page it needs no prologue or namespaces, and shares its ids with the other charts.
    svg = re.sub(
        r'^.*?(?=<svg)|<metadata>.*?</metadata>| xmlns[:\w]*="[^"]*"',
        "",
        file.getvalue(),
        flags=re.S,
    )
    return re.sub(r'( id="|href="#|url\(#)', rf"\1{draw.__name__}", svg)
