"""Putting the page together."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

import jinja2

import dar
from dar.errors import InputError, by_cause, printable
from dar.evaluation.comparison import compare_runs
from dar.evaluation.confounds import confounds
from dar.evaluation.results import Totals, judges_of, prompts_of
from dar.evaluation.setups import describe, record_of, setup_of
from dar.evaluation.storage import RunResults, load_results
from dar.evaluation.tables import interval_text
from dar.files import write_atomically
from dar.report.chart import COLOURS, draw_chart
from dar.report.gallery import Gallery
from dar.suites import Case, CaseKey, Project, Suite
from dar.suites.base import Question
from dar.suites.sweeps import run_names


def write_report(
    suite: Suite,
    names: Sequence[str],
    out: Path,
    *,
    note: str | None = None,
    checks: Mapping[str, Mapping[CaseKey, str]] | None = None,
    progress: Callable[[int, int], None] = lambda finished, total: None,
) -> None:
    """Shows the runs `names`, judged or not, against the first of them.

    `note` is a banner for the top. `checks[name][task, case id]` is a line to show under that picture.
    """
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InputError(f"{out}: the report is a web page. Give --out a file name that ends in .html.")
    project = suite.project
    runs = [_existing_run(suite, name) for name in run_names(project, names)]
    cases, problems = suite.read_cases()
    warnings = by_cause(problems) + suite.warnings(cases)
    gallery = Gallery(project, runs, cases, checks or {}, out.absolute().parent)
    judged = [index for index, run in enumerate(runs) if run.scored()]
    if not gallery.cases and not judged:
        raise InputError(" ".join([f"No pictures of {', '.join(names)} in {project.generations_root}.", *warnings]))
    comparison = None
    if judged:
        try:
            comparison = compare_runs(suite, [runs[index] for index in judged])
            warnings += comparison.warnings
        except InputError as error:
            warnings.append(str(error))
    if not comparison or len(judged) < len(runs):
        warnings += confounds(project, runs, gallery.cases).values()
    colours = [COLOURS[index % len(COLOURS)] for index in range(len(runs))]
    judged_colours = [colours[index] for index in judged]

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    parts = templates.get_template("page.html").generate(
        version=dar.__version__,
        title=suite.title,
        note=note,
        warnings=list(dict.fromkeys(map(printable, warnings))),
        runs=[_describe(project, run, gallery.cases, colour) for run, colour in zip(runs, colours, strict=True)],
        comparison=comparison,
        judged_colours=judged_colours,
        interval_text=interval_text,
        chart=draw_chart(comparison, judged_colours) if comparison else None,
        tasks={case.task: suite.task_titles[case.task] for case in gallery.cases},
        rubrics=[_describe_rubric(suite, questions) for questions in gallery.rubrics],
        cards=gallery.cards(progress),
    )
    write_atomically(out, b"".join(part.encode(errors="replace") for part in parts))


def _existing_run(suite: Suite, name: str) -> RunResults:
    project, run = suite.project, load_results(suite, name)
    if not run.results and not project.generation_folder(run.name).is_dir():
        raise InputError(
            f"There is no run named {name!r}. "
            f"Folders in {project.generations_root}: {', '.join(project.generation_names()) or 'none'}."
        )
    return run


def _describe(project: Project, run: RunResults, cases: Sequence[Case], colour: str) -> dict[str, object]:
    setups = [result.setup for result in run.results if result.setup]
    unjudged = (setup_of(record_of(project.find_generation(run.name, case))) for case in cases)
    totals = Totals.of(run.results)
    return {
        "label": run.label,
        "colour": colour,
        "mean": totals.mean,
        "coverage": totals.coverage() if run.results else None,
        "setup": describe(setups or unjudged, whole_paths=False),
        "judges": judges_of(run.results),
        "prompts": prompts_of(run.results),
    }


def _describe_rubric(suite: Suite, questions: Sequence[Question]) -> list[dict[str, object]]:
    return [
        {"letter": key, "name": suite.dimension_names.get(key, ""), "checkpoints": list(map(vars, group))}
        for key, group in groupby(questions, lambda question: question.dimension)
    ]
