"""What a MICON-Bench run still has to do. Everything is checked here, before the model is loaded."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dar.errors import InputError, bullets
from dar.files import require_writable
from dar.images import open_picture
from dar.micon.cases import TASKS, Case, read_cases
from dar.micon.project import Project, visible_entries
from dar.run.jobs import Job, inputs_of
from dar.run.painter import Painter
from dar.run.records import differences, is_cut_off, read_record
from dar.trace import TRACE_SUFFIX


@dataclass(frozen=True)
class Selection:
    """Which cases to run, and what to do about those that are in the way."""

    tasks: Sequence[str] | None = None
    limit: int | None = None  # For each task.
    skip_invalid: bool = False
    overwrite: bool = False
    allow_outside_refs: bool = False


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    kept: int = 0
    skipped: list[str] = field(default_factory=list)
    outdated: list[Path] = field(default_factory=list)


def make_plan(painter: Painter, project: Project, name: str, selection: Selection) -> Plan:
    folder = project.generation_folder(name)
    require_writable(folder)
    cases, problems = read_cases(project, selection.tasks, allow_outside_refs=selection.allow_outside_refs)
    cases = _first_of_each_task(cases, selection.limit)
    jobs = [_job(painter, project, name, case) for case in cases]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        checked = list(pool.map(lambda case, job: _check(painter, case, job), cases, jobs))
    problems += [problem for _, found in checked for problem in found]
    valid = {Path(job.out): (job, inputs) for job, (inputs, found) in zip(jobs, checked, strict=True) if not found}
    if problems and not (selection.skip_invalid and valid):
        advice = "Mend them" + (", or go on without those cases with --skip-invalid" if valid else "")
        raise InputError(f"Problems in the cases: {len(problems)}. {advice}.{bullets(problems)}")

    # The whole folder, not only the chosen cases: the evaluator would score a mixture as one run.
    existing, identity = _pictures_in(folder), painter.identity()
    reasons = {path: _why_outdated(path, identity | (valid[path][1] if path in valid else {})) for path in existing}
    outdated = {path: why for path, why in reasons.items() if why}
    if outdated and not selection.overwrite:
        examples = {why: f"{path.relative_to(folder)}: {why}" for path, why in reversed(outdated.items())}
        raise InputError(
            f"{folder} holds {len(outdated)} pictures that were made in another way. Choose another --name, or "
            f"replace them with --overwrite.{bullets(list(examples.values())[:5])}"
        )

    def done(path: Path, job: Job) -> bool:
        needs_trace = painter.recipe.trace and job.references and not path.with_suffix(TRACE_SUFFIX).is_file()
        return path in reasons and path not in outdated and not needs_trace

    pending = [job for path, (job, _) in valid.items() if not done(path, job)]
    return Plan(pending, len(valid) - len(pending), problems, list(outdated))


def set_aside(pictures: list[Path], folder: Path) -> Path | None:
    """Moves pictures and their traces out of the run, all at once, so that an interrupted rerun leaves no mixture."""
    if not pictures:
        return None
    attic = folder.parent / ".replaced" / f"{folder.name}_{time.strftime('%Y%m%d_%H%M%S')}_{os.urandom(2).hex()}"
    try:
        for picture in pictures:
            (attic / picture.parent.name).mkdir(parents=True, exist_ok=True)
            for path in filter(Path.exists, (picture.with_suffix(TRACE_SUFFIX), picture)):
                path.rename(attic / picture.parent.name / path.name)
    except OSError as error:
        raise InputError(f"The earlier pictures cannot be moved to {attic} ({error.strerror}).") from error
    return attic


def _first_of_each_task(cases: list[Case], limit: int | None) -> list[Case]:
    taken: Counter[str] = Counter()
    chosen = []
    for case in cases:
        taken[case.task] += 1
        if limit is None or taken[case.task] <= limit:
            chosen.append(case)
    return chosen


def _job(painter: Painter, project: Project, name: str, case: Case) -> Job:
    return Job(
        label=f"{case.task}/{case.id}",
        prompt=case.prompt.strip(),  # Whether it ends in a newline depends only on the YAML style.
        references=[str(path) for path in case.references.values()],
        seed=painter.recipe.seed_for(case.task, case.id),
        out=str(project.generation_path(name, case)),
    )


def _check(painter: Painter, case: Case, job: Job) -> tuple[dict[str, Any], list[str]]:
    """The inputs as a record holds them, and the case's problems."""
    references, problems = [], []
    for name, path in case.references.items():
        try:
            references.append(open_picture(path))
        except InputError as error:
            problems.append(f"{case.file}: reference {name}: {error}")
    try:
        if not problems:
            painter.source.check([(one.height, one.width) for one in references])
    except InputError as error:
        problems.append(f"{case.file}: {error}")
    return inputs_of(job, references), problems


def _pictures_in(folder: Path) -> list[Path]:
    paths = (path for task in TASKS for path in visible_entries(folder / task))
    pictures = (path for path in paths if path.suffix.lower() in (".png", ".jpg", ".jpeg") and path.is_file())
    return [path for path in pictures if not is_cut_off(path)]


def _why_outdated(path: Path, wanted: dict[str, Any]) -> str:
    record = read_record(path)
    return "it has no record of how it was made" if record is None else "; ".join(differences(record, wanted))
