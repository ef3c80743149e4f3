"""What the traces of one case show: heat maps, and each reference's share of the attention."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from dar.errors import DARError
from dar.report.pictures import Json, embedded
from dar.trace import TRACE_SUFFIX, Trace


def case_heat(pictures: Sequence[Path | None], references: Sequence[Image.Image | None]) -> list[Json | str]:
    """For each run's picture: its maps and shares, or why it has none."""
    return [_heat(picture, references) for picture in pictures]


def _heat(picture: Path | None, references: Sequence[Image.Image | None]) -> Json | str:
    if not picture or not (path := picture.with_suffix(TRACE_SUFFIX)).exists():
        return "no trace was saved."
    if not all(references):
        return "a reference cannot be read."
    try:
        overlays = Trace.load(path).overlays([each for each in references if each])
    except DARError as error:
        return str(error)
    return {"views": [{"title": "Attention", "maps": list(map(embedded, overlays))}]}
