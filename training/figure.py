"""Draws the README's picture from a folder that `dar demo` wrote: `python -m training.figure`."""

from pathlib import Path

import typer
from matplotlib.figure import Figure
from PIL import Image

from dar.demo.project import demo_project
from dar.demo.run import RUNS
from dar.images import open_picture
from dar.suites import Case, Project
from dar.suites.micon import MiconBench
from dar.trace import TRACE_SUFFIX, Trace

_COLUMNS = ("Image 1", "Image 2", "DAR off", "DAR on", "Attention on 1", "Attention on 2")
_ROWS = 3


def figure(demo: Path = Path("dar-demo"), out: Path = Path("docs/demo.png")) -> None:
    """Draw the demo's first cases that differ in their prompts, whatever their outcome."""
    project = demo_project(demo)
    by_prompt: dict[str, Case] = {}
    for case in sorted(MiconBench(project).read_cases()[0], key=lambda case: case.id):
        by_prompt.setdefault(case.prompt, case)
    cases = list(by_prompt.values())[:_ROWS]
    canvas = Figure(figsize=(8.4, 1.7 * _ROWS + 0.25), dpi=100, layout="constrained")
    heading, *rows = canvas.subfigures(1 + _ROWS, height_ratios=[0.25] + [1.7] * _ROWS, squeeze=False).flat
    for column, label in enumerate(_COLUMNS):
        heading.text((column + 0.5) / len(_COLUMNS), 0.4, label, ha="center", va="center", weight="bold")
    for row, case in zip(rows, cases, strict=True):
        row.suptitle(f"“{case.prompt}”", x=0.006, ha="left", fontsize=10)
        for axes, picture in zip(row.subplots(1, len(_COLUMNS)), _pictures(project, case), strict=True):
            axes.imshow(picture, interpolation="lanczos")
            axes.set_axis_off()
    canvas.savefig(out, metadata={"Software": None}, pil_kwargs={"optimize": True})


def _pictures(project: Project, case: Case) -> list[Image.Image]:
    references = [open_picture(path) for path in case.references]
    off, on = (project.generation_path(name, case) for name in RUNS)
    heat = Trace.load(on.with_suffix(TRACE_SUFFIX)).overlays(references)
    return [*references, open_picture(off), open_picture(on), *heat]


if __name__ == "__main__":
    typer.run(figure)
