"""`dar inspect`"""

import os
from pathlib import Path
from typing import Annotated

from dar.cli.flags import DryRun, flag, with_flag_groups
from dar.cli.generate import print_cost, print_dry_run
from dar.cli.printing import warn
from dar.errors import InputError, printable
from dar.generation.options import LoadOptions, RunOptions


@with_flag_groups
def inspect(
    *,
    prompt: Annotated[str, flag("What to make.")],
    ref: Annotated[list[Path], flag("A reference. Repeat it, in order.")],
    out: Annotated[Path, flag("The sheet to write, a PNG.")] = Path("sheet.png"),
    overwrite: Annotated[bool, flag("Replace a file that is at --out.", "--overwrite")] = False,
    dry_run: DryRun = False,
    run: RunOptions,
    load: LoadOptions,
) -> None:
    """Make one picture with DAR off and on, and write a sheet that shows both and where the attention went."""
    if out.suffix.lower() != ".png" or os.path.isdir(out):  # noqa: PTH112 - Path's raises on a name that is too long
        raise InputError(f"--out must name a .png file, not {out}.")
    if os.path.lexists(out) and not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or replace it with --overwrite.")
    if run.outside and not run.masks:
        warn("There is no --mask, so --outside does nothing.")

    from dar.generation.inspection import inspect_picture, plan_inspection
    from dar.generation.model import LoadedModel
    from dar.generation.sheet import write_sheet
    from dar.trace import TRACE_SUFFIX

    model = LoadedModel(load)
    plan = plan_inspection(model, run, prompt, ref, out)
    if dry_run:
        print_dry_run(model, plan)
        return
    inspection = inspect_picture(model, plan)
    if run.trace:
        inspection.trace.save(out.with_suffix(TRACE_SUFFIX))
    else:
        out.with_suffix(TRACE_SUFFIX).unlink(missing_ok=True)  # It would describe an earlier sheet.
    write_sheet(inspection, out)
    print(inspection.trace, printable(f"Wrote {out}"), sep="\n")
    print_cost(inspection.cost)
