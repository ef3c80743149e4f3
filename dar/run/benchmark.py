"""Generating a MICON-Bench project, on one process or many."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dar.files import require_writable
from dar.micon.cases import select_tasks
from dar.micon.project import Project
from dar.run.claims import claim
from dar.run.jobs import Job, run_jobs
from dar.run.measuring import Cost
from dar.run.painter import Painter
from dar.run.plan import Selection, make_plan, set_aside
from dar.run.recipe import Recipe
from dar.run.team import Team, join_team

Progress = Callable[[int, int], None]
"""Called with the number of cases finished and the number to do, first when the model has loaded."""


@dataclass(frozen=True)
class Summary:
    folder: Path
    generated: int
    kept: int
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    replaced_to: Path | None = None
    cost: Cost | None = None


def generate_project(
    recipe: Recipe,
    project: Project,
    name: str,
    selection: Selection | None = None,
    progress: Progress = lambda finished, total: None,
) -> Summary | None:
    """Makes the pictures that are missing. Among several processes, only the first gets the summary."""
    with join_team() as team:
        painter = Painter(recipe)
        if team.leads:
            selection, folder = selection or Selection(), project.generation_folder(name)
            require_writable(folder)
            with claim(folder, painter.identity(), select_tasks(selection.tasks)):
                return _lead(team, painter, project, name, selection, progress)
        _follow(team, painter)
        return None


def _lead(
    team: Team, painter: Painter, project: Project, name: str, selection: Selection, progress: Progress
) -> Summary:
    plan, folder = make_plan(painter, project, name, selection), project.generation_folder(name)
    team.post("jobs", [dataclasses.asdict(job) for job in plan.jobs])
    if not plan.jobs:
        return Summary(folder, 0, plan.kept, plan.skipped, replaced_to=set_aside(plan.outdated, folder))
    painter.open()
    replaced_to = set_aside(plan.outdated, folder)  # Only now, so that a model that will not load costs nothing.
    team.post("start", True)

    def show() -> None:
        progress(team.count("finished"), len(plan.jobs))

    show()
    start = time.perf_counter()
    _work(team, painter, plan.jobs, show)
    for rank in range(1, team.size):
        for _ in team.wait_for(f"idle/{rank}", rank):
            show()
    show()
    outcomes = {
        job.label: team.read(f"outcome/{job.label}")
        if team.posted(f"outcome/{job.label}")
        else "not made, since the run stopped early. Mend the cause, and run the command again."
        for job in plan.jobs
    }
    failed = {label: why for label, why in outcomes.items() if why is not None}
    generated = len(plan.jobs) - len(failed)
    cost = Cost.so_far(painter, (time.perf_counter() - start) / generated if generated else None)
    return Summary(folder, generated, plan.kept, plan.skipped, failed, replaced_to, cost)


def _follow(team: Team, painter: Painter) -> None:
    if jobs := team.receive("jobs"):
        painter.open()
        if team.receive("start"):
            _work(team, painter, [Job(**job) for job in jobs], lambda: None)
    team.post(f"idle/{team.rank}")


def _work(team: Team, painter: Painter, jobs: list[Job], show: Callable[[], None]) -> None:
    def finished(job: Job, why: str | None) -> None:
        team.post(f"outcome/{job.label}", why)
        team.count("finished", 1)
        show()

    run_jobs(painter, team.take_turns(jobs), finished)
