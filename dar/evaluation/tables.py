"""A comparison as a table: for reading, for a paper, or for a spreadsheet."""

import csv
import io
from collections.abc import Callable

from dar.evaluation.comparison import Comparison, Difference
from dar.text import for_latex, for_markdown, for_spreadsheet

_NONE = "-"


def rows(comparison: Comparison, escape: Callable[[str], str] = str) -> list[list[str]]:
    """The paper's layout: a heading row, then a row for each run, the differences, and the number of cases."""
    columns, labels = comparison.columns, comparison.labels
    table = [["Model", *(column.title for column in columns)]]
    for run, label in enumerate(labels):
        table.append([escape(label), *(f"{column.means[run]:.2f}" if column.cases else _NONE for column in columns)])
    for run in range(len(labels) - 1):
        differences = [column.differences[run] if column.cases else None for column in columns]
        table.append(["Difference", *(f"{each.mean:+.2f}" if each else _NONE for each in differences)])
        table.append([escape("95 % interval"), *map(interval_text, differences)])
    return [*table, ["Cases", *(str(column.cases) for column in columns)]]


def interval_text(difference: Difference | None) -> str:
    return "[{:+.2f}, {:+.2f}]".format(*difference.interval) if difference and difference.interval else _NONE


def as_markdown(comparison: Comparison) -> str:
    heading, *body = rows(comparison, for_markdown)
    alignment = [":--", *["--:"] * len(comparison.columns)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, alignment, *body])


def as_latex(comparison: Comparison) -> str:
    """Needs the booktabs package."""
    heading, *body = rows(comparison, for_latex)
    runs = len(comparison.labels)
    lines = [
        " & ".join([label, *(_NONE * 2 if cell == _NONE else f"${cell}$" for cell in cells)]) for label, *cells in body
    ]
    lines = [rf"{line} \\" for line in [" & ".join(heading), *lines]]
    begin = rf"\begin{{tabular}}{{l{'r' * len(comparison.columns)}}}"
    parts = [begin, r"\toprule", lines[0], r"\midrule", *lines[1 : runs + 1], r"\midrule", *lines[runs + 1 :]]
    return "\n".join([*parts, r"\bottomrule", r"\end{tabular}", ""])


def as_csv(comparison: Comparison) -> str:
    """Two runs: a row for each task, with plain numbers."""
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    labels = map(for_spreadsheet, comparison.labels)
    writer.writerow(["task", "cases", *labels, "difference", "interval_low", "interval_high"])
    for column in comparison.columns:
        numbers = list(column.means)
        for difference in column.differences:
            numbers += [difference.mean, *(difference.interval or ())]
        cells = [f"{number:.4f}" for number in numbers]
        writer.writerow([column.key, column.cases, *cells, *[""] * (5 - len(cells))])
    return table.getvalue()
