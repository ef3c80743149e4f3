"""The rows of a CSV or JSON Lines file, as spreadsheets and scripts save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from dar.errors import InputError
from dar.files import MEGABYTE, read_text

_MAX_BYTES = 20 * MEGABYTE
_HEADER_WITHIN = 50  # Rows.
_BLANK = " \t\n\xa0\u2009\u200b\u202f\u3000\ufeff"


@dataclass
class Row:
    place: str  # "row 4" as a spreadsheet counts, or "line 4".
    cells: dict[str, Any] = field(default_factory=dict)  # By heading as written. None where empty.
    problem: str | None = None
    has_lists: bool = False
    decimal_comma: bool = False  # Whether the file's form says that a comma in a number can be nothing else.


def column_key(heading: str) -> str:
    """Headings ignore letter case, spaces and underscores."""
    return re.sub(rf"[-_{_BLANK}]", "", heading.lower())


def read_rows(path: Path, required: str, is_known: Callable[[str], bool]) -> list[Row]:
    """The header is the row that has the column `required` and the most known columns."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: save the sheet as CSV (UTF-8), and give that file.")
    text = read_text(path, _MAX_BYTES)
    if re.match(r'\s*\[\s*\{\s*"', text):
        raise InputError(f"{path}: a JSON list. Save it as JSON Lines, which has one whole object on each line.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        return [_json_row(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip(_BLANK)]
    return list(_csv_rows(path, text, required, is_known))


def _json_row(number: int, line: str) -> Row:
    row = Row(f"line {number}", has_lists=True)
    try:
        data = json.loads(line)
        if not isinstance(data, dict):
            raise InputError("not an object. JSON Lines has one object on each line.")
        # Once more with numbers as text, which keeps an id such as 1.10 as it was typed.
        members = json.loads(line, parse_float=str, object_pairs_hook=list)
        _refuse_repeats([name for name, _ in members])
        row.cells = {name: _cleaned(typed if column_key(name) == "id" else data[name]) for name, typed in members}
    except json.JSONDecodeError as error:
        row.problem = f"not valid JSON: {error.msg}. JSON Lines has one whole object on each line."
    except (ValueError, RecursionError) as error:
        row.problem = str(error)
    return row


def _csv_rows(path: Path, text: str, required: str, is_known: Callable[[str], bool]) -> Iterator[Row]:
    delimiter, number, header = _find_header(text, required, is_known)
    if not header:
        raise InputError(f"{path}: no row has a `{required}` column. Put a header such as id,prompt,ref1,ref2 on top.")
    columns = max(index for index, heading in enumerate(header, 1) if heading)
    headings = [heading or f"column {index}" for index, heading in enumerate(header[:columns], 1)]
    records = {}
    try:
        _refuse_repeats(headings)
        for record in islice(_records(text, delimiter, strict_after=number), number, None):
            number += 1
            cells = [_cleaned(cell) for cell in record]
            if any(cells) and cells[:columns] != header[:columns]:  # Tables that were joined repeat their header.
                records[number] = cells
    except csv.Error as error:
        raise InputError(f"{path}, row {number + 1}: not valid CSV ({error}). Check the row's quotes.") from error
    except InputError as error:
        raise InputError(f"{path}, row {number}: {error}") from error
    # Some programs end every row with a delimiter. One more in a single row has shifted that row's cells.
    width = max(len(header), min(map(len, records.values()), default=0))
    for number, cells in records.items():
        row = Row(f"row {number}", dict(zip(headings, cells, strict=False)), decimal_comma=delimiter == ";")
        if len(cells) > width or any(cells[columns:]):
            row.problem = f"more cells than the header has columns. Put text that holds {delimiter!r} in quotes."
        yield row


def _find_header(text: str, required: str, is_known: Callable[[str], bool]) -> tuple[str, int, list[str | None]]:
    """The delimiter, the header's row number and its cells. A title may stand above it."""
    best: tuple[str, int, list[str | None]] = (",", 0, [])
    most = 0
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            for number, record in enumerate(islice(_records(text, delimiter, _HEADER_WITHIN), _HEADER_WITHIN), 1):
                keys = set(map(column_key, record))
                if required in keys and (known := sum(map(is_known, keys))) > most:
                    best, most = (delimiter, number, [_cleaned(cell) for cell in record]), known
    return best


def _records(text: str, delimiter: str, strict_after: int) -> Iterator[list[str]]:
    """Among the cases, a stray quote is an error: it would swallow the rows that follow it."""
    lines = io.StringIO(text)
    yield from islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), strict_after)
    yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    return value.strip(_BLANK) or None if isinstance(value, str) else value


def _refuse_repeats(headings: list[str]) -> None:
    seen = set()
    for heading in headings:
        if (key := re.sub(r"(?<=\D)0+(?=\d+$)", "", column_key(heading))) in seen:
            raise InputError(f"`{heading}` is given twice. Rename or remove one.")
        seen.add(key)
