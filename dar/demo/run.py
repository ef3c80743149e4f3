"""The demo from start to end, on the code that generates and reports a real benchmark."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dar.config import Config
from dar.demo import MINIATURE, SETTINGS
from dar.demo.check import PixelCheck, check, tally
from dar.demo.folder import demo_folder
from dar.demo.project import demo_project, write_cases
from dar.demo.scenes import Scene, random_scenes
from dar.errors import DARError, bullets, by_cause
from dar.generation.options import LoadOptions, RunOptions, Selection
from dar.images import open_picture
from dar.suites import CaseKey, Suite
from dar.suites.micon import MiconBench

RUNS = {"dar-off": RunOptions(None, SETTINGS), "dar-on": RunOptions(Config(), SETTINGS, trace=True)}
CAVEAT = (
    "This shows the mechanism, not the paper's gain: DAR may well hurt a toy model, "
    "and a toy says nothing about OmniGen2 or BAGEL."
)
_INTRODUCTION = "A miniature model made these pictures, and a pixel comparison checked them in place of a judge."
_CASES = 24


@dataclass(frozen=True)
class DemoResult:
    checks: dict[str, dict[CaseKey, PixelCheck]]
    report: Path

    def tallies(self) -> list[str]:
        return [f"{name}: {tally(checks.values())}" for name, checks in self.checks.items()]


def run_demo(
    folder: Path,
    progress: Callable[[str], AbstractContextManager[Callable[[int, int], None]]],
) -> DemoResult:
    """Writes a project of held-out scenes in `folder`, with both runs and their report."""
    with demo_folder(folder):
        # Only now, so that a wrong folder fails before the seconds that importing torch takes.
        from dar.generation.model import LoadedModel
        from dar.generation.runner import generate_runs
        from dar.report import write_report

        suite = MiconBench(demo_project(folder))
        scenes = write_cases(suite.project, islice(random_scenes(seed=0), _CASES))
        # On the CPU, where so small a model is quick, and in float32 whether or not the machine has a GPU.
        model = LoadedModel(LoadOptions(str(MINIATURE), device="cpu"))
        with _one_thread(), progress("pictures") as show:
            summary = generate_runs(model, suite, RUNS, Selection(), show)
        if summary and summary.failed:
            raise DARError(f"The demo could not generate:{bullets(by_cause(summary.failed.items()))}")

        checks = {name: _check_run(suite, name, scenes) for name in RUNS}
        result = DemoResult(checks, suite.project.root / "report.html")
        captions = {name: {key: str(one) for key, one in run.items()} for name, run in checks.items()}
        note = " ".join([_INTRODUCTION, *result.tallies(), CAVEAT])
        write_report(suite, list(RUNS), result.report, note=note, checks=captions)
    return result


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


def _check_run(suite: Suite, name: str, scenes: Mapping[CaseKey, Scene]) -> dict[CaseKey, PixelCheck]:
    pictures = {case.key: suite.project.generation_path(name, case) for case in suite.read_cases()[0]}
    return {key: check(open_picture(path), scenes[key].wanted) for key, path in pictures.items()}
