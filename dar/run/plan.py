"""What a MICON-Bench run still has to do. Everything is checked here, before the model is loaded."""

import os
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dar.errors import InputError, bullets, by_cause
from dar.files import require_writable
from dar.images import open_picture
from dar.micon.cases import TASKS, Case, read_cases
from dar.micon.project import Project, visible_entries
from dar.records import is_damaged, read_record, why_outdated
from dar.run.jobs import Job, inputs_of, tokens_of
from dar.run.painter import Painter
from dar.trace import TRACE_SUFFIX, Trace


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
    outdated: dict[Path, int] = field(default_factory=dict)  # With the time at which each was written.


def make_plan(painter: Painter, project: Project, name: str, selection: Selection) -> Plan:
    folder = project.generation_folder(name)
    require_writable(folder)
    cases, problems = read_cases(project, selection.tasks, allow_outside_refs=selection.allow_outside_refs)
    cases = _first_of_each_task(cases, selection.limit)
    # The whole folder, not only the chosen cases: the evaluator would score a mixture as one run.
    existing, chosen = set(_pictures_in(folder)), {project.generation_path(name, case) for case in cases}
    if others := existing - chosen:
        every, _ = read_cases(project, allow_outside_refs=True)
        cases += [case for case in every if project.generation_path(name, case) in others]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = pool.map(lambda case: _check(painter, case, _job(painter, project, name, case)), cases)
        checked = {Path(job.out): (job, inputs, found) for job, inputs, found in results}
        damaged = {path for path, bad in zip(existing, pool.map(is_damaged, existing), strict=True) if bad}
    problems += by_cause(problem for path, (*_, found) in checked.items() if path in chosen for problem in found)
    valid = {path: job for path, (job, _, found) in checked.items() if path in chosen and not found}
    if problems and not (selection.skip_invalid and valid):
        advice = "Mend them" + (", or go on without those cases with --skip-invalid" if valid else "")
        raise InputError(f"Problems in the cases: {len(problems)}. {advice}.{bullets(problems)}")

    identity, defaults, outdated = painter.identity(), painter.defaults(), {}
    for path in sorted(existing):
        if path in damaged and (path in valid or read_record(path) is None):
            continue
        inputs, references = (checked[path][1], checked[path][0].references) if path in checked else ({}, [])
        if why := why_outdated(path, identity | inputs, defaults, references):
            outdated[path] = why
    if outdated and not selection.overwrite:
        examples = {why: f"{path.relative_to(folder)}: {why}" for path, why in reversed(outdated.items())}
        raise InputError(
            f"{folder} holds {len(outdated)} pictures that were made in another way. Choose another --name, or "
            f"replace them with --overwrite.{bullets(list(examples.values())[:5])}"
        )

    def done(path: Path, job: Job) -> bool:
        if path not in existing or path in damaged or path in outdated:
            return False
        return not (painter.recipe.trace and job.references) or _has_trace(path)

    pending = [job for path, job in valid.items() if not done(path, job)]
    return Plan(pending, len(valid) - len(pending), problems, {path: _written_at(path) for path in outdated})


def _has_trace(picture: Path) -> bool:
    try:
        Trace.load(picture.with_suffix(TRACE_SUFFIX))
    except InputError:
        return False
    return True


def _written_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return -1


def set_aside(outdated: dict[Path, int], folder: Path) -> Path | None:
    """Moves pictures and their traces out of the run, all at once, so that an interrupted rerun leaves no mixture."""
    # A command that works on another task may have moved them, or already made them anew.
    pictures = [path for path, written in outdated.items() if _written_at(path) == written]
    if not pictures:
        return None
    attic = folder.parent / ".replaced" / f"{folder.name}_{time.strftime('%Y%m%d_%H%M%S')}_{os.urandom(2).hex()}"
    try:
        for picture in pictures:
            (attic / picture.parent.name).mkdir(parents=True, exist_ok=True)
            for path in (picture.with_suffix(TRACE_SUFFIX), picture):
                with suppress(FileNotFoundError):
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


def _check(painter: Painter, case: Case, job: Job) -> tuple[Job, dict[str, Any], list[tuple[str, str]]]:
    """The job with its size, the inputs as a record holds them, and the case's problems as (file, cause)."""
    references = []
    problems = [] if job.prompt else [(str(case.file), "`generation_prompt` is missing or empty.")]
    for name, path in case.references.items():
        try:
            references.append(open_picture(path))
        except InputError as error:
            problems.append((str(case.file), f"reference {name}: {error}"))
    try:
        if not problems:
            painter.source.check([(one.height, one.width) for one in references])
    except InputError as error:
        problems.append((str(case.file), str(error)))
    inputs = inputs_of(job, references)
    if len(references) < len(case.references):
        del inputs["references"]  # Unknown, which is not the same as changed.
    return replace(job, tokens=tokens_of(references)), inputs, problems


def _pictures_in(folder: Path) -> list[Path]:
    paths = (path for task in TASKS for path in visible_entries(folder / task))
    return [path for path in paths if path.suffix.lower() in (".png", ".jpg", ".jpeg") and path.is_file()]
