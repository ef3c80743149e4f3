"""What a user holds of a patch, and putting a patch on and off a model."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from dar.config import Config
from dar.errors import NotAppliedError
from dar.kernels.bias import SteeringBias
from dar.patches.base import Patch
from dar.patches.passes import SteeringBlock, steering_blocks
from dar.patches.recorder import recording
from dar.steering import Steering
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

    def steer(
        self, strength: Sequence[float] | None = None, masks: Sequence[Any] | None = None, outside: float = 0.0
    ) -> AbstractContextManager[None]:
        """Steers the references in the forward passes that this thread runs inside the `with` block.

        It acts wherever DAR does; with `gamma=0` it acts alone. An inner block replaces an outer one.

        Args:
            strength: How much each reference counts: 2 is as if it were there twice, and 0 hides it.
            masks: For each reference None, or a picture, path, array or tensor of its shape. White keeps, black hides.
            outside: What is left of the black parts, from 0 to 1.
        """
        if not self._active:
            raise NotAppliedError("This patch was removed or replaced. Steer the handle of the latest dar.apply.")
        steering = Steering.parse(strength, masks, outside)
        # dar.apply acts without `with`, so it is easy to expect that of this too.
        forgotten = weakref.finalize(steering, warnings.warn, "Nothing was steered: write `with handle.steer(...):`.")
        return _steering(self._patch.model, steering, forgotten.detach)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        state = "" if self._active else ", removed"
        return f"<dar.Handle on {type(self._patch.model).__name__}: {self.calls} calls rebalanced{state}>"


@contextmanager
def _steering(model: torch.nn.Module, steering: Steering, entered: Callable[[], object]) -> Iterator[None]:
    entered()
    block = SteeringBlock(SteeringBias(steering))
    with steering_blocks.open(model, block):
        yield
    if not (block.used or steering.neutral):
        warnings.warn("Nothing was steered: no pass with references ran on this thread inside the block.", stacklevel=3)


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
