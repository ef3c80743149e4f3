"""Reading a judge's reply. What cannot be read beyond doubt is an error, never a score.

Values are looked up by their key instead of parsing the reply as a whole. So a fence, prose, a stray comma or a
cut in the rationale does no harm, and a key that is answered twice in two ways is noticed.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import pydantic

from dar.errors import DARError
from dar.micon.rubric import RUBRICS
from dar.micon.text import excerpt, printable

_DECODER = json.JSONDecoder(strict=False)  # Judges put raw line breaks in strings.
_AFTER_NUMBER = re.compile(r"\s*[,}]")
_LABELLED_SCORE = re.compile(r"[*\s]*score[*\s]*[:=][*\s]*(\d+(?:\.\d+)?)(?:\s*/\s*10)?[*.\s]*", re.IGNORECASE)
_WORDS = dict.fromkeys(("1", "true", "yes", "pass"), True) | dict.fromkeys(("0", "false", "no", "fail"), False)

Value = TypeVar("Value")


class UnreadableError(DARError):
    """The reply holds no clear verdict."""


class Verdict(pydantic.BaseModel):
    """The answer to a checkpoint request. Only `passes` counts toward the score."""

    passes: dict[str, bool]
    hard_constraints: dict[str, bool] = {}
    rationale: str = ""
    flags: list[str] = []


class CandidateVerdict(pydantic.BaseModel):
    """The answer to a story's candidate request. Only `score` counts."""

    score: float
    reasoning: str = ""
    matches_positive: bool = False
    matches_negative: bool = False


def read_verdict(task: str, reply: str | None, *, cut_off: bool = False) -> Verdict:
    answer = _answer(reply, cut_off)
    scope = _inside_wrappers(answer) or answer
    ids = [checkpoint.id for checkpoint in RUBRICS[task].checkpoints]
    found = {id_: [_pass(id_, value) for value, _ in _values(scope, id_)] for id_ in ids}
    missing = [id_ for id_ in ids if not found[id_]]
    if missing == ids:
        raise UnreadableError(f"it holds no checkpoint verdicts: {excerpt(answer, 120)!r}")
    if missing:
        raise UnreadableError(f"it has no verdict for {', '.join(missing)}")
    hard = _remark(answer, "hard_constraint_results")
    flags = _remark(answer, "flags") or []
    return Verdict(
        passes={id_: _agreed(id_, found[id_]) for id_ in ids},
        hard_constraints={
            printable(name): truth
            for name, value in (hard.items() if isinstance(hard, dict) else ())
            if (truth := _truth(value)) is not None
        },
        rationale=_as_text(_remark(answer, "rationale_short")),
        flags=[_as_text(flag) for flag in (flags if isinstance(flags, list) else [flags])],
    )


def read_candidate_verdict(reply: str | None, *, cut_off: bool = False) -> CandidateVerdict:
    answer = _answer(reply, cut_off)
    labelled = None if cut_off else _LABELLED_SCORE.fullmatch(answer)
    scores = [_score(labelled[1])] if labelled else [_score(value) for value, _ in _values(answer, "score")]
    if not scores:
        raise UnreadableError(f"it holds no score: {excerpt(answer, 120)!r}")
    return CandidateVerdict(
        score=_agreed("score", scores),
        reasoning=_as_text(_remark(answer, "reasoning")),
        matches_positive=bool(_truth(_remark(answer, "matches_positive"))),
        matches_negative=bool(_truth(_remark(answer, "matches_negative"))),
    )


def _answer(reply: str | None, cut_off: bool) -> str:
    """What follows the judge's reasoning."""
    text = (reply or "").lstrip("\ufeff").strip()
    if not _is_json(text):  # In JSON, a tag can only be a quotation.
        *reasoning, text = re.split(r"</think(?:ing)?>", text, flags=re.IGNORECASE)
        # Some servers drop the opening tag, so prose that was cut off may be reasoning with a draft in it.
        untagged = cut_off and not reasoning and text and not text.startswith(("{", "```"))
        if untagged or re.search(r"<think(?:ing)?>", text, re.IGNORECASE):
            raise UnreadableError("it ends before the reasoning does")
    if not text.strip():
        raise UnreadableError("it is empty")
    return text


def _is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _values(text: str, key: str) -> Iterator[tuple[Any, str]]:
    """Each JSON value that follows the pattern `key` in quotes, and its source text."""
    pattern = re.compile(rf'"({key})"\s*:\s*', re.IGNORECASE)
    end = 0
    while match := pattern.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, match.end())
            # A 1 at the very end may be the start of a 10.
            complete = not isinstance(value, int | float) or bool(_AFTER_NUMBER.match(text, end))
        except (ValueError, RecursionError):
            complete = False
        if not complete:
            raise UnreadableError(f"the value of {match[1]} is cut off or is not JSON")
        yield value, text[match.end() : end]


def _inside_wrappers(answer: str) -> str:
    """The maps of verdicts, if all are whole. Elsewhere a checkpoint's id may head a comment."""
    try:
        wrappers = _values(answer, "checkpoint_results|checkpoints")
        return "".join(source for value, source in wrappers if value and isinstance(value, dict))
    except UnreadableError:
        return ""


def _remark(answer: str, key: str) -> Any:
    """A value that does not count toward the score, and so may be absent or broken."""
    try:
        return next((value for value, _ in _values(answer, key)), None)
    except UnreadableError:
        return None


def _agreed(key: str, values: list[Value]) -> Value:
    if len(set(values)) > 1:
        raise UnreadableError(f"it gives {key} more than once, with different values")
    return values[0]


def _truth(value: Any) -> bool | None:
    if isinstance(value, dict):
        value = next((inner for key, inner in value.items() if key.lower() == "pass"), None)
    if isinstance(value, str):
        return _WORDS.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None


def _pass(id_: str, value: Any) -> bool:
    if (truth := _truth(value)) is None:
        raise UnreadableError(f"{id_} is {excerpt(json.dumps(value), 60)}, neither a pass nor a fail")
    return truth


def _score(value: Any) -> float:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?\s*", value):
        value = float(value.strip())
    if type(value) not in (int, float) or not 0 <= value <= 10:
        raise UnreadableError(f"the score is {excerpt(json.dumps(value), 60)}, not a number from 0 to 10")
    return float(value)


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
