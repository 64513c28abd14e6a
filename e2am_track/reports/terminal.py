"""Tables, warnings and progress for a terminal. Stored text is printed as text, never as an escape sequence."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from time import monotonic
from typing import TypeVar

from e2am_track.text import printable

_T = TypeVar("_T")


def clip(text: object, length: int) -> str:
    """One printable line of at most `length` characters."""
    whole = str(text)
    return printable(whole if len(whole) <= length else f"{whole[: length - 1]}…")


def format_table(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> str:
    """Aligned columns under the first row. `right` names the columns of figures."""
    from rich.cells import cell_len

    cells = [[clip(cell, 48) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    figures = set(right)

    def pad(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in figures else cell + gap

    return "\n".join("  ".join(pad(*cell) for cell in enumerate(row)).rstrip() for row in cells)


def report_skipped(source: str, reason: object) -> None:
    import logging

    logging.getLogger("e2am").warning("e2am: skipped %s: %s", printable(source), clip(reason, 500))


def progress(items: Iterable[_T], activity: str) -> Iterator[_T]:
    """Counts on stderr once the work has taken a second: in place on a terminal, and a line every 5 s in a log."""
    total = f" of {len(items):,}" if isinstance(items, Sized) else ""
    live, shown = sys.stderr.isatty(), False
    due = math.inf
    try:
        for count, item in enumerate(items, 1):
            yield item
            if count == 1:  # the first item also pays for imports and connections
                due = monotonic() + 1
            elif monotonic() > due:
                print(f"{activity}: {count:,}{total}", end="\r" if live else "\n", file=sys.stderr, flush=True)
                due, shown = monotonic() + (0.1 if live else 5), True
    finally:
        if live and shown:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
