"""What a command still has to make. Everything is checked here, before the model is loaded."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dar.errors import InputError, bullets, by_cause
from dar.files import require_writable
from dar.generation.jobs import Job
from dar.generation.model import LoadedModel
from dar.generation.options import RunOptions, Runs, Selection
from dar.generation.run_folder import has_trace, pictures_in, written_at
from dar.images import open_picture
from dar.records import is_damaged, pixel_hash, read_record, why_outdated
from dar.suites import Case, Suite


@dataclass
class Plan:
    runs: Runs
    jobs: list[Job] = field(default_factory=list)
    kept: int = 0
    skipped: list[str] = field(default_factory=list)
    # For each run's folder, the pictures to move away, with the time at which each was written.
    outdated: dict[Path, dict[Path, int]] = field(default_factory=dict)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)  # Of each reference, as (height, width).


class _References:
    """Opens each reference once, however many cases and runs use it, and keeps no pixels."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.sizes: dict[str, tuple[int, int]] = {}
        self.hashes: dict[str, str] = {}
        self.errors: dict[str, str] = {}
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(self._open, set(map(str, paths))))

    def _open(self, path: str) -> None:
        try:
            picture = open_picture(path)
        except InputError as error:
            self.errors[path] = str(error)
        else:
            self.sizes[path], self.hashes[path] = (picture.height, picture.width), pixel_hash(picture)

    def problems(self, job: Job, model: LoadedModel, settings: dict[str, Any]) -> list[str]:
        problems = [
            f"reference {n}: {self.errors[path]}" for n, path in enumerate(job.references, 1) if path in self.errors
        ]
        try:
            if not problems:
                model.adapter.check(settings, [self.sizes[path] for path in job.references])
        except InputError as error:
            problems.append(str(error))
        return problems

    def inputs(self, job: Job) -> dict[str, Any]:
        """A reference that cannot be read is unknown, which is not the same as changed."""
        known = all(path in self.hashes for path in job.references)
        return job.inputs(self.hashes.__getitem__) if known else {"prompt": job.prompt}


def plan_picture(
    model: LoadedModel, run: RunOptions, prompt: str, paths: Sequence[Path], out: Path, overwrite: bool
) -> Plan:
    if out.suffix.lower() != ".png" or out.is_dir():
        raise InputError(f"--out must name a .png file, since that is where the record is kept, not {out}.")
    job, references = Job("", out.name, prompt, list(map(str, paths)), run.seed, str(out)), _References(paths)
    if problems := references.problems(job, model, model.adapter.settings(run.settings)):
        raise InputError(f"The picture cannot be made:{bullets(problems)}")
    require_writable(out.parent)
    wanted = model.identity(run) | references.inputs(job)
    in_the_way = out.exists() and not overwrite and not is_damaged(out)
    if in_the_way and (why := why_outdated(out, wanted, model.identity(RunOptions()), job.references)):
        raise InputError(f"{out} holds another picture: {why}. Choose another --out, or replace it with --overwrite.")
    return Plan({"": run}, [job], sizes=references.sizes)


def plan_runs(model: LoadedModel, suite: Suite, runs: Runs, selection: Selection) -> Plan:
    for name in runs:
        require_writable(suite.project.generation_folder(name))
    cases, problems = suite.read_cases(selection.tasks)
    chosen = _first_of_each_task(cases, selection.limit)
    # All of a run's pictures are checked, not only the chosen ones: the evaluator would score a mixture as one run.
    existing = {name: pictures_in(suite.project.generation_folder(name)) for name in runs}
    others = {(path.parent.name, path.stem) for paths in existing.values() for path in paths} - chosen.keys()
    every = chosen | {case.key: case for case in (suite.read_cases()[0] if others else ()) if case.key in others}
    references = _References(path for case in every.values() for path in case.references)

    def job_for(name: str, case: Case) -> Job:
        return Job(
            run=name,
            label=f"{case.task}/{case.id}" if len(runs) == 1 else f"{name}/{case.task}/{case.id}",
            prompt=case.prompt.strip(),  # Whether it ends in a newline depends only on the YAML style.
            references=list(map(str, case.references)),
            seed=runs[name].seed_for(case.task, case.id),
            out=str(suite.project.generation_path(name, case)),
        )

    found = {
        (case.source, "the prompt is missing or empty."): key for key, case in chosen.items() if not case.prompt.strip()
    }
    for name, run in runs.items():
        settings = model.adapter.settings(run.settings)
        for key, case in chosen.items():
            found |= {(case.source, why): key for why in references.problems(job_for(name, case), model, settings)}
    invalid = set(found.values())
    valid = [case for key, case in chosen.items() if key not in invalid]
    plan = Plan(runs, skipped=by_cause([*problems, *found]), sizes=references.sizes)
    if plan.skipped and not (selection.skip_invalid and valid):
        advice = "Mend them" + (", or go on without those cases with --skip-invalid" if valid else "")
        raise InputError(f"Problems in the cases: {len(problems) + len(found)}. {advice}.{bullets(plan.skipped)}")

    defaults = model.identity(RunOptions())
    for name, run in runs.items():
        folder, identity = suite.project.generation_folder(name), model.identity(run)
        jobs = {Path(job.out): job for job in (job_for(name, case) for case in every.values())}
        wanted = {suite.project.generation_path(name, case): True for case in valid}
        outdated, done = {}, set()
        for path in existing[name]:
            job = jobs.get(path)
            if is_damaged(path) and (path in wanted or read_record(path) is None):
                continue
            inputs, paths = (references.inputs(job), job.references) if job else ({}, [])
            if why := why_outdated(path, identity | inputs, defaults, paths):
                outdated[path] = why
            elif path in wanted and (not (run.trace and paths) or has_trace(path)):
                done.add(path)
        if outdated and not selection.overwrite:
            examples = by_cause([(str(path.relative_to(folder)), why) for path, why in outdated.items()], "picture")
            raise InputError(
                f"{folder} holds {len(outdated)} pictures that were made in another way. Choose another --name, or "
                f"replace them with --overwrite.{bullets(examples[:5])}"
            )
        plan.jobs += [jobs[path] for path in wanted if path not in done]
        plan.kept += len(done)
        plan.outdated[folder] = {path: written_at(path) for path in outdated}
    return plan


def _first_of_each_task(cases: list[Case], limit: int | None) -> dict[tuple[str, str], Case]:
    taken: Counter[str] = Counter()
    chosen = {}
    for case in cases:
        taken[case.task] += 1
        if limit is None or taken[case.task] <= limit:
            chosen[case.key] = case
    return chosen
