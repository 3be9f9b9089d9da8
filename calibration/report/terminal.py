"""Paragraphs and tables for a terminal."""

import textwrap


def aligned(rows: list[list[str]]) -> str:
    """A table whose first column is names, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  " + "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )


def paragraphs(texts: list[str]) -> list[str]:
    """Each text that is not empty, wrapped to a terminal's width."""
    return [textwrap.fill(text, 96, break_on_hyphens=False) for text in texts if text]
