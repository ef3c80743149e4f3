"""The options of every command that reads a MICON-Bench project."""

from pathlib import Path
from typing import Annotated

import typer

Root = Annotated[
    Path | None,
    typer.Option(help="The folder that holds configs/ and data/. Default: PROJECT_ROOT, else the working directory."),
]
AllowOutsideRefs = Annotated[
    bool, typer.Option("--allow-outside-refs", help="Accept reference paths that leave the data root.")
]
