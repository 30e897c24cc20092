"""These functions word the small pieces of messages."""

from collections.abc import Iterator, Sequence


def counted(number: int, noun: str) -> str:
    """Returns "1 node" or "2 nodes"."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields the lines of a table, whose first column is set to the left and whose others are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *(c.rjust(w) for c, w in zip(cells, widths[1:], strict=True))])
