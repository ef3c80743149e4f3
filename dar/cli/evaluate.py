"""`dar evaluate`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dar.cli.options import AllowOutsideRefs, Root
from dar.cli.printing import print_table, progress_bar, warn
from dar.errors import InputError, bullets

if TYPE_CHECKING:
    from dar.micon.evaluation import Evaluation, Outcome

_FAILURES_SHOWN = 20


def evaluate(
    name: Annotated[str | None, typer.Argument(help="A folder under the generations root.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Evaluate every folder under the generations root.")] = False,
    root: Root = None,
    task: Annotated[list[str] | None, typer.Option(help="A task to judge; repeat for several. Default: all.")] = None,
    judge: Annotated[str | None, typer.Option(help="A judge in judge_models.yaml. Default: its routing.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, help="Requests at once. Default: the config's, else 16.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds a try. Default: the config's, else 600.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Ask again even where a reply is saved.")] = False,
    from_run: Annotated[
        Path | None, typer.Option(help="Score this run folder, such as an official one, and ask no judge.")
    ] = None,
    allow_outside_refs: AllowOutsideRefs = False,
) -> None:
    """Judge and score generated pictures on MICON-Bench. A rerun asks only for what is missing or has changed."""
    from dar.micon.cases import read_cases
    from dar.micon.evaluation import Evaluation
    from dar.micon.judges import DEFAULT_CONCURRENCY, JudgeConfig
    from dar.micon.project import Project
    from dar.micon.rescoring import rescore

    if every == (name is not None):
        raise InputError("Give either the name of a folder of generations or --all.")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError("--timeout must be a number of seconds above 0.")
    project = Project.open(root)
    if from_run is not None:
        if name is None or judge or fresh:
            raise InputError("--from-run scores the saved judgments of one name. Leave out --all, --judge and --fresh.")
        raise typer.Exit(0 if _show(name, rescore(project, name, from_run, task)) else 1)

    cases, problems = read_cases(project, task, allow_outside_refs=allow_outside_refs)
    if problems:
        raise InputError(f"Nothing was judged. Mend these case files, or move them away:{bullets(problems)}")
    config = JudgeConfig(project)
    judges = {each: config.judge_for(each, judge, timeout) for each in dict.fromkeys(case.task for case in cases)}
    for each in set(judges.values()):
        if each.key_variable and not each.key:
            warn(f"Judge {each.identity.name} gets no key. {each.key_advice}")
    if concurrency is None and config.concurrency == 1:
        advice = f"--concurrency {DEFAULT_CONCURRENCY} is many times faster"
        warn(f"{config.file} says `concurrency: 1`, one request at a time. {advice}.", "Hint")

    names = project.generation_names() if name is None else [name]
    if not names:
        raise InputError(f"No folders of generations in {project.generations_root}.")
    unfinished = []
    for index, current in enumerate(names):
        try:
            evaluation = Evaluation(project, current, cases, judges)
            outcome = _run(current, evaluation, concurrency or config.concurrency, fresh)
        except InputError as error:
            if not every:
                raise
            warn(f"{current}: {error}", "Error")
            unfinished.append(current)
            continue
        if not _show(current, outcome):
            unfinished.append(current)
        if outcome.stops:
            unfinished += names[index + 1 :]
            break
    if every and unfinished:
        warn(", ".join(unfinished), "Not fully scored")
    raise typer.Exit(1 if unfinished else 0)


def _run(name: str, evaluation: "Evaluation", concurrency: int, fresh: bool) -> "Outcome":
    for warning in evaluation.warnings:
        warn(warning)
    try:
        with progress_bar(name) as progress:
            return evaluation.run(concurrency, fresh=fresh, progress=progress)
    except KeyboardInterrupt:
        warn("The replies so far are saved. Run it again, without --fresh, to go on.", "Interrupted")
        raise typer.Exit(130) from None


def _show(name: str, outcome: "Outcome") -> bool:
    """Prints the scores, and says whether no case failed."""
    from dar.micon.results import Totals, in_benchmark_order, official_mean, totals_by_task
    from dar.micon.text import counted

    def number(score: float | None) -> str:
        return "-" if score is None else f"{score:.2f}"

    results = in_benchmark_order(outcome.results)
    total = Totals.of(results)
    rows = [[name, "Score", "Scored", *["Failed", "Failed as 0"] * bool(total.failed)]]
    for title, totals in [*totals_by_task(results).items(), ("Average by case", total)]:
        failures = [str(totals.failed), number(totals.mean_with_failed_as_zero)] * bool(total.failed)
        rows.append([title, number(totals.mean), f"{totals.scored}/{totals.expected}", *failures])
    print_table(rows)
    print(f"{total.coverage()}. {counted(outcome.sent, 'request')} sent, {outcome.reused} answered from saved replies.")
    if total.failed and (official := official_mean(results)):
        figure = f"{official[0]:.2f} over {counted(official[1], 'case')}"
        print(f"By the official evaluator's own reading, which gives some failed cases a score: {figure}.")
    print(f"Results: {outcome.folder}")
    failed = [result for result in results if result.status == "failed"]
    for result in failed[:_FAILURES_SHOWN]:
        warn(f"{result.task}/{result.id}: {result.error}", "Failed")
    if len(failed) > _FAILURES_SHOWN:
        warn(f"{len(failed) - _FAILURES_SHOWN} more, listed in reports/{name}_report.txt.", "Failed")
    for reason in outcome.stops:
        warn(f"{reason} Saved replies are kept: run it again to go on.", "Stopped early")
    return not failed
