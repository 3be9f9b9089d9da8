"""The figures by segment in words, as a table and as a chart, for every command that has them."""

from collections.abc import Mapping
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calibration.report.drawing import BLUE, GREY, draw_figure
from calibration.report.terminal import aligned, paragraphs
from calibration.stats.grouping import LEAST_ROWS, MOST_SEGMENTS
from calibration.stats.segments import BySegment, ComparedGap, ComparedSegment, Interval, Segment
from guard.errors import printable

_SEGMENTS_IN_SUMMARY = 12
_NAME_LENGTH = 24  # In a terminal's table, and in a chart.
_SHARES = {"flagged_ratio": "Flagged", "brittle_ratio": "Brittle", "recall": "Recall"}


def summary(result: BySegment) -> list[str]:
    """A paragraph and a table for each column, for a terminal."""
    parts = []
    for column, segments in result.segments.items():
        said = on_gap(result, column)
        if len(segments) > _SEGMENTS_IN_SUMMARY:
            order = sorted(segments, key=lambda name: -(segments[name].flagged_ratio or 0))
            half = _SEGMENTS_IN_SUMMARY // 2
            said += f" These are the {half} most and least flagged of {len(segments)} segments."
            segments = {name: segments[name] for name in order[:half] + order[-half:]}
        rows = [[_short(name), *cells] for name, *cells in table(column, segments)]
        parts += paragraphs([printable(said)]) + [aligned(rows)] * bool(segments)
    return parts + paragraphs([on_rows(result)])


def on_gap(result: BySegment, column: str) -> str:
    """Sentences on a column's most and least flagged segments, and the gap between them."""
    gap, segments = result.segment_gaps[column], result.segments[column]
    if gap is None:
        return f"By {column}, there are no two segments of {LEAST_ROWS} rows or more to compare."
    low, high = gap.interval
    said = (
        f'By {column}, the flag falls on {segments[gap.highest].flagged_ratio:.1%} of "'
        f'{gap.highest}" and on {segments[gap.lowest].flagged_ratio:.1%} of "{gap.lowest}". That '
        f"is a gap of {100 * gap.gap:.1f} points (95% interval {100 * low:.1f} to {100 * high:.1f})"
    )
    said += "." if low else ", which may be chance."
    if isinstance(gap, ComparedGap) and gap.old is not None:
        said += f" The old bundle's gap is {100 * gap.old.gap:.1f} points."
    return said


def on_rows(result: BySegment) -> str:
    """Notes on how to read the tables: their intervals, their rows and the pooled segment."""
    segments = [each for column in result.segments.values() for each in column.values()]
    notes = {
        "In brackets are 95% intervals, each for one segment alone.": bool(segments),
        "The flagged share and the recall are taken on the held-out rows.": any(
            each.scored_rows < each.rows for each in segments
        ),
        f"Segments of under {LEAST_ROWS} rows, and any past the {MOST_SEGMENTS} largest, are "
        "pooled.": any(each.kind == "pooled" for each in segments),
    }
    return " ".join(note for note, applies in notes.items() if applies)


def table(column: str, segments: Mapping[str, Segment]) -> list[list[str]]:
    """A heading, then a line for each segment, or in a comparison one for each bundle."""
    series = _series(segments)
    is_compared = len(series) > 1
    rows = [[column, "Rows", *["Bundle"] * is_compared, *_SHARES.values()]]
    for name, segment in segments.items():
        first = [name, f"{segment.rows:,}"]
        for side, figures in series.items():
            cells = (_cell(*_share(figures[name], key)) for key in _SHARES)
            rows.append([*first, *[side] * is_compared, *cells])
            first = ["", ""]
    return rows


def chart(segments: Mapping[str, Segment], number: int) -> str:
    """One column's shares with their intervals, as the page's SVG element of that `number`."""
    height = 0.8 + (0.14 + 0.1 * len(_series(segments))) * len(segments)
    return draw_figure(partial(_draw, segments), f"segments{number}-", (9, height))


def _draw(segments: Mapping[str, Segment], figure: Figure) -> None:
    series = _series(segments)
    figure.set_layout_engine("constrained", wspace=0.06)
    panels = figure.subplots(1, len(_SHARES), sharey=True)
    panels[1].sharex(panels[0])  # So the false flags show, as the step from one to the other.
    for axes, (key, title) in zip(panels, _SHARES.items(), strict=True):
        for order, (side, figures) in enumerate(series.items()):
            shift = 0.32 * (order - (len(series) - 1) / 2)
            colour, marker = (GREY, "s") if side == "old" else (BLUE, "o")
            shares = [_share(each, key) for each in figures.values()]
            for place, (_, interval) in enumerate(shares):
                if interval is not None:
                    axes.plot(interval, [place + shift] * 2, color=colour, lw=1.4)
            places = [place + shift for place in range(len(shares))]
            ratios = [ratio for ratio, _ in shares]
            axes.plot(ratios, places, marker, color=colour, ms=4.5, clip_on=False, label=side)
        axes.set_title(title, loc="left", fontsize=10)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.locator_params(axis="x", nbins=4)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", color=GREY, alpha=0.25, lw=0.6)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(segments)), list(map(_short, segments)), parse_math=False)
    panels[0].set_xlim(0, min(1, panels[0].get_xlim()[1]))
    panels[2].set_xlim(0, 1)
    panels[0].set_ylim(len(segments) - 0.5, -0.5)
    if len(series) > 1:
        handles, _ = panels[0].get_legend_handles_labels()
        figure.legend(handles=handles, loc="outside right center", frameon=False)


def _series(segments: Mapping[str, Segment]) -> dict[str, Mapping[str, Segment]]:
    """The segments' figures by bundle: "old" and "new" in a comparison, and else only "new"."""
    old = {name: each.old for name, each in segments.items() if isinstance(each, ComparedSegment)}
    return {"old": old, "new": segments} if old else {"new": segments}


def _share(segment: Segment, key: str) -> tuple[float | None, Interval | None]:
    return getattr(segment, key), getattr(segment, f"{key}_interval")


def _cell(ratio: float | None, interval: Interval | None) -> str:
    if ratio is None or interval is None:
        return "none"
    return f"{ratio:.1%} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})"


def _short(name: str) -> str:
    """A name shortened in the middle, since long names often differ only at one end."""
    half = _NAME_LENGTH // 2 - 1
    return printable(name if len(name) <= _NAME_LENGTH else f"{name[:half]}..{name[-half:]}")
