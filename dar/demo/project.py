"""Scenes as a MICON-Bench project."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from dar.demo.scenes import RELATIONS, Scene
from dar.files import write_atomically
from dar.suites import CaseKey, Project
from dar.suites.micon.rubric import TASKS

_TASKS = dict(zip(RELATIONS, TASKS, strict=False))  # The first two tasks: composing objects, and placing them.


def demo_project(root: Path) -> Project:
    """The default layout. `Project.open` would obey environment variables that point at the user's own project."""
    root = root.resolve()
    return Project(
        root=root,
        data_root=root / "data",
        templates_root=root / "templates",
        prompts_root=root / "prompts",
        generations_root=root / "outputs" / "generations",
        results_root=root / "outputs" / "eval_res",
        generations_root_as_written="outputs/generations",
    )


def write_cases(project: Project, scenes: Iterable[Scene]) -> dict[CaseKey, Scene]:
    cases = {
        (_TASKS[scene.instruction.relation], f"case_{number:04d}"): scene for number, scene in enumerate(scenes, 1)
    }
    for (task, case_id), scene in cases.items():
        _write_case(project, task, case_id, scene)
    return cases


def _write_case(project: Project, task: str, case_id: str, scene: Scene) -> None:
    references = {name: f"data/{task}/refs/{case_id}_{name}.png" for name in ("RA", "RB")}
    (project.data_root / task / "refs").mkdir(parents=True, exist_ok=True)
    for path, pair in zip(references.values(), scene.references, strict=True):
        pair.draw().save(project.root / path)
    first, second, relation = scene.wanted
    first_place, second_place = RELATIONS[relation]
    case = {
        "task_type": task,
        "case_id": case_id,
        "refs": references,
        "generation_prompt": str(scene.instruction),
        "goal": f"A {first} {relation} a {second}.",
        "constraints_hard": [
            f"The picture shows the {first} and the {second}, and no other shape.",
            f"The {first} is at the {first_place} and the {second} at the {second_place}.",
        ],
    }
    write_atomically(project.data_root / task / "cases" / f"{case_id}.yaml", yaml.safe_dump(case, sort_keys=False))
