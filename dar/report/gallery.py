"""What the page shows of each case: thumbnails, heat maps and verdicts."""

import base64
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from dar.errors import DARError, printable
from dar.evaluation.comparison import picture_changed
from dar.evaluation.results import CaseResult
from dar.evaluation.storage import RunResults
from dar.images import open_thumbnail
from dar.suites import Case, CaseKey, Project
from dar.trace import TRACE_SUFFIX, Trace

_LOSSLESS_UP_TO = 96  # Pixels a side. Such pictures are shown enlarged, where compression would show.
_MANY_PICTURES = 400
_MOST_THREADS = 8

Json = dict[str, Any]


class Gallery:
    def __init__(
        self,
        project: Project,
        runs: Sequence[RunResults],
        cases: Sequence[Case],
        checks: Mapping[str, Mapping[CaseKey, str]],
        page_folder: Path,
    ) -> None:
        self._project, self._runs, self._checks, self._page_folder = project, runs, checks, page_folder
        self._results = [{result.key: result for result in run.results if result.status != "missing"} for run in runs]
        self.cases = [
            case
            for case in cases
            if any(case.key in results for results in self._results)
            or any(project.find_generation(run.name, case) for run in runs)
        ]
        # Each distinct list of questions is in the page once, and cases refer to it by its number.
        distinct = dict.fromkeys(case.questions for case in self.cases)
        self.rubrics = {questions: number for number, questions in enumerate(distinct)}
        # Every picture is in the page, so a large gallery gets smaller ones.
        many = len(self.cases) * len(runs) > _MANY_PICTURES
        self._picture_side, self._reference_side = (288, 144) if many else (576, 288)

    def cards(self, progress: Callable[[int, int], None]) -> Iterator[tuple[Json, Json]]:
        """For each case: the little that sorting and filtering need, and the rest, which is read only when shown."""
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:  # Pillow decodes without the GIL.
            for finished, card in enumerate(pool.map(self._card, self.cases), 1):
                progress(finished, len(self.cases))
                yield card

    def _card(self, case: Case) -> tuple[Json, Json]:
        references = [self._thumbnail(path, self._reference_side) for path in case.references]
        thumbnails = [thumbnail for thumbnail, _ in references if thumbnail]
        summaries, details = [], []
        for run, results in zip(self._runs, self._results, strict=True):
            result, path = results.get(case.key), self._project.find_generation(run.name, case)
            thumbnail, picture = self._thumbnail(path, self._picture_side) if path else (None, {"error": "No picture"})
            heat, notes = _heat(path, thumbnails) if path and len(thumbnails) == len(references) else ([], [])
            if result and result.asked_otherwise(case):
                notes.append("The questions changed after this picture was judged. Evaluate again.")
                result = result.model_copy(update={"verdict": None})
            if result and picture_changed(self._project, run.name, result):
                notes.append("This picture changed after it was judged. Evaluate again.")
            summaries.append({"score": result.overall if result else None, "faults": _faults(case, result, thumbnail)})
            details.append(
                {
                    "picture": picture,
                    "heat": heat,
                    "notes": notes,
                    "check": self._checks.get(run.name, {}).get(case.key),
                    "result": result and result.model_dump(include={"error", "dimensions", "verdict", "candidate"}),
                }
            )
        return (
            {"task": case.task, "id": case.id, "prompt": case.prompt.strip(), "runs": summaries},
            {"rubric": self.rubrics[case.questions], "references": [shown for _, shown in references], "runs": details},
        )

    def _thumbnail(self, path: Path, side: int) -> tuple[Image.Image | None, Json]:
        try:
            image, shrunk = open_thumbnail(path, side)
        except DARError as error:
            return None, {"error": str(error).replace(printable(str(path)), printable(path.name))}
        return image, _embedded(image) | (self._link(path) if shrunk else {})

    def _link(self, path: Path) -> Json:
        try:
            return {"file": quote(os.fsencode(Path(os.path.relpath(path, self._page_folder)).as_posix()))}
        except ValueError:  # On another drive.
            return {"file": path.as_uri()}


def _heat(picture: Path, references: list[Image.Image]) -> tuple[list[Json], list[str]]:
    """The heat maps of the trace beside `picture`, or a note on why there are none."""
    path = picture.with_suffix(TRACE_SUFFIX)
    if not path.exists():
        return [], []
    try:
        return [_embedded(overlay) for overlay in Trace.load(path).overlays(references)], []
    except DARError as error:
        return [], [f"No heat maps: {error}"]


def _embedded(image: Image.Image) -> Json:
    buffer = io.BytesIO()
    tiny = max(image.size) <= _LOSSLESS_UP_TO
    image.save(buffer, "WEBP", lossless=tiny, quality=65, method=2)
    return {"src": f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}", "tiny": tiny}


def _faults(case: Case, result: CaseResult | None, picture: Image.Image | None) -> list[str]:
    """The values of the page's failure filter that this picture matches."""
    faults = [] if picture else ["picture"]
    if result and result.verdict:
        missed = [each for each in case.questions if not result.verdict.passes.get(each.id, True)]
        return faults + ["any"] * bool(missed) + ["hard"] * any(each.hard_id for each in missed)
    return faults + ["judging"] * bool(result and result.error)
