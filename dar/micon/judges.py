"""`judge_models.yaml`: which judges there are, and which task goes to which."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import pydantic

from dar.errors import InputError
from dar.micon.cases import TASKS
from dar.micon.documents import Settings, read_yaml
from dar.micon.project import Project, find_config

DEFAULT_CONCURRENCY = 16
_STOCK_JUDGE = "local-qwen-judge"
_EXAMPLE = f"""
judges:
  - name: {_STOCK_JUDGE}
    model: Qwen/Qwen3-VL-32B-Instruct
    endpoint: http://127.0.0.1:8000/v1"""


class JudgeIdentity(pydantic.BaseModel, frozen=True):
    """What makes a judge the same judge. Its address is no part of it: on a cluster that changes with every job."""

    name: str
    model: str
    temperature: float
    max_tokens: int

    def __str__(self) -> str:
        return f"{self.name} ({self.model}, temperature {self.temperature:g}, max_tokens {self.max_tokens})"


@dataclass(frozen=True)
class Judge:
    identity: JudgeIdentity
    timeout: float
    retries: int
    endpoint: str = field(repr=False)
    key_variable: str = field(repr=False)
    key: str = field(repr=False)

    @property
    def address(self) -> str:
        """The endpoint without any password or query in it."""
        url = urlsplit(self.endpoint)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"

    @property
    def key_advice(self) -> str:
        if not self.key_variable:
            return "Put the key in an environment variable, and that variable's name in `api_key_env`."
        # Anything that does not look like a variable's name may be the key itself, pasted in the wrong place.
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable):
            return "`api_key_env` must be the name of an environment variable that holds a valid key."
        return f"Check the key in {self.key_variable}." if self.key else f"{self.key_variable} is not set: export it."


def _web_address(endpoint: str) -> str:
    url = urlsplit(endpoint.strip())
    try:
        valid = url.scheme in ("http", "https") and url.hostname and (url.port or 0) >= 0
    except ValueError:
        valid = False
    if not valid or any(sign.isspace() for sign in endpoint.strip()):
        raise ValueError("should be a base URL such as http://127.0.0.1:8000/v1")
    return endpoint.strip().rstrip("/").removesuffix("/chat/completions")


class _Defaults(Settings):
    temperature: pydantic.NonNegativeFloat = 0.1
    max_tokens: pydantic.PositiveInt = 800
    retries: pydantic.NonNegativeInt = 2
    timeout_s: pydantic.PositiveFloat = 600
    concurrency: pydantic.PositiveInt = DEFAULT_CONCURRENCY


class _Entry(Settings):
    name: str
    model: str
    endpoint: Annotated[str, pydantic.AfterValidator(_web_address)] = "http://127.0.0.1:8000/v1"
    api_key_env: str = ""
    temperature: pydantic.NonNegativeFloat | None = None
    max_tokens: pydantic.PositiveInt | None = None


class _Routing(Settings):
    default_judge: str = ""
    per_task: dict[str, str | None] = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("per_task")
    @classmethod
    def _known_tasks(cls, routes: dict[str, str | None]) -> dict[str, str | None]:
        if unknown := [task for task in routes if task not in TASKS]:
            raise ValueError(f"unknown task {unknown[0]!r}. The tasks are: {', '.join(TASKS)}")
        return routes


class _JudgeFile(Settings):
    defaults: _Defaults = _Defaults()
    judges: list[_Entry] = pydantic.Field(min_length=1)
    routing: _Routing = _Routing()

    @pydantic.field_validator("judges")
    @classmethod
    def _distinct_names(cls, judges: list[_Entry]) -> list[_Entry]:
        if len({judge.name for judge in judges}) < len(judges):
            raise ValueError("two judges have the same name")
        return judges


class JudgeConfig:
    def __init__(self, project: Project) -> None:
        file = find_config(project.root, "judge_models.yaml", os.environ.get("JUDGE_CONFIG"))
        if file is None:
            missing = project.root / "configs" / "judge_models.yaml"
            raise InputError(f"{missing}: no such file. Create it with your judge in it, for example:{_EXAMPLE}")
        self.file: Path = file
        self._fields = read_yaml(file, _JudgeFile)
        self.concurrency = self._fields.defaults.concurrency

    def judge_for(self, task: str, name: str | None = None, timeout: float | None = None) -> Judge:
        """The judge named, else the task's, else the default."""
        defaults, routing = self._fields.defaults, self._fields.routing
        entries = {entry.name: entry for entry in self._fields.judges}
        fallback = next(iter(entries)) if len(entries) == 1 else _STOCK_JUDGE
        name = name or routing.per_task.get(task) or routing.default_judge or fallback
        if name not in entries:
            raise InputError(
                f"{self.file} has no judge named {name!r}. Give --judge or `routing` one of: {', '.join(entries)}."
            )
        entry = entries[name]
        judge = Judge(
            identity=JudgeIdentity(
                name=name,
                model=entry.model,
                temperature=defaults.temperature if entry.temperature is None else entry.temperature,
                max_tokens=entry.max_tokens or defaults.max_tokens,
            ),
            timeout=timeout or defaults.timeout_s,
            retries=defaults.retries,
            endpoint=entry.endpoint,
            key_variable=entry.api_key_env,
            key=os.environ.get(entry.api_key_env, "").strip(),
        )
        if not (judge.key.isascii() and judge.key.isprintable()):
            raise InputError(f"The key of judge {name} has a character that no key can have. {judge.key_advice}")
        return judge
