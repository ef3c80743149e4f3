"""The command line: argument parsing and printing only. Commands import heavy packages when they run."""

import io
import sys
from collections.abc import Sequence

import typer

from dar.cli.compare import compare
from dar.cli.demo import demo
from dar.cli.evaluate import evaluate
from dar.cli.generate import generate
from dar.cli.report import report
from dar.errors import DARError

app = typer.Typer(
    help="Dynamic Attention Rebalancing: generate with it, and measure it on MICON-Bench.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, API keys among them.
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(generate)
app.command()(evaluate)
app.command()(compare)
app.command()(report)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 when some cases failed and 2 on bad usage or input."""
    # Windows gives redirected output a legacy code page, which lacks most characters that a name or a reply may hold.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(args=arguments, prog_name="dar")
    except DARError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
