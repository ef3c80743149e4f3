"""`dar evaluate`."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dar.cli.options import AllowOutsideRefs, Root
from dar.cli.printing import print_table, progress_bar, warn
from dar.errors import InputError, bullets, by_cause

if TYPE_CHECKING:
    from dar.micon.evaluation import Evaluation, Outcome

_CAUSES_SHOWN = 20
# What differs between messages with one cause: a leading path, numbers and ids, a quoted reply.
_PARTICULARS = re.compile(r"""^(?:/|\w:).*?\.\w+: |(?<!HTTP )\b\w*\d\w*|: ['"].*""")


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
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Leave out cases that cannot be read, and list them.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Send the judge one request of the largest size, and write nothing.")
    ] = False,
) -> None:
    """Judge and score generated pictures on MICON-Bench. A rerun asks only for what is missing or has changed."""
    from dar.micon.cases import ignored_input, read_cases
    from dar.micon.evaluation import Evaluation
    from dar.micon.judges import DEFAULT_CONCURRENCY, JudgeConfig
    from dar.micon.project import Project
    from dar.micon.rescoring import rescore

    if (every and name is not None) or not (every or dry_run or name is not None):
        raise InputError("Give either the name of a folder of generations or --all.")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError("--timeout must be a number of seconds above 0.")
    project = Project.open(root)
    if from_run is not None:
        if name is None or judge or fresh or dry_run:
            raise InputError(
                "--from-run scores the saved judgments of one name. Leave out --all, --judge, --fresh and --dry-run."
            )
        failures = _show(name, rescore(project, name, from_run, task))
        _warn_by_cause(failures, "Failed")
        raise typer.Exit(1 if failures else 0)

    cases, problems = read_cases(project, task, allow_outside_refs=allow_outside_refs)
    if problems and not (skip_invalid and cases):
        raise InputError(
            f"Nothing was judged. Mend these case files, or pass --skip-invalid:{bullets(by_cause(problems))}"
        )
    config = JudgeConfig(project)
    judges = {each: config.judge_for(each, judge, timeout) for each in dict.fromkeys(case.task for case in cases)}
    for each in set(judges.values()):
        if each.key_variable and not each.key:
            warn(f"Judge {each.identity.name} gets no key. {each.key_advice}")
    if concurrency is None and config.concurrency == 1:
        advice = f"--concurrency {DEFAULT_CONCURRENCY} is many times faster"
        warn(f"{config.file} says `concurrency: 1`, one request at a time. {advice}.", "Hint")

    names = project.generation_names() if name is None else [name]
    if not names and not dry_run:
        raise InputError(f"No folders of generations in {project.generations_root}.")
    evaluation = Evaluation(project, None if dry_run else names, cases, judges, skip_invalid=skip_invalid)
    for problem in by_cause(problems):
        warn(problem, "Skipped")
    for warning in ignored_input(project, cases):
        warn(warning)
    _warn_by_cause({"/".join(key): why for key, why in evaluation.skipped.items()}, "Skipped")
    if not evaluation.cases:
        raise InputError("Nothing was judged: every case is invalid.")
    for warning in evaluation.warnings:
        warn(warning + f" ({len(names)} runs)" * (len(names) > 1))
    if dry_run:
        raise typer.Exit(0 if _probe(evaluation, name) else 1)
    raise typer.Exit(0 if _run_all(evaluation, names, concurrency or config.concurrency, fresh, every) else 1)


def _probe(evaluation: "Evaluation", name: str | None) -> bool:
    """Says whether every judge's reply was readable."""
    from dar.micon.text import printable

    readable = True
    for probe in evaluation.probe(name):
        print(printable(f"Judge: {probe.judge.identity} at {probe.judge.address}"))
        print(printable(f"One request with {probe.pictures} pictures, for {'/'.join(probe.case.key)}."))
        print(
            f"No readable reply. {probe.problem}"
            if probe.problem
            else f"The reply was readable ({probe.seconds:.1f} s)."
        )
        for warning in probe.warnings:
            warn(warning)
        readable &= not probe.problem
    print("Dry run: nothing was written.")
    return readable


def _run_all(evaluation: "Evaluation", names: list[str], concurrency: int, fresh: bool, every: bool) -> bool:
    """Says whether no case failed."""
    unfinished, readable = [], 0
    failures: dict[str, str] = {}
    errors: dict[str, str] = {}
    warnings: dict[str, None] = {}
    stops: list[str] = []
    if fresh:
        evaluation.start_afresh()
    for name in names:
        if stops:
            unfinished.append(name)
            continue
        try:
            with progress_bar(name) as progress:
                outcome = evaluation.run(name, concurrency, progress)
        except KeyboardInterrupt:
            warn("The replies so far are saved. Run it again, without --fresh, to go on.", "Interrupted")
            raise typer.Exit(130) from None
        except InputError as error:
            if not every:
                raise
            errors[name] = str(error)
            unfinished.append(name)
            continue
        failed = _show(name, outcome)
        failures |= {f"{name}: {case}" if every else case: why for case, why in failed.items()}
        unfinished += [name] * bool(failed)
        warnings |= dict.fromkeys(outcome.warnings)
        stops, readable = outcome.stops, readable + outcome.readable
    for warning in warnings:
        warn(warning)
    _warn_by_cause(errors, "Error", "runs")
    _warn_by_cause(failures, "Failed")
    advice = f"Saved replies are kept: run it again{', without --fresh,' * fresh} to go on."
    if fresh and stops and not readable:  # Nothing can mix yet, and a wrong key should not cost the old verdicts.
        evaluation.start_afresh(-1)
        advice = "No new verdict came, so the earlier replies still count: run it again with --fresh."
    for reason in stops:
        warn(f"{reason} {advice}", "Stopped early")
    if every and unfinished:
        warn(", ".join(unfinished), "Not fully scored")
    return not unfinished


def _warn_by_cause(problems: dict[str, str], heading: str, noun: str = "cases") -> None:
    """One line for each cause, with its first example."""
    causes: dict[str, list[str]] = {}
    for label, problem in problems.items():
        causes.setdefault(_PARTICULARS.sub("", problem.replace(f"/{label}/", "")), []).append(label)
    for first, *others in list(causes.values())[:_CAUSES_SHOWN]:
        who = f"{len(others) + 1} {noun}, such as {first}" if others else first
        warn(f"{who}: {problems[first]}", heading)
    if len(causes) > _CAUSES_SHOWN:
        warn(f"{len(causes) - _CAUSES_SHOWN} more causes. The text report lists every failed case.", heading)


def _show(name: str, outcome: "Outcome") -> dict[str, str]:
    """Prints the scores, and returns why each failed case did."""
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
    return {"/".join(result.key): result.error for result in results if result.error}
