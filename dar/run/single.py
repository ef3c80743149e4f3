"""Generating one picture."""

from collections.abc import Sequence
from pathlib import Path

from dar.errors import InputError, bullets
from dar.files import require_writable
from dar.images import open_picture
from dar.run.jobs import Job, inputs_of, run_jobs
from dar.run.painter import Painter
from dar.run.recipe import Recipe
from dar.run.records import differences, is_cut_off, read_record
from dar.run.team import process_count


def generate_picture(recipe: Recipe, prompt: str, references: Sequence[Path], out: Path, overwrite: bool) -> str | None:
    """Writes `out`, or returns why generating failed."""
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
    if out.exists() and not overwrite and not is_cut_off(out):
        record = read_record(out)
        if record is None or any(differences(record, painter.identity() | inputs_of(job, pictures))):
            raise InputError(f"{out} holds another picture. Choose another --out, or replace it with --overwrite.")
    require_writable(out.parent)

    outcomes: list[str | None] = []
    painter.open()
    painter.show_steps()
    run_jobs(painter, iter([job]), lambda _, why: outcomes.append(why))
    return outcomes[0]
