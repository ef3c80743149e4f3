"""Runs side by side on the cases they share, and whether their difference is more than noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dar.errors import InputError
from dar.evaluation.confounds import confounds
from dar.evaluation.results import CaseResult, Totals, by_task, judges_of, prompts_of
from dar.evaluation.storage import RunResults
from dar.suites.base import CaseKey, Suite, mean
from dar.suites.project import Project
from dar.text import counted

_RESAMPLES = 10_000
_DRAWS_AT_ONCE = 1_000_000
FEW_CASES = 20


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # 95 %; one case has none.

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and (self.interval[0] > 0 or self.interval[1] < 0)


@dataclass(frozen=True)
class Column:
    """A task, or the average by case. The lists are empty where the runs share no case."""

    key: str
    title: str
    cases: int
    means: list[float]  # One for each run.
    differences: list[Difference]  # Each later run minus the first.

    @property
    def few_cases(self) -> bool:
        """A bootstrap interval from so few is too narrow."""
        return self.cases < FEW_CASES


@dataclass(frozen=True)
class Comparison:
    labels: list[str]
    columns: list[Column]  # The tasks, then the average.
    warnings: list[str]
    confounds: dict[str, str]  # By a later run's label: what differs from the first besides DAR's options.

    def conclusions(self) -> list[str]:
        average, sentences = self.columns[-1], []
        for label, difference in zip(self.labels[1:], average.differences, strict=True):
            if average.few_cases:
                reading = "That is too few to tell a difference from noise."
            elif difference.excludes_zero:
                reading = "The 95 % interval excludes 0, so the difference is more than noise from the choice of cases."
            else:
                reading = "The 95 % interval includes 0, so the difference may be noise."
            if label in self.confounds:
                reading += " It cannot be put down to DAR, since the runs differ in more than its options."
            sentences.append(
                f"{label} scores {difference.mean:+.2f} against {self.labels[0]} "
                f"over {counted(average.cases, 'case')}. {reading}"
            )
        return sentences


def compare_runs(suite: Suite, runs: Sequence[RunResults]) -> Comparison:
    scored, shared = [run.scored() for run in runs], shared_cases(runs)

    def column(key: str, title: str, cases: list[CaseResult]) -> Column:
        scores = [[results[case.key].overall or 0.0 for case in cases] for results in scored] if cases else []
        differences = [paired_difference(scores[0], other) for other in scores[1:]]
        return Column(key, title, len(cases), [mean(run) for run in scores], differences)

    cases = [scored[0][key] for key in shared]
    tasks = by_task(cases)
    columns = [column(task, title, tasks.get(task, [])) for task, title in suite.task_titles.items()]
    found = confounds(suite.project, runs, cases)
    warnings = [*found.values(), *(warning for run in runs for warning in _left_out(run, len(shared)))]
    warnings += stale_warnings(suite, runs)
    warnings += [warning for run in runs[1:] for warning in unlike(runs[0], run, shared).values()]
    return Comparison([run.label for run in runs], [*columns, column("average", "Average", cases)], warnings, found)


def shared_cases(runs: Sequence[RunResults]) -> list[CaseKey]:
    scored = [run.scored() for run in runs]
    if not (shared := [key for key in scored[0] if all(key in results for results in scored)]):
        coverage = "; ".join(f"{run.label}: {Totals.of(run.results).coverage()}" for run in runs)
        raise InputError(f"No case has a score in every run ({coverage}). Evaluate the same tasks for each.")
    return shared


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Difference:
    """Percentile bootstrap over cases. The seed is fixed, so the same scores always give the same interval."""
    gains = np.subtract(second, first)
    if len(gains) < 2:
        return Difference(float(gains.mean()), None)
    generator = np.random.default_rng(0)
    # Few distinct gains occur, and drawing how often each comes up is the same as drawing cases.
    values, counts = np.unique(gains.round(9), return_counts=True)
    step = max(1, _DRAWS_AT_ONCE // len(values))
    means = [
        generator.multinomial(len(gains), counts / len(gains), min(step, _RESAMPLES - done)) @ values / len(gains)
        for done in range(0, _RESAMPLES, step)
    ]
    # Rounded, or gains that cancel would leave an end at 1e-15 and so exclude zero.
    low, high = np.percentile(np.concatenate(means), [2.5, 97.5]).round(9)
    return Difference(float(gains.mean().round(9)) + 0.0, (float(low) + 0.0, float(high) + 0.0))


def picture_changed(project: Project, name: str, result: CaseResult) -> bool:
    path = project.find_generation(name, result)
    return result.picture is not None and path is not None and not result.picture.is_at(path)


def _left_out(run: RunResults, shared: int) -> list[str]:
    totals = Totals.of(run.results)
    if totals.scored == shared and not totals.failed:
        return []
    return [f"{run.label} by itself has a mean of {totals.mean:.2f}: {totals.coverage()}. The table covers {shared}."]


def stale_warnings(suite: Suite, runs: Sequence[RunResults]) -> list[str]:
    """For verdicts on pictures or questions that have changed since."""
    warnings = []
    for run in runs:
        if changed := sum(picture_changed(suite.project, run.name, result) for result in run.results):
            warnings.append(f"{counted(changed, 'picture')} of {run.label} changed after judging. Evaluate it again.")
    if any(result.questions for run in runs for result in run.results):
        cases = {case.key: case for case in suite.read_cases()[0]}
        if stale := {each.key for run in runs for each in run.results if each.asked_otherwise(cases.get(each.key))}:
            warnings.append(
                f"{counted(len(stale), 'case')} got other questions or left the table after judging. The scores are "
                "the old ones: evaluate again."
            )
    return warnings


def unlike(run: RunResults, other_run: RunResults, shared: Sequence[CaseKey]) -> dict[str, str]:
    """Warnings, by kind, where two runs were not judged alike."""
    label, other_label = run.label, other_run.label
    results, others = ([scored[key] for key in shared] for scored in (run.scored(), other_run.scored()))
    requests = [
        (request, other.requests[kind])
        for result, other in zip(results, others, strict=True)
        for kind, request in result.requests.items()
        if kind in other.requests
    ]
    warnings = {
        f"official {number}": f"{name} was judged by the official evaluator, which records neither judge nor prompt. "
        "Make sure that both runs had the same."
        for number, (name, side) in enumerate([(label, results), (other_label, others)])
        if not all(result.requests for result in side)
    }
    if any(one.judge != other.judge for one, other in requests):
        warnings["judges"] = (
            f"The judges differ, so the scores are not comparable. {label}: {', '.join(judges_of(results))}. "
            f"{other_label}: {', '.join(judges_of(others))}."
        )
    if count := sum(one.prompt_sha256 != other.prompt_sha256 for one, other in requests):
        warnings["prompts"] = (
            f"The prompts differ in {counted(count, 'request')}, so the scores are not comparable. "
            f"{label}: {', '.join(prompts_of(results))}. {other_label}: {', '.join(prompts_of(others))}."
        )
    return warnings
