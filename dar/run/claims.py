"""Keeping commands that run at the same time under one name from mixing their pictures.

Each running command leaves a claim: a note of its options and tasks, beside a lock that it holds. The operating system
frees the lock of a process that dies, so a claim whose lock is free counts for nothing.
"""

import json
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from dar.errors import InputError
from dar.files import read_json
from dar.records import differences


@contextmanager
def claim(folder: Path, identity: dict[str, Any], tasks: Collection[str]) -> Iterator[None]:
    """Raises if another command is writing to `folder` with other options, or to one of the same tasks."""
    claims = folder.parent / ".running" / folder.name
    note = claims / f"{uuid.uuid4().hex}.json"
    with ExitStack() as held:
        try:
            claims.mkdir(parents=True, exist_ok=True)
            # Some cluster file systems have no locks.
            with suppress(NotImplementedError), filelock.FileLock(claims / "turn.lock"):
                for other in filter(_is_live, claims.glob("*.json")):
                    _require_compatible(folder, read_json(other), identity, tasks)
                held.enter_context(filelock.FileLock(note.with_suffix(".lock")))
                note.write_text(json.dumps({"identity": identity, "tasks": sorted(tasks)}))
        except OSError as error:
            raise InputError(f"{claims}: cannot be written ({error.strerror}).") from error
        yield


def _is_live(note: Path) -> bool:
    """Clears away the claim of a command that has ended."""
    try:
        with filelock.FileLock(note.with_suffix(".lock"), timeout=0):
            note.unlink()
    except filelock.Timeout:
        return True
    note.with_suffix(".lock").unlink(missing_ok=True)
    return False


def _require_compatible(folder: Path, other: dict[str, Any], identity: dict[str, Any], tasks: Collection[str]) -> None:
    if changes := "; ".join(differences(other["identity"], identity)):
        raise InputError(
            f"Another command is generating {folder} with other options ({changes}). Choose another --name."
        )
    if shared := sorted(set(other["tasks"]) & set(tasks)):
        raise InputError(
            f"Another command is already generating {', '.join(shared)} in {folder}. Wait for it to end, give each "
            "command its own --task, or share the work with torchrun."
        )
