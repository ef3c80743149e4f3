"""What an evaluation found. These models are the format of `<name>_summary.json`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pydantic

from dar.errors import InputError
from dar.micon.cases import STORY, TASKS, CaseKey
from dar.micon.judges import JudgeIdentity
from dar.micon.prompts import PromptSource
from dar.micon.requests import Kind, file_digest
from dar.micon.rubric import DIMENSIONS, RUBRICS
from dar.micon.scoring import dimension_scores, mean, overall_score
from dar.micon.text import counted, printable
from dar.micon.verdicts import CandidateVerdict, Verdict

VERSION = 1


class Provenance(pydantic.BaseModel):
    judge: JudgeIdentity
    prompt_source: PromptSource
    prompt_sha256: str
    replies: str  # The file with the prompt and the raw replies, from the run folder's parent.


class JudgedPicture(pydantic.BaseModel):
    sha256: str
    size: int
    modified_ns: int

    def is_at(self, path: Path) -> bool:
        try:
            stat = path.stat()
            return (stat.st_size, stat.st_mtime_ns) == (self.size, self.modified_ns) or file_digest(path) == self.sha256
        except (OSError, InputError):
            return False


class CaseResult(pydantic.BaseModel):
    task: str
    id: str
    status: Literal["scored", "failed", "missing"]  # Missing: there was nothing to judge.
    error: str | None = None
    overall: float | None = None
    dimensions: dict[str, float] = {}
    verdict: Verdict | None = None
    candidate: CandidateVerdict | None = None
    picture: JudgedPicture | None = None
    requests: dict[Kind, Provenance] = {}
    official_overall: float | None = None  # What the official evaluator, in its own run, makes of this case.

    @property
    def key(self) -> CaseKey:
        return self.task, self.id

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> "CaseResult":
        if self.task not in TASKS:
            raise ValueError(f"unknown task {self.task!r}")
        parts = [self.overall, self.verdict, *([self.candidate] if self.task == STORY else [])]
        if any((part is not None) != (self.status == "scored") for part in parts):
            raise ValueError("a case has verdicts and a score if, and only if, its status is `scored`")
        if self.verdict and set(self.verdict.passes) != {
            checkpoint.id for checkpoint in RUBRICS[self.task].checkpoints
        }:
            raise ValueError("the checkpoints are not those of the task")
        return self

    @classmethod
    def scored(cls, key: CaseKey, verdict: Verdict, candidate: CandidateVerdict | None) -> "CaseResult":
        dimensions = dimension_scores(key[0], verdict.passes)
        return cls(
            task=key[0],
            id=key[1],
            status="scored",
            overall=overall_score(dimensions, candidate.score if candidate else None),
            dimensions=dimensions,
            verdict=verdict,
            candidate=candidate,
        )

    @classmethod
    def failed(cls, key: CaseKey, error: str) -> "CaseResult":
        return cls(task=key[0], id=key[1], status="failed", error=printable(error))

    @classmethod
    def missing(cls, key: CaseKey) -> "CaseResult":
        return cls(task=key[0], id=key[1], status="missing")


class Totals(pydantic.BaseModel):
    """Means by case, and what they cover."""

    expected: int
    scored: int
    failed: int
    missing: int
    mean: float | None
    mean_with_failed_as_zero: float | None
    lowest: float | None
    highest: float | None
    dimensions: dict[str, float]

    @classmethod
    def of(cls, results: Sequence[CaseResult]) -> "Totals":
        scores = [result.overall for result in results if result.overall is not None]
        failed = sum(result.status == "failed" for result in results)
        by_letter = {
            letter: [result.dimensions[letter] for result in results if letter in result.dimensions]
            for letter in DIMENSIONS
        }
        return cls(
            expected=len(results),
            scored=len(scores),
            failed=failed,
            missing=len(results) - len(scores) - failed,
            mean=mean(scores) if scores else None,
            mean_with_failed_as_zero=sum(scores) / (len(scores) + failed) if scores or failed else None,
            lowest=min(scores, default=None),
            highest=max(scores, default=None),
            dimensions={letter: mean(values) for letter, values in by_letter.items() if values},
        )

    def coverage(self) -> str:
        parts = [f"{self.scored} of {counted(self.expected, 'case')} scored"]
        if self.failed:
            parts.append(f"{self.failed} failed (with those as 0 the mean is {self.mean_with_failed_as_zero:.2f})")
        if self.missing:
            parts.append(f"{self.missing} missing")
        return ", ".join(parts)


class Summary(pydantic.BaseModel):
    version: int = VERSION
    dar_version: str
    name: str
    created: str
    total: Totals
    tasks: dict[str, Totals]
    cases: list[CaseResult]


def in_benchmark_order(results: Sequence[CaseResult]) -> list[CaseResult]:
    return sorted(results, key=lambda result: (TASKS.index(result.task), result.id))


def totals_by_task(results: Sequence[CaseResult]) -> dict[str, Totals]:
    groups = {task: [result for result in results if result.task == task] for task in TASKS}
    return {task: Totals.of(group) for task, group in groups.items() if group}


def judges_of(results: Sequence[CaseResult]) -> list[str]:
    return sorted({str(request.judge) for result in results for request in result.requests.values()})


def prompts_of(results: Sequence[CaseResult]) -> list[str]:
    return sorted(
        {f"{request.prompt_source} for {kind}" for result in results for kind, request in result.requests.items()}
    )


def official_mean(results: Sequence[CaseResult]) -> tuple[float, int] | None:
    """For a run of the official evaluator: the mean that it reports, and over how many cases."""
    scores = [result.official_overall for result in results if result.official_overall is not None]
    return (mean(scores), len(scores)) if scores else None
