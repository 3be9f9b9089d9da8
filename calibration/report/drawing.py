"""Rendering matplotlib's charts as SVG elements that can stand inside an HTML page."""

import io
import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_T = TypeVar("_T")

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
BLUE, RED, GREEN, ORANGE, GREY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#777777"


def draw_all(drawings: Iterable[Callable[[Axes, _T], None]], figures: _T) -> dict[str, str]:
    """Draw `figures` with each function, and return each SVG under its function's name."""

    def on_axes(draw: Callable[[Axes, _T], None], figure: Figure) -> None:
        axes = figure.add_axes((0.2, 0.15, 0.75, 0.81))
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, figures)

    return {
        draw.__name__.lstrip("_"): draw_figure(partial(on_axes, draw), draw.__name__, (4, 3.1))
        for draw in drawings
    }


def draw_figure(draw: Callable[[Figure], None], prefix: str, inches: tuple[float, float]) -> str:
    """Render one chart as an SVG element whose ids begin with `prefix`.

    `draw` must pass `parse_math=False` with any text that comes from the user.
    """
    file = io.StringIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The browser sets text.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
        figure = Figure(figsize=inches)
        draw(figure)
        figure.savefig(file, format="svg", transparent=True)

    # In a page it needs no prologue or namespaces, and shares its ids with the other charts.
    def in_page(tag: re.Match[str]) -> str:
        plain = re.sub(r' xmlns[:\w]*="[^"]*"', "", tag[0])
        return re.sub(r'( id="|href="#|url\(#)', rf"\1{prefix}", plain)

    svg = re.sub(r"^.*?(?=<svg)|<metadata>.*?</metadata>", "", file.getvalue(), flags=re.S)
    return re.sub("<[^>]*>", in_page, svg)
