"""What the page shows of each case: thumbnails, heat maps and verdicts."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from dar.errors import DARError, printable
from dar.evaluation.comparison import picture_changed
from dar.evaluation.results import CaseResult
from dar.evaluation.storage import RunResults
from dar.images import open_thumbnail
from dar.masks import read_mask
from dar.report.heat import case_heat
from dar.report.paths import Paths
from dar.report.pictures import Json, embedded
from dar.suites import Case, Project

# Every picture is in the page, so a large gallery gets smaller ones. By the most generated pictures: their longer
# side in pixels, and that of references and heat maps.
_SIDES = {100: (1024, 512), 400: (576, 288), 2500: (384, 192)}
_SMALLEST_SIDES = (224, 112)
_MOST_THREADS = 8
_SHOWN_OF_A_RESULT: Json = {"dimensions": True, "candidate": True, "verdict": {"rationale", "flags"}}


class Gallery:
    def __init__(self, project: Project, runs: Sequence[RunResults], cases: Sequence[Case], paths: Paths) -> None:
        self._project, self._runs, self._paths = project, runs, paths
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
        fitting = (sides for most, sides in _SIDES.items() if len(self.cases) * len(runs) <= most)
        self._picture_side, self._reference_side = next(fitting, _SMALLEST_SIDES)

    def cards(self, progress: Callable[[int, int], None]) -> Iterator[tuple[Json, Json]]:
        """For each case: the little that sorting and filtering need, and the rest, which is read only when shown."""
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:  # Pillow decodes without the GIL.
            for finished, card in enumerate(pool.map(self._card, self.cases), 1):
                progress(finished, len(self.cases))
                yield card

    def _card(self, case: Case) -> tuple[Json, Json]:
        references = [self._thumbnail(path, self._reference_side) for path in case.references]
        files = [self._project.find_generation(run.name, case) for run in self._runs]
        heats, outlines = case_heat(files, [thumbnail for thumbnail, _ in references])
        summaries, details = [], []
        for run, results, file, heat in zip(self._runs, self._results, files, heats, strict=True):
            thumbnail, picture = self._thumbnail(file, self._picture_side) if file else (None, {"error": "No picture"})
            result, problems = self._checked(run, case, results.get(case.key))
            summaries.append(_summary(case, result, thumbnail))
            details.append(
                {
                    "picture": picture,
                    "heat": self._paths.shorten(heat) if isinstance(heat, str) else heat,
                    "problems": problems,
                    "result": result and result.model_dump(include=_SHOWN_OF_A_RESULT),
                }
            )
        return (
            {"task": case.task, "id": case.id, "prompt": case.prompt.strip(), "runs": summaries},
            {
                "goal": _goal(case),
                "rubric": self.rubrics[case.questions],
                "references": [shown for _, shown in references],
                "outlines": outlines,
                "strength": case.strength,
                "masks": [path and self._mask(path) for path in case.masks or ()],
                "runs": details,
            },
        )

    def _checked(self, run: RunResults, case: Case, result: CaseResult | None) -> tuple[CaseResult | None, list[str]]:
        """The result without any answers to other questions than the case's, and what is wrong with it."""
        if not result:
            return None, []
        problems = [self._paths.shorten(result.error)] if result.error else []
        if result.asked_otherwise(case):
            problems.append("The questions changed after this picture was judged. Evaluate again.")
            result = result.model_copy(update={"verdict": None})
        if picture_changed(self._project, run.name, result):
            problems.append("This picture changed after it was judged. Evaluate again.")
        return result, problems

    def _thumbnail(self, path: Path, side: int) -> tuple[Image.Image | None, Json]:
        try:
            image, shrunk = open_thumbnail(path, side)
        except DARError as error:
            return None, _unreadable(path, error)
        return image, embedded(image) | {"file": self._paths.link(path) if shrunk else None}

    def _mask(self, path: Path) -> Json:
        """As steering reads it, which for a transparent picture or a label map is not how it looks."""
        try:
            mask = Image.fromarray(255 * read_mask(path)).convert("L")
        except DARError as error:
            return _unreadable(path, error)
        mask.thumbnail((self._reference_side, self._reference_side))
        return embedded(mask)


def _unreadable(path: Path, error: DARError) -> Json:
    return {"error": str(error).replace(printable(str(path)), printable(path.name))}


def _goal(case: Case) -> str:
    """MICON-Bench's, or that in a table's column of this name."""
    own = (str(text or "") for heading, text in case.extra.items() if heading.strip().casefold() == "goal")
    return next(own, getattr(case, "goal", "")).strip()


def _summary(case: Case, result: CaseResult | None, picture: Image.Image | None) -> Json:
    """`answers` has a sign for each question: 1, 0, or - for none. `faults` are the values of the filter that match."""
    passes = result.verdict.passes if result and result.verdict else {}
    missed = [each for each in case.questions if not passes.get(each.id, True)]
    faults = {
        "failed": missed,
        "hard": any(each.hard_id for each in missed),
        "error": result and result.error,
        "unjudged": picture and not result,
        "missing": not picture,
    }
    return {
        "score": result.overall if result else None,
        "answers": "".join(str(int(passes[each.id])) if each.id in passes else "-" for each in case.questions),
        "faults": [name for name, found in faults.items() if found],
    }
