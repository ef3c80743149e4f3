"""One question to a judge: what is sent, and the fingerprint by which a saved reply to it is found."""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from dar.errors import InputError
from dar.images import has_other_colours, picture_bytes
from dar.micon.cases import Case
from dar.micon.judges import Judge
from dar.micon.prompts import Prompt

Kind = Literal["checkpoints", "candidates"]


@dataclass(frozen=True)
class Request:
    kind: Kind
    case: Case
    judge: Judge
    prompt: Prompt
    pictures: list[Path]  # The references, then the picture to judge.

    @cached_property
    def picture_digests(self) -> list[str]:
        return [file_digest(path) for path in self.pictures]

    @property
    def prompt_digest(self) -> str:
        return _digest([self.prompt.system, self.prompt.text])

    @property
    def fingerprint(self) -> str:
        """Changes with a picture's bytes, the prompt or the judge, and not with where the project lies."""
        parts = [self.judge.identity.model_dump(exclude_defaults=True), self.prompt_digest, self.picture_digests]
        # The judges of dar 0.1 saw such pictures without their colour profiles.
        return _digest([*parts, "sRGB"] if any(map(has_other_colours, self.pictures)) else parts)[:20]

    def messages(self) -> list[Any]:
        content: list[dict[str, Any]] = [{"type": "text", "text": self.prompt.text}]
        for path in self.pictures:
            data, media_type = picture_bytes(path, as_png=self.kind == "candidates")  # As the benchmark sends them.
            url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
            content.append({"type": "image_url", "image_url": {"url": url}})
        system = [{"role": "system", "content": self.prompt.system}] if self.prompt.system else []
        return [*system, {"role": "user", "content": content}]


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        if not path.is_file():
            raise InputError(f"{path}: no such file.")
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    return digest.hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
