"""What the MICON-Bench commands share: two options, and printing that leaves users' text as it is."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

Root = Annotated[
    Path | None,
    typer.Option(help="The folder that holds configs/ and data/. Default: PROJECT_ROOT, else the working directory."),
]
AllowOutsideRefs = Annotated[
    bool, typer.Option("--allow-outside-refs", help="Accept reference paths that leave the data root.")
]


def warn(message: str, heading: str = "Warning") -> None:
    from dar.micon.text import printable

    print(f"{heading}: {printable(message)}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading and the last the total."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE, pad_edge=False)
    for index, heading in enumerate(rows[0]):
        table.add_column(Text(heading), justify="right" if index else "left", overflow="fold")
    for index, row in enumerate(rows[1:], 1):
        table.add_row(*map(Text, row), style="bold" if index == len(rows) - 1 else None)
    Console(width=None if sys.stdout.isatty() else 240).print(table)
