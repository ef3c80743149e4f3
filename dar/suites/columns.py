"""The columns of a table of cases: their names, and what a cell of each may hold."""

import difflib
import math
import re
from contextlib import suppress
from typing import Any

from dar.errors import InputError
from dar.suites.rows import Row, column_key
from dar.text import counted, excerpt

_SINGLE = ("id", "prompt", "task", "height", "width")
_LISTS = {"references": "ref", "questions": "question", "strength": "strength", "masks": "mask"}  # JSON Lines: CSV
_NUMBERED = re.compile(r"(ref|question|strength|mask)([0-9]{1,4})")
_SYNONYMS = {"reference": "ref", "image": "ref", "img": "ref", "q": "question", "caseid": "id", "tasktype": "task"}


def is_known(key: str) -> bool:
    return key in _SINGLE or bool(_NUMBERED.fullmatch(key))


def doubt_about(heading: str) -> str | None:
    """Why an unknown column may have been meant to do something."""
    stem = column_key(heading).rstrip("0123456789")
    if stem == "seed":
        return "the seed is set by --seed"
    names = {name: name for name in (*_SINGLE, *_LISTS.values())} | _LISTS | _SYNONYMS
    for close in difflib.get_close_matches(stem, names, 1, cutoff=0.75):
        meant = names[close]
        if meant in _SINGLE:
            return f"did you mean `{meant}`?"
        listed = next(name for name, each in _LISTS.items() if each == meant)
        return f"did you mean `{meant}{column_key(heading)[len(stem) :] or 1}`, or in JSON Lines `{listed}`?"
    return None


class Cells:
    """A row's cells under the names of the CSV columns."""

    def __init__(self, row: Row) -> None:
        if row.problem:
            raise InputError(row.problem)
        self._decimal_comma = row.decimal_comma
        self._cells: dict[str, Any] = {}
        self.extra: dict[str, Any] = {}
        lengths = {}
        for heading, value in row.cells.items():
            key = column_key(heading)
            if key in _LISTS and row.has_lists:
                items = value if isinstance(value, list) else [] if value is None else [value]
                lengths[key] = len(items)
                for slot, item in enumerate(items, 1):
                    self._set(f"{_LISTS[key]}{slot}", item)
            elif numbered := _NUMBERED.fullmatch(key):
                if not int(numbered[2]):
                    raise InputError(f"`{heading}`: columns count from 1, as in `{numbered[1]}1`.")
                self._set(f"{numbered[1]}{int(numbered[2])}", value)
            elif key in _SINGLE:
                self._set(key, value)
            else:
                self.extra[heading] = value
        for key in ("strength", "masks"):
            if lengths.get(key) and lengths[key] != (count := lengths.get("references", len(self.numbers("ref")))):
                raise InputError(f"`{key}` has {lengths[key]} for {counted(count, 'reference')}. Give one for each.")

    def numbers(self, stem: str) -> list[int]:
        """Of the columns `stem`1, `stem`2, ... that are filled in."""
        return sorted(int(name[len(stem) :]) for name in self._cells if name.startswith(stem))

    def text(self, name: str) -> str:
        return str(self._cells.get(name, ""))

    def strength(self, slot: int) -> float:
        text = self.text(f"strength{slot}") or "1"
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) and not self._decimal_comma:
            raise InputError(f"`strength{slot}` is {text}, whose comma may be a decimal one or not. Write a point.")
        with suppress(ValueError):
            if "_" not in text and 0 <= (value := float(text.replace(",", "."))) < math.inf:
                return value
        raise InputError(f"`strength{slot}` is {excerpt(text, 40)!r}. Give a number from 0 up, such as 0.5 or 2.")

    def pixels(self, name: str) -> int | None:
        if not (text := self.text(name)):
            return None
        if re.fullmatch(r"[1-9]\d?[.,]000", text):
            raise InputError(f"`{name}` is {text}, which may be thousands or decimals. Write only digits.")
        if not (whole := re.fullmatch(r"\+?([1-9]\d?[.,'\s]\d{3}|0*[1-9]\d{0,8})(?:[.,]0+)?", text)):
            raise InputError(f"`{name}` is {excerpt(text, 40)!r}. Give a whole number of pixels, such as 1024.")
        return int(re.sub(r"\D", "", whole[1]))

    def _set(self, name: str, value: Any) -> None:
        if value is None:
            return
        if name in self._cells:
            raise InputError(f"`{name}` is given twice, in a list and by itself. Remove one.")
        if type(value) not in (str, int, float):
            raise InputError(f"`{name}` is {excerpt(repr(value), 40)}. Give text or a number.")
        if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
            raise InputError(f"`{name}` holds a null byte or half of a character. Type it again.")
        self._cells[name] = value
