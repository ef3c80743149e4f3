"""Warnings about input that is valid, but will not do what it seems to say."""

from collections.abc import Iterator, Sequence

from dar.generation.options import RunOptions, Runs, Selection
from dar.suites import Case, Suite
from dar.suites.sweeps import Sweep
from dar.text import counted


def doubts(suite: Suite, runs: Runs, selection: Selection, sweep: Sweep | None) -> list[str]:
    cases = suite.read_cases(selection.tasks)[0]
    found = [*suite.warnings(cases), *_overridden(cases, list(runs.values()))]
    steerable: list[Case | RunOptions] = [*cases, *runs.values()]
    masked = any(each.masks for each in steerable)
    if not masked and any(run.outside for run in runs.values()):
        found.append("There is no mask, so outside does nothing.")
    if not sweep:
        return found
    earlier = Sweep.find(suite.project, sweep.name)
    if dropped := [run.name for run in (earlier.runs if earlier else ()) if run.name not in runs]:
        found.append(
            f"The sweep {sweep.name} had {counted(len(dropped), 'run')} that this one lacks, such as {dropped[0]}. "
            "Their pictures stay, and their values bring them back into its table."
        )
    return found


def _overridden(cases: Sequence[Case], runs: Sequence[RunOptions]) -> Iterator[str]:
    given = {name for run in runs for name in ("strength", "masks") if getattr(run, name)}
    given |= {name for run in runs for name in ("height", "width") if name in run.settings}
    for name in sorted(given):
        if count := sum(bool(getattr(case, name)) for case in cases):
            yield f"The table gives {name} for {counted(count, 'case')}, and that comes before the run's {name}."
