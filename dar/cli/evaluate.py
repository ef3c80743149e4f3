"""`dar evaluate`."""

import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dar.cli.options import AllowOutsideRefs, Root
from dar.cli.printing import print_table, progress_bar, warn
from dar.errors import InputError, printable
from dar.text import by_similar_cause, counted

if TYPE_CHECKING:
    from dar.evaluation.judging import Evaluation
    from dar.evaluation.storage import RunResults

_CAUSES_SHOWN = 20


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
        Path | None, typer.Option(help="Score this results folder, such as an official one, and ask no judge.")
    ] = None,
    allow_outside_refs: AllowOutsideRefs = False,
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Leave out cases that cannot be read, and list them.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Send the judge one request of the largest size, and write nothing.")
    ] = False,
) -> None:
    """Judge and score generated pictures on MICON-Bench. A rerun asks only for what is missing or has changed."""
    from dar.evaluation.judging import Evaluation
    from dar.evaluation.storage import rescore
    from dar.judge.config import DEFAULT_CONCURRENCY, JudgeConfig
    from dar.suites import open_suite

    if (every and name is not None) or not (every or dry_run or name is not None):
        raise InputError("Give either the name of a folder of generations or --all.")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError("--timeout must be a number of seconds above 0.")
    suite = open_suite(root, None, allow_outside_refs)
    if from_run is not None:
        if name is None or judge or fresh or dry_run:
            raise InputError(
                "--from-run scores one name's saved judgments. Leave out --all, --judge, --fresh, --dry-run."
            )
        failures = _show(rescore(suite, name, from_run, task), sent=0, reused=0)
        _warn_of_failures(failures)
        raise typer.Exit(1 if failures else 0)

    names = [] if dry_run else suite.project.generation_names() if name is None else [name]
    if not names and not dry_run:
        raise InputError(f"No folders of generations in {suite.project.generations_root}.")
    config = JudgeConfig(suite.project.judge_config(), suite.tasks)
    evaluation = Evaluation(suite, names, partial(config.judge_for, name=judge, timeout=timeout), task, skip_invalid)
    for problem in evaluation.skipped:
        warn(problem, "Skipped")
    for warning in evaluation.warnings:
        warn(warning + f" ({len(names)} runs)" * (len(names) > 1))
    if concurrency is None and config.concurrency == 1:
        advice = f"--concurrency {DEFAULT_CONCURRENCY} is many times faster"
        warn(f"{config.file} says `concurrency: 1`, one request at a time. {advice}.", "Hint")
    done = _probe(evaluation, name) if dry_run else _run(evaluation, concurrency or config.concurrency, fresh, every)
    for client in evaluation.clients.values():
        for warning in client.warnings:
            warn(warning)
    raise typer.Exit(0 if done else 1)


def _probe(evaluation: "Evaluation", name: str | None) -> bool:
    """Says whether every judge's reply was readable."""
    for judge, client in evaluation.clients.items():
        print(printable(f"Judge: {judge.identity} at {judge.address}"), flush=True)
        client.judge, start = replace(judge, retries=0), time.monotonic()
        case, problem = evaluation.probe(client, name)
        print(printable(f"One request with {counted(len(case.references) + 1, 'picture')}, for {case.task}/{case.id}."))
        seconds = time.monotonic() - start
        print(f"No readable reply. {problem}" if problem else f"The reply was readable ({seconds:.1f} s).")
    print("Dry run: nothing was written.")
    return all(client.readable for client in evaluation.clients.values())


def _run(evaluation: "Evaluation", concurrency: int, fresh: bool, every: bool) -> bool:
    """Says whether every run was judged and no case failed."""
    clients, unfinished = evaluation.clients.values(), list(evaluation.names)
    errors, failures = {}, {}
    if fresh:
        evaluation.start_afresh()
    for name in evaluation.names:
        try:
            with progress_bar(name) as progress:
                run = evaluation.run(name, concurrency, progress)
        except KeyboardInterrupt:
            warn("The replies so far are saved. Run it again, without --fresh, to go on.", "Interrupted")
            raise typer.Exit(130) from None
        except InputError as error:
            if not every:
                raise
            errors[name] = str(error)
            continue
        failed = _show(run, sum(each.sent for each in clients), sum(each.reused for each in clients))
        failures |= {f"{name}/{case}" if every else case: why for case, why in failed.items()}
        if not failed:
            unfinished.remove(name)
        if evaluation.stops:
            break
    for line in by_similar_cause(errors, "run"):
        warn(line, "Error")
    _warn_of_failures(failures)
    advice = f"Saved replies are kept: run it again{', without --fresh,' * fresh} to go on."
    if fresh and evaluation.undo_idle_fresh():
        advice = "No new verdict came, so the earlier replies still count: run it again with --fresh."
    for reason in evaluation.stops:
        warn(f"{reason} {advice}", "Stopped early")
    if every and unfinished:
        warn(", ".join(unfinished), "Not fully scored")
    return not unfinished


def _warn_of_failures(failures: dict[str, str]) -> None:
    lines = by_similar_cause(failures)
    for line in lines[:_CAUSES_SHOWN]:
        warn(line, "Failed")
    if len(lines) > _CAUSES_SHOWN:
        warn(f"{len(lines) - _CAUSES_SHOWN} more causes. The text report lists every failed case.", "Failed")


def _show(run: "RunResults", sent: int, reused: int) -> dict[str, str]:
    """Prints the scores, and returns why each failed case did."""
    from dar.evaluation.results import Totals, by_task

    def number(score: float | None) -> str:
        return "-" if score is None else f"{score:.2f}"

    total = Totals.of(run.results)
    rows = [[run.name, "Score", "Scored", *["Failed", "Failed as 0"] * bool(total.failed)]]
    for title, results in [*by_task(run.results).items(), ("Average by case", run.results)]:
        totals = Totals.of(results)
        failures = [str(totals.failed), number(totals.mean_with_failed_as_zero)] * bool(total.failed)
        rows.append([title, number(totals.mean), f"{totals.scored}/{totals.expected}", *failures])
    print_table(rows)
    print(f"{total.coverage()}. {counted(sent, 'request')} sent, {reused} answered from saved replies.")
    scores = [each.official_overall for each in run.results if each.official_overall is not None]
    if total.failed and scores:
        figure = f"{sum(scores) / len(scores):.2f} over {counted(len(scores), 'case')}"
        print(f"By the official evaluator's own reading, which gives some failed cases a score: {figure}.")
    print(printable(f"Results: {run.folders[0]}"))
    return {f"{result.task}/{result.id}": result.error for result in run.results if result.error}
