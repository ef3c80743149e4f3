"""Keeping other people's text as text, wherever it is written."""

import re

from dar.errors import printable

_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, either would be read as part of the line break before it.
    "*": "{*}",
}


def excerpt(text: str, length: int = 300) -> str:
    """One line for a message."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= length else f"{line[:length]}..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def for_spreadsheet(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", text)
