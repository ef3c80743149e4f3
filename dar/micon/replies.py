"""Every reply that a judge gave, saved as it arrives. A rerun resumes from these files."""

import json
from datetime import datetime, timezone
from pathlib import Path

import pydantic

from dar.errors import InputError
from dar.files import write_atomically
from dar.micon.cases import Case
from dar.micon.documents import read_stored
from dar.micon.judges import JudgeIdentity
from dar.micon.requests import Request

VERSION = 1


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Attempt(pydantic.BaseModel):
    """The raw reply to one try, or why there was none."""

    time: str = pydantic.Field(default_factory=now)
    reply: str | None = None
    cut_off: bool = False
    error: str | None = None


class _Record(pydantic.BaseModel):
    version: int = VERSION
    judge: JudgeIdentity
    system: str
    prompt: str
    pictures_sha256: list[str]
    attempts: list[Attempt] = []


class ReplyLog:
    """The tries at one request. They are only ever added to, and the last reply counts."""

    def __init__(self, results_folder: Path, request: Request) -> None:
        self.path = _folder(results_folder, request.case) / f"{request.kind}-{request.fingerprint}.json"
        try:
            self._record = read_stored(self.path, _Record, VERSION)
        except InputError:  # Never asked, or damaged since: either way the judge has to be asked.
            self._record = _Record(
                judge=request.judge.identity,
                system=request.prompt.system,
                prompt=request.prompt.text,
                pictures_sha256=request.picture_digests,
            )

    @property
    def last_reply(self) -> Attempt | None:
        return next((attempt for attempt in reversed(self._record.attempts) if attempt.error is None), None)

    def add(self, attempt: Attempt) -> None:
        self._record.attempts.append(attempt)
        write_atomically(self.path, json.dumps(self._record.model_dump(), indent=1))


def last_asked(results_folder: Path, case: Case) -> float:
    """When a judge was last asked about `case`; 0 if never."""
    try:
        return _folder(results_folder, case).stat().st_mtime
    except OSError:
        return 0


def _folder(results_folder: Path, case: Case) -> Path:
    return results_folder / "_replies" / case.task / case.id
