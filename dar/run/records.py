"""A picture's record: JSON in the PNG's `dar` text chunk. It says how the picture was made, so a run can resume."""

import hashlib
import io
import json
import os
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

import dar
from dar.errors import InputError
from dar.files import write_atomically

VERSION = 1
_CHUNK = "dar"
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"


def save_picture(path: Path, picture: Image.Image, record: dict[str, Any]) -> None:
    text, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_itxt(_CHUNK, json.dumps({"format_version": VERSION, **record, "versions": _versions()}))
    picture.save(buffer, "PNG", pnginfo=text)
    write_atomically(path, buffer.getvalue())


def read_record(path: Path) -> dict[str, Any] | None:
    """None for a picture that `dar` did not make."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            record = json.loads(picture.info[_CHUNK])
        newer = record["format_version"] > VERSION
    except (OSError, KeyError, TypeError, ValueError, Image.DecompressionBombError):
        return None
    if newer:
        raise InputError(f"{path}: its record has version {record['format_version']}, from a newer dar. Upgrade dar.")
    return record


def is_cut_off(path: Path) -> bool:
    """An empty file, or a PNG without its end, as an interrupted copy leaves them."""
    with path.open("rb") as file:
        start = file.read(len(_PNG_START))
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
        return not start or (start == _PNG_START and _PNG_END not in file.read())


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    """A setting that the record lacks was added since, with a default that keeps the old behaviour."""
    for name, value in wanted.items():
        old = stored.get(name, value)
        if isinstance(old, dict) and isinstance(value, dict):
            yield from differences(old, value)
        elif old != value:
            yield f"{name} was {_short(name, old)} and is now {_short(name, value)}"


def _short(name: str, value: Any) -> str:
    if name == "dar":
        return "on" if value else "off"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:38]}...{text[-38:]}"


def fingerprints(references: Sequence[Image.Image]) -> list[str]:
    """Of the pixels, so that moving a reference or saving it again changes nothing."""
    return [hashlib.sha256(repr(one.size).encode() + one.tobytes()).hexdigest()[:16] for one in references]


@cache
def _versions() -> dict[str, str]:
    libraries = ("torch", "diffusers", "transformers", "pillow")
    return {"dar": dar.__version__} | {name: metadata.version(name) for name in libraries}
