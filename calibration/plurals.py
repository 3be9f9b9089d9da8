"""Counts in sentences."""


def count_of(count: int, one: str = "row", many: str | None = None) -> str:
    """A count with the words that follow it, such as "1 row is" or "1,200 rows are"."""
    return f"{count:,} {one if count == 1 else many or f'{one}s'}"
