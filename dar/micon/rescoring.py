"""Scoring a run folder again, without a judge."""

from collections.abc import Sequence
from pathlib import Path

from dar.errors import InputError
from dar.micon.cases import read_cases, select_tasks
from dar.micon.evaluation import Outcome
from dar.micon.project import Project
from dar.micon.results import CaseResult
from dar.micon.run_folders import exclusive, read_run_folder, write_run


def rescore(project: Project, name: str, folder: Path, tasks: Sequence[str] | None) -> Outcome:
    """Writes a new run folder and leaves `folder` as it is. `folder` may be just the name of one of `name`'s."""
    results_folder = project.results_folder(name)
    if not folder.exists() and (results_folder / folder).exists():
        folder = results_folder / folder
    results = read_run_folder(folder, name, select_tasks(tasks))
    try:
        expected, _ = read_cases(project, tasks, allow_outside_refs=True)  # Only counted: no reference is opened.
    except InputError:  # The judgments are enough, even where the data set is gone.
        expected = []
    judged = {result.key for result in results}
    results += [CaseResult.missing(case.key) for case in expected if case.key not in judged]
    with exclusive(results_folder):
        return Outcome(results, write_run(project, name, results, {}), sent=0, reused=0, stops=[])
