"""Generating one picture."""

import time
from collections.abc import Sequence
from pathlib import Path

from dar.errors import InputError, bullets
from dar.files import require_writable
from dar.images import open_picture
from dar.records import is_damaged, why_outdated
from dar.run.jobs import Job, inputs_of, run_jobs
from dar.run.measuring import Cost
from dar.run.painter import Painter
from dar.run.recipe import Recipe
from dar.run.team import process_count


def plan_picture(
    recipe: Recipe, prompt: str, references: Sequence[Path], out: Path, overwrite: bool
) -> tuple[Painter, Job]:
    """Checks all that can be checked before the model loads."""
    if out.suffix.lower() != ".png" or out.is_dir():
        raise InputError(f"--out must name a .png file, since that is where the record is kept, not {out}.")
    if process_count() > 1:
        raise InputError("One picture takes one process. Run it without the launcher, or give --name for a project.")
    pictures, problems = [], []
    for path in references:
        try:
            pictures.append(open_picture(path))
        except InputError as error:
            problems.append(error)
    if problems:
        raise InputError(f"These references cannot be used:{bullets(problems)}")
    painter, job = Painter(recipe), Job(out.name, prompt, [str(path) for path in references], recipe.seed, str(out))
    painter.source.check([(picture.height, picture.width) for picture in pictures])
    if out.exists() and not overwrite and not is_damaged(out):
        wanted = painter.identity() | inputs_of(job, pictures)
        if why := why_outdated(out, wanted, painter.defaults(), job.references):
            raise InputError(
                f"{out} holds another picture: {why}. Choose another --out, or replace it with --overwrite."
            )
    require_writable(out.parent)
    return painter, job


def generate_picture(painter: Painter, job: Job) -> tuple[str | None, Cost]:
    """Writes the picture. Returns why that failed, if it did, and what it cost."""
    outcomes: list[str | None] = []
    painter.identity()  # Reads the fingerprint, which is no part of a picture's time.
    painter.open()
    painter.show_steps()
    start = time.perf_counter()
    run_jobs(painter, iter([job]), lambda _, why: outcomes.append(why))
    return outcomes[0], Cost.so_far(painter, None if outcomes[0] else time.perf_counter() - start)
