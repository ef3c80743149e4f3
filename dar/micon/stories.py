"""The story template: for each story, the endings that count as right and as wrong."""

from pathlib import Path
from typing import Any

import pydantic

from dar.errors import InputError, by_cause
from dar.files import MEGABYTE, read_json
from dar.micon.cases import STORY, Case, CaseKey, Sentences
from dar.micon.documents import Document, tidy_key, validate
from dar.micon.project import Project

_MAX_BYTES = 20 * MEGABYTE


class Story(Document):
    case_id: str
    background_summary: str = ""
    positive_candidates: Sentences = pydantic.Field(default_factory=list)
    negative_candidates: Sentences = pydantic.Field(default_factory=list)


def read_stories(project: Project, cases: list[Case]) -> dict[str, Story]:
    """The entries of the story cases among `cases`, by id. Without its entry a story has no score."""
    stories, problems = _read(project, cases)
    if problems:
        raise InputError(" ".join(f"No usable story entry for {line}" for line in by_cause(problems.items())))
    return stories


def story_problems(project: Project, cases: list[Case]) -> dict[CaseKey, str]:
    """Why each story among `cases` that cannot be scored cannot."""
    return {(STORY, id_): problem for id_, problem in _read(project, cases)[1].items()}


def _read(project: Project, cases: list[Case]) -> tuple[dict[str, Story], dict[str, str]]:
    """Like the official tools, this looks no further into entries that no case uses."""
    needed = [case.id for case in cases if case.task == STORY]
    path = project.data_root / STORY / "simple_candidate_template.json"
    try:
        entries = _entries_by_id(path) if needed else {}
    except InputError as error:
        return {}, dict.fromkeys(needed, str(error))
    stories, problems = {}, {}
    for id_ in needed:
        try:
            found = [validate(entry, Story, path) for entry in entries.get(id_, [])]
            if any(story != found[0] for story in found):
                raise InputError(f"{path}: the case has two entries that differ. Remove one.")
            if not found or not found[0].positive_candidates:
                raise InputError(f"{path}: no entry with positive candidates. Add one.")
            stories[id_] = found[0]
        except InputError as error:
            problems[id_] = str(error)
    return stories, problems


def _entries_by_id(path: Path) -> dict[str, list[Any]]:
    if not path.exists():
        raise InputError(
            f"{path}: no such file. It comes with the data set and decides 60 % of a story's score. "
            "Restore it, or choose other tasks with --task."
        )
    listed = _value_of("cases", read_json(path, _MAX_BYTES))
    if not isinstance(listed, list):
        raise InputError(f"{path}: `cases` is missing, or is not a list.")
    entries: dict[str, list[Any]] = {}
    for entry in listed:
        entries.setdefault(str(_value_of("case_id", entry)).strip(), []).append(entry)
    return entries


def _value_of(key: str, data: Any) -> Any:
    return {tidy_key(name): value for name, value in data.items()}.get(key) if isinstance(data, dict) else None


def story_frames(case: Case) -> list[Path]:
    """RA, RB and RC in that order, as the benchmark has it; a case that uses other names shows all of its own."""
    frames = [case.references[name] for name in ("RA", "RB", "RC") if name in case.references]
    return frames or list(case.references.values())
