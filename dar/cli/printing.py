"""Warnings, tables and progress bars that leave users' text as it is."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dar.errors import printable


def warn(message: str, heading: str = "Warning") -> None:
    print(f"{heading}: {printable(message)}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[str]], total: bool = True) -> None:
    """The first row is the heading. With `total`, the last stands out."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE, pad_edge=False)
    for index, heading in enumerate(rows[0]):
        table.add_column(Text(printable(heading)), justify="right" if index else "left", overflow="fold")
    for index, row in enumerate(rows[1:], 1):
        stands_out = total and index == len(rows) - 1
        table.add_row(*(Text(printable(cell)) for cell in row), style="bold" if stands_out else None)
    Console(width=None if sys.stdout.isatty() else 240).print(table)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Starts at the first call, so that loading does not count toward the time left. In a log, a line a minute."""
    from tqdm import tqdm

    bars: list[Any] = []

    def show(finished: int, total: int) -> None:
        if not bars:
            seconds = 0.1 if sys.stderr.isatty() else 60
            bars.append(tqdm(desc=label, total=total, unit="picture", mininterval=seconds, maxinterval=60, smoothing=0))
        bars[0].update(finished - bars[0].n)

    try:
        yield show
    finally:
        for bar in bars:
            bar.close()
