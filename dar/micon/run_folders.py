"""Run folders: `<results root>/<name>/<name>_<date>_<time>/`. Each evaluation adds one and changes none."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Any

import filelock

import dar
from dar.errors import InputError
from dar.micon.cases import TASKS, CaseKey
from dar.micon.documents import read_stored
from dar.micon.official_reader import read_official_task
from dar.micon.official_writer import official_files
from dar.micon.project import Project, visible_entries
from dar.micon.replies import now
from dar.micon.results import VERSION, CaseResult, Summary, Totals, in_benchmark_order, totals_by_task

_STAMP = "%Y%m%d_%H%M%S"


@dataclass(frozen=True)
class Run:
    """The results of one generator. Both lists are empty before it is judged."""

    name: str  # Its folder of generations.
    label: str  # What tables call it.
    folders: list[Path]
    results: list[CaseResult]

    def scored(self) -> dict[CaseKey, CaseResult]:
        return {result.key: result for result in self.results if result.status == "scored"}


def load_run(project: Project, name_or_folder: str) -> Run:
    """A run folder given by its path, or for a name each task from the newest run folder that judged it."""
    if len(Path(name_or_folder).parts) > 1 or (Path(name_or_folder) / "judgments").is_dir():
        folder = Path(name_or_folder).resolve()
        stamped = re.fullmatch(r"(.+)_\d{8}_\d{6}", folder.name)
        name = stamped[1] if stamped else folder.parent.name
        return Run(name, folder.name, [folder], read_run_folder(folder, name, TASKS))
    name = Path(name_or_folder).name
    folders, results, wanted = [], [], list(TASKS)
    for _, folder in sorted(_stamped_folders(project.results_folder(name), name), reverse=True):
        found = _read(folder, name, wanted)
        if judged := {result.task for result in found if result.status != "missing"}:
            folders.append(folder)
            results += [result for result in found if result.task in judged]
            wanted = [task for task in wanted if task not in judged]
    return Run(name, name, folders, in_benchmark_order(results))


def read_run_folder(folder: Path, name: str, tasks: Sequence[str]) -> list[CaseResult]:
    results = _read(folder, name, tasks)
    if all(result.status == "missing" for result in results):
        raise InputError(f"{folder} is not a run folder of {name}: it has no judgments/<task>/<case id>/{name}.json.")
    return results


def write_run(
    project: Project, name: str, results: Sequence[CaseResult], story_inputs: Mapping[str, Mapping[str, Any]]
) -> Path:
    """The new folder appears whole or not at all. The caller holds `exclusive`."""
    cases = in_benchmark_order(results)
    summary = Summary(
        dar_version=dar.__version__,
        name=name,
        created=now(),
        total=Totals.of(cases),
        tasks=totals_by_task(cases),
        cases=cases,
    )
    parent = project.results_folder(name)
    # Later than every other, even within one second or after a change of time zone: the newest is told by its name.
    stamp = max([datetime.now(), *(time + timedelta(seconds=1) for time, _ in _stamped_folders(parent, name))])
    partial = parent / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        own_file = [(_summary_path(name), summary.model_dump_json(indent=1))]
        for relative, text in chain(official_files(summary, story_inputs), own_file):
            (partial / relative).parent.mkdir(parents=True, exist_ok=True)
            (partial / relative).write_bytes(text.encode(errors="replace"))
        return partial.rename(parent / f"{name}_{stamp:{_STAMP}}")
    except OSError as error:
        raise InputError(f"{parent}: cannot be written ({error.strerror}). Saved replies are kept.") from error


@contextmanager
def exclusive(results_folder: Path) -> Iterator[None]:
    """Two evaluations of one name would pay for every reply twice."""
    lock = filelock.FileLock(results_folder / ".lock")
    try:
        results_folder.mkdir(parents=True, exist_ok=True)
        with suppress(NotImplementedError):  # Some cluster file systems have no locks.
            lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"Another evaluation is writing to {results_folder}. Wait for it to end.") from None
    except OSError as error:
        raise InputError(f"{results_folder}: cannot be written ({error.strerror}).") from error
    try:
        yield
    finally:
        lock.release()


def _read(folder: Path, name: str, tasks: Sequence[str]) -> list[CaseResult]:
    tasks = [task for task in tasks if (folder / "judgments" / task).is_dir()]
    summary = folder / _summary_path(name)
    if tasks and summary.exists():
        return [result for result in read_stored(summary, Summary, VERSION).cases if result.task in tasks]
    return [result for task in tasks for result in read_official_task(folder, name, task)]


def _summary_path(name: str) -> str:
    return f"reports/{name}_summary.json"


def _stamped_folders(parent: Path, name: str) -> Iterator[tuple[datetime, Path]]:
    for folder in visible_entries(parent):
        with suppress(ValueError):
            yield datetime.strptime(folder.name.removeprefix(f"{name}_"), _STAMP), folder
