"""What a `with` block turns on for one model, on the thread that opened it: a trace, or steering."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class OpenBlocks(Generic[T]):
    def __init__(self, name: str) -> None:
        self._open: ContextVar[tuple[list[Any], ...]] = ContextVar(name, default=())

    def innermost(self, model: object) -> T | None:
        return next((value for owner, value in reversed(self._open.get()) if owner is model), None)

    @contextmanager
    def open(self, model: object, value: T) -> Iterator[None]:
        block: list[Any] = [model, value]
        self._open.set((*self._open.get(), block))
        try:
            yield
        finally:
            # Blocks may close in any order, and a task started inside this one still holds it.
            block[:] = None, None
            self._open.set(tuple(one for one in self._open.get() if one[0] is not None))
