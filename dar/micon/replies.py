"""Every reply that a judge gave, saved as it arrives. A rerun resumes from these files."""

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pydantic

from dar.errors import InputError
from dar.files import write_atomically
from dar.micon.cases import Case
from dar.micon.documents import read_stored
from dar.micon.judges import JudgeIdentity
from dar.micon.requests import Request

VERSION = 1
_ROUNDS = "_fresh.json"


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Attempt(pydantic.BaseModel):
    """The raw reply to one try, or why there was none."""

    time: str = pydantic.Field(default_factory=now)
    reply: str | None = None
    cut_off: bool = False
    error: str | None = None
    changed_fields: dict[str, Any] = {}  # What the server made the client change in the request.
    round: int = 0  # See `Rounds`.


class _Record(pydantic.BaseModel):
    version: int = VERSION
    judge: JudgeIdentity
    system: str
    prompt: str
    pictures_sha256: list[str]
    attempts: list[Attempt] = []


class Rounds(pydantic.BaseModel):
    """How often each judge was asked afresh about each task. Replies of an earlier round are kept, and do not count."""

    version: int = VERSION
    by_judge: dict[str, dict[str, int]] = {}

    @classmethod
    def read(cls, results_folder: Path) -> "Rounds":
        path = results_folder / _ROUNDS
        return read_stored(path, cls, VERSION) if path.exists() else cls()

    def current(self, judge: str, task: str) -> int:
        return self.by_judge.get(judge, {}).get(task, 0)

    def advance(self, judge: str, task: str, step: int) -> None:
        self.by_judge.setdefault(judge, {})[task] = self.current(judge, task) + step

    def write(self, results_folder: Path) -> None:
        write_atomically(results_folder / _ROUNDS, self.model_dump_json(indent=1))


class ReplyLog:
    """The tries at one request. They are only ever added to, and the last reply counts."""

    def __init__(self, results_folder: Path, request: Request, round_: int) -> None:
        self._round = round_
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
        replies = [each for each in self._record.attempts if each.error is None and each.round >= self._round]
        return replies[-1] if replies else None

    def add(self, attempt: Attempt) -> None:
        self._record.attempts.append(attempt.model_copy(update={"round": self._round}))
        write_atomically(self.path, json.dumps(self._record.model_dump(), indent=1))


def last_asked(results_folder: Path, case: Case) -> float:
    """When a judge was last asked about `case`; 0 if never."""
    try:
        return _folder(results_folder, case).stat().st_mtime
    except OSError:
        return 0


def _folder(results_folder: Path, case: Case) -> Path:
    return results_folder / "_replies" / case.task / case.id
