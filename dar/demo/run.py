"""The demo from start to end, on the code that generates and reports a real benchmark."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from dar.config import Config
from dar.demo import MINIATURE, SETTINGS
from dar.demo.check import Verdict, check, tally
from dar.demo.folder import demo_folder
from dar.demo.project import demo_project, write_cases
from dar.demo.scenes import Scene, random_scenes
from dar.errors import DARError, bullets
from dar.images import open_picture
from dar.micon.cases import CaseKey, read_cases
from dar.micon.project import Project
from dar.run.recipe import Recipe

if TYPE_CHECKING:
    from dar.run.benchmark import Progress

# On the CPU, where so small a model is quick, and in float32 whether or not the machine has a GPU.
RECIPES = {
    "dar-off": Recipe(str(MINIATURE), None, SETTINGS, device="cpu"),
    "dar-on": Recipe(str(MINIATURE), Config(), SETTINGS, device="cpu", trace=True),
}
CAVEAT = (
    "This shows the mechanism, not the paper's gain: DAR may well hurt a toy model, "
    "and a toy says nothing about OmniGen2 or BAGEL."
)
_INTRODUCTION = "A miniature model made these pictures, and a pixel comparison checked them in place of a judge."
_CASES = 24


@dataclass(frozen=True)
class Outcome:
    verdicts: dict[str, dict[CaseKey, Verdict]]
    report: Path

    def tallies(self) -> list[str]:
        return [f"{name}: {tally(verdicts.values())}" for name, verdicts in self.verdicts.items()]


def run_demo(
    folder: Path,
    progress: Callable[[str], AbstractContextManager["Progress"]] = lambda name: nullcontext(lambda *counts: None),
) -> Outcome:
    """Writes a project of held-out scenes in `folder`, with both runs and their report."""
    with demo_folder(folder):
        # Only now, so that a wrong folder fails before the seconds that importing torch takes.
        from dar.micon.report import write_report
        from dar.run.benchmark import generate_project

        project = demo_project(folder)
        scenes = write_cases(project, islice(random_scenes(seed=0), _CASES))
        for name, recipe in RECIPES.items():
            with _one_thread(), progress(name) as show:
                summary = generate_project(recipe, project, name, progress=show)
            if summary and summary.failed:
                failures = (f"{label}: {why}" for label, why in summary.failed.items())
                raise DARError(f"The demo could not generate {name}:{bullets(failures)}")

        outcome = Outcome({name: _check_run(project, name, scenes) for name in RECIPES}, project.root / "report.html")
        checks = {name: {key: str(verdict) for key, verdict in run.items()} for name, run in outcome.verdicts.items()}
        note = " ".join([_INTRODUCTION, *outcome.tallies(), CAVEAT])
        write_report(project, list(RECIPES), outcome.report, note=note, checks=checks)
    return outcome


@contextmanager
def _one_thread() -> Iterator[None]:
    """The operations are so small that, on a busy machine, threads spend most of the time waiting for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _check_run(project: Project, name: str, scenes: Mapping[CaseKey, Scene]) -> dict[CaseKey, Verdict]:
    cases, _ = read_cases(project)
    return {
        case.key: check(open_picture(project.generation_path(name, case)), scenes[case.key].wanted) for case in cases
    }
