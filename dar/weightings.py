"""A user's weighting function: loading it from a file, and naming it in a picture's record."""

import functools
import hashlib
import inspect
import sys
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

from dar.config import Config, Weighting
from dar.errors import InputError


def load_weighting(name: str) -> Weighting:
    """Runs the file of `FILE.py:NAME`, and returns its function."""
    file, _, function = name.rpartition(":")
    if not file or not function.isidentifier():
        raise InputError(f"A weighting is given as FILE.py:NAME, such as rules.py:smooth, not {name!r}.")
    path = Path(file).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"The weighting's file {file} cannot be read ({error.strerror}).") from error
    digest = hashlib.sha256(source).hexdigest()
    # Compiled from the bytes that were hashed: importing could take stale bytecode for a file that was just edited.
    module = sys.modules[f"dar_weighting_{digest}"] = ModuleType(f"dar_weighting_{digest}")
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"The weighting's file {file} does not run: {type(error).__name__}: {error}") from error
    if not callable(weighting := getattr(module, function, None)):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{file} has no function {function}. It has: {', '.join(defined) or 'none'}.")
    try:
        inspect.signature(weighting).bind("scores", "config")
    except TypeError:
        raise InputError(f"{name} must take two arguments: def {function}(scores, config).") from None

    # A lambda, a partial or an imported function is still known by this name and file.
    def named(scores: Any, config: Any) -> Any:
        return weighting(scores, config)

    named.__qualname__, named.source_hash = function, digest  # type: ignore[attr-defined]
    return named


def config_record(config: Config) -> dict[str, Any]:
    """Every option as JSON holds it."""
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    record = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
    return record | {"weighting": config.weighting and weighting_record(config.weighting)}


def weighting_record(weighting: Weighting) -> dict[str, Any]:
    """Its name, and the hash of its source file or, in a notebook, of its cell; None if Python kept no source."""
    if isinstance(weighting, functools.partial):
        record = weighting_record(weighting.func)
        return record | {"name": f"{record['name']}{weighting.args or ''}{weighting.keywords or ''}"}
    owner: Any = weighting if hasattr(weighting, "__qualname__") else type(weighting)
    return {"name": owner.__qualname__, "sha256": getattr(owner, "source_hash", None) or _source_hash(owner)}


def _source_hash(owner: Any) -> str | None:
    try:
        lines, _ = inspect.findsource(inspect.unwrap(owner))
    except (OSError, TypeError):
        return None
    return hashlib.sha256("".join(lines).encode()).hexdigest()
