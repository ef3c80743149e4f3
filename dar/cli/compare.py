"""`dar compare`."""

from enum import Enum
from typing import Annotated

import typer

from dar.cli.options import Cases, Root
from dar.cli.printing import print_table, warn
from dar.errors import InputError, printable


class TableFormat(str, Enum):
    table = "table"
    markdown = "markdown"
    latex = "latex"
    csv = "csv"


def compare(
    first: Annotated[str, typer.Argument(help="The baseline: a name that was evaluated, or a results folder's path.")],
    second: Annotated[str, typer.Argument(help="The run to hold against it. Differences are SECOND minus FIRST.")],
    root: Root = None,
    cases: Cases = None,
    table_format: Annotated[TableFormat, typer.Option("--format", help="How to print it.")] = TableFormat.table,
) -> None:
    """Print the paper's table for two runs, with their paired difference and its 95 % bootstrap interval."""
    from dar.evaluation import tables
    from dar.evaluation.comparison import compare_runs
    from dar.evaluation.storage import load_results
    from dar.suites import open_suite
    from dar.text import for_markdown

    suite = open_suite(root, cases)
    runs = [load_results(suite, name) for name in (first, second)]
    for run in runs:
        if not run.results:
            raise InputError(
                f"No results in {suite.project.results_folder(run.name)}. Run `dar evaluate {run.name}` first."
            )
    comparison = compare_runs(suite, runs)
    if table_format is TableFormat.table:
        print_table(list(zip(*tables.rows(comparison), strict=True)))  # On its side, it fits 80 columns.
        print(*comparison.conclusions())
        print("Read from:", *(printable(str(folder)) for run in runs for folder in run.folders), sep="\n  ")
    else:
        render = {"markdown": tables.as_markdown, "latex": tables.as_latex, "csv": tables.as_csv}[table_format.value]
        print(render(comparison), end="")
        # A table that is pasted elsewhere takes its caveat along. CSV has no place for one.
        for confound in map(printable, comparison.confounds.values()):
            if table_format is not TableFormat.csv:
                print(f"% {confound}" if table_format is TableFormat.latex else f"\n{for_markdown(confound)}")
    for warning in comparison.warnings:
        warn(warning)
