"""The story template: for each story, the endings that count as right and as wrong."""

from pathlib import Path

import pydantic

from dar.errors import InputError
from dar.files import MEGABYTE, read_json
from dar.micon.cases import STORY, Case, Sentences
from dar.micon.documents import Document, validate
from dar.micon.project import Project

_MAX_BYTES = 20 * MEGABYTE


class Story(Document):
    case_id: str
    background_summary: str = ""
    positive_candidates: Sentences
    negative_candidates: Sentences = pydantic.Field(default_factory=list)


class _Template(Document):
    cases: list[Story]


def read_stories(project: Project, cases: list[Case]) -> dict[str, Story]:
    """The entries of the story cases among `cases`, by id. Without its entry a story has no score."""
    needed = [case.id for case in cases if case.task == STORY]
    if not needed:
        return {}
    path = project.data_root / STORY / "simple_candidate_template.json"
    if not path.exists():
        raise InputError(
            f"{path}: no such file. It comes with the data set and decides 60 % of a story's score. "
            "Restore it, or choose other tasks with --task."
        )
    stories: dict[str, Story] = {}
    for story in validate(read_json(path, _MAX_BYTES), _Template, path).cases:
        if stories.setdefault(story.case_id.strip(), story) != story:
            raise InputError(f"{path}: {story.case_id} has two entries that differ. Remove one.")
    if missing := [id_ for id_ in needed if id_ not in stories or not stories[id_].positive_candidates]:
        raise InputError(f"{path}: no entry with positive candidates for {', '.join(missing)}. Add one for each.")
    return {id_: stories[id_] for id_ in needed}


def story_frames(case: Case) -> list[Path]:
    """RA, RB and RC in that order, as the benchmark has it; a case that uses other names shows all of its own."""
    frames = [case.references[name] for name in ("RA", "RB", "RC") if name in case.references]
    return frames or list(case.references.values())
