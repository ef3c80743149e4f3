"""The benchmark's cases: one YAML file each, under `<data root>/<task>/cases/`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pydantic

from dar.errors import InputError
from dar.micon.documents import Document, read_yaml
from dar.micon.project import Project, local_path, visible_entries

STORY = "story_infer"
TASKS = (
    "object_composition",
    "spatial_geometric_constraints",
    "local_element_transfer",
    "attribute_style_decoupling",
    "foreground_background_composition",
    STORY,
)

CaseKey = tuple[str, str]  # (task, id): an id is unique only within its task.


@dataclass(frozen=True)
class Case:
    task: str
    id: str
    file: Path
    prompt: str  # As written, with any final newline.
    references: dict[str, Path]  # In the order written, which is the order they are shown in.
    references_as_written: dict[str, str]
    goal: str
    hard_constraints: tuple[str, ...]

    @property
    def key(self) -> CaseKey:
        return self.task, self.id


def _sentence(value: Any) -> Any:
    """YAML reads an unquoted sentence with a colon in it as a map."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {text or ''}".strip() for key, text in value.items())
    return value


def _listed(value: Any) -> Any:
    if isinstance(value, list):
        return [_sentence(item) for item in value if item is not None]
    return [_sentence(value)] if value else []


Sentences = Annotated[list[str], pydantic.BeforeValidator(_listed)]


class _CaseFile(Document):
    case_id: str | None = None
    refs: dict[str, str] = pydantic.Field(min_length=1)
    generation_prompt: str
    goal: Annotated[str, pydantic.BeforeValidator(_sentence)] = ""
    constraints_hard: Sentences = pydantic.Field(default_factory=list)


def select_tasks(tasks: Sequence[str] | None) -> tuple[str, ...]:
    """The named tasks in the benchmark's order. None or "all" is every task."""
    names = [tasks] if isinstance(tasks, str) else list(tasks or ["all"])
    for name in names:
        if name != "all" and name not in TASKS:
            raise InputError(f"Unknown task {name!r}. The tasks are: all, {', '.join(TASKS)}.")
    return tuple(task for task in TASKS if task in names or "all" in names)


def read_cases(
    project: Project, tasks: Sequence[str] | None = None, *, allow_outside_refs: bool = False
) -> tuple[list[Case], list[str]]:
    """The valid cases in task order, and a message for each problem. No picture is opened."""
    selected = select_tasks(tasks)
    cases: dict[CaseKey, Case] = {}
    problems = [
        f"{folder}: rename it to {folder.name.lower()}."
        for folder in visible_entries(project.data_root)
        if folder.name.lower() in selected and not (folder.parent / folder.name.lower()).exists()
    ]
    for task in selected:
        for file in visible_entries(project.data_root / task / "cases"):
            if file.suffix.lower() == ".yml" or (file.suffix.lower() == ".yaml" and (task, file.stem) in cases):
                problems.append(f"{file}: a case is one file, named {file.stem}.yaml. Rename or remove this one.")
            elif file.suffix.lower() == ".yaml":
                try:
                    cases[task, file.stem] = _read_case(project, task, file, allow_outside_refs)
                except InputError as error:
                    problems.append(str(error))
    if not cases and not problems:
        place = project.data_root / (selected[0] if len(selected) == 1 else "<task>") / "cases"
        raise InputError(
            f"No cases in {place}. Give --root the folder that holds data/, and put the MICON-Bench data set there."
        )
    return list(cases.values()), problems


def _read_case(project: Project, task: str, file: Path, allow_outside_refs: bool) -> Case:
    fields = read_yaml(file, _CaseFile)
    if fields.case_id is not None and fields.case_id.strip() != file.stem:
        raise InputError(f"{file}: `case_id` is {fields.case_id!r} but the file is named {file.stem!r}. Change one.")
    if not fields.generation_prompt.strip():
        raise InputError(f"{file}: `generation_prompt` is empty.")
    references = {}
    for name, written in fields.refs.items():
        try:
            references[name] = _reference_path(project.data_root, written, allow_outside_refs)
        except InputError as error:
            raise InputError(f"{file}: reference {name}: {error}") from error
    return Case(
        task=task,
        id=file.stem,
        file=file,
        prompt=fields.generation_prompt,
        references=references,
        references_as_written=fields.refs,
        goal=fields.goal,
        hard_constraints=tuple(fields.constraints_hard),
    )


def _reference_path(data_root: Path, written: str, allow_outside: bool) -> Path:
    """Goes by the path as written, not by where links lead: a hub download is all symbolic links."""
    path = local_path(written)
    if not path.parts:
        raise InputError("the path is empty.")
    if path.parts[0] in ("data", data_root.name):
        path = Path(*path.parts[1:])
    path = Path(os.path.normpath(data_root / path))
    if not allow_outside and not path.is_relative_to(data_root):
        raise InputError(f"{written} is outside the data root {data_root}. Move it, or pass --allow-outside-refs.")
    return path
