"""The command line: argument parsing and printing only. Commands import heavy packages when they run."""

import sys
from collections.abc import Sequence

import typer

from dar.errors import DARError

app = typer.Typer(
    help="Dynamic Attention Rebalancing: generate with it, and measure it on MICON-Bench.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, API keys among them.
    rich_markup_mode=None,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 when some cases failed and 2 on bad usage or input."""
    try:
        app(args=arguments, prog_name="dar")
    except DARError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
