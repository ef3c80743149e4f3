"""What a user holds of a patch, and putting a patch on and off a model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dar.config import Config
from dar.errors import NotAppliedError
from dar.patches.base import Patch
from dar.patches.recorder import recording
from dar.trace import Trace

PATCH_ATTRIBUTE = "_dar_patch"


class Handle:
    """DAR on one model, as returned by `dar.apply`. As a context manager, it removes the patch on exit."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch

    @property
    def config(self) -> Config:
        return self._patch.config

    @property
    def calls(self) -> int:
        """Attention calls rebalanced so far."""
        return self._patch.calls

    @property
    def _active(self) -> bool:
        return patch_on(self._patch.model) is self._patch

    def remove(self) -> None:
        """Brings back the stock model. Does nothing if this patch was already removed or replaced."""
        if self._active:
            detach(self._patch.model)

    @contextmanager
    def trace(self) -> Iterator[Trace]:
        """Records what the rule does in the forward passes that this thread runs inside the block.

        It follows the model, so it goes on recording after another `dar.apply`.
        """
        if not self._active:
            raise NotAppliedError("This patch was removed or replaced. Trace the handle of the latest dar.apply.")
        with recording(self._patch.model) as trace:
            yield trace

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        state = "" if self._active else ", removed"
        return f"<dar.Handle on {type(self._patch.model).__name__}: {self.calls} calls rebalanced{state}>"


def patch_on(model: torch.nn.Module) -> Patch | None:
    return vars(model).get(PATCH_ATTRIBUTE)


def attach(patch: Patch) -> None:
    detach(patch.model)
    patch.install()
    setattr(patch.model, PATCH_ATTRIBUTE, patch)


def detach(model: torch.nn.Module) -> None:
    if patch := patch_on(model):
        patch.uninstall()
        delattr(model, PATCH_ATTRIBUTE)
        patch.watch.close()
