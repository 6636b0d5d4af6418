"""Plain tables for the commands that list things."""

from collections.abc import Iterable, Sequence

from .admin_client import printable


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Its lines. A cell of None shows as a dash."""
    cells = [head, *([printable("-" if cell is None else cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
