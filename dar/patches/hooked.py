"""Patches for models whose layout can be read from the arguments of `forward`."""

import inspect
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dar.errors import UnsupportedError
from dar.kernels.common import stage
from dar.layout import Layout, Step
from dar.patches import shim
from dar.patches.core import Patch


class Reading(NamedTuple):
    """The arguments of `Patch.begin`."""

    layouts: Layout | Sequence[Layout]
    time: Tensor | float | None
    keys: int | None = None
    step: Step | None = None


class HookedPatch(Patch):
    """Uses hooks and never wraps `forward`: upstream OmniGen2 drops the references if that signature changes."""

    @abstractmethod
    def wire(self) -> None:
        """Connects the layers. Runs before every pass, so that DAR survives swapped processors and modules."""

    @abstractmethod
    def unwire(self) -> None: ...

    @abstractmethod
    def read(self, arguments: dict[str, Any]) -> Reading: ...

    def remember(self, arguments: dict[str, Any], output: Any) -> None:
        """For a host whose later passes depend on this one's layout."""

    def install(self) -> None:
        self.wire()
        self._hooks = [
            self.model.register_forward_pre_hook(self._before, with_kwargs=True),
            self.model.register_forward_hook(self._after, with_kwargs=True, always_call=True),
        ]

    def uninstall(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.unwire()
        shim.release(self)

    @torch.compiler.disable
    def _before(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with stage("read_layout"):
            refuse_sharding(model)
            self.wire()
            self.begin(*self.read(_named(model, args, kwargs)))

    @torch.compiler.disable
    def _after(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        completed = output is not None  # torch passes None when forward raised.
        self.end(completed)
        if completed:
            self.remember(_named(model, args, kwargs), output)


def transformer_of(target: Any) -> Any:
    """A pipeline's transformer or the target itself, from inside any torch.compile or PEFT wrapper."""
    model: Any = target if isinstance(target, torch.nn.Module) else getattr(target, "transformer", target)
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def refuse_sharding(model: torch.nn.Module) -> None:
    if getattr(model, "_parallel_config", None) is not None:
        raise UnsupportedError(
            "DAR cannot work with context parallelism or tensor parallelism: each process would score one shard of "
            "the tokens or heads. Give each process whole pictures, or use a device map."
        )


def _named(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names, defaults = _parameters(type(model))  # type: ignore[arg-type]
    return defaults | dict(zip(names, args, strict=False)) | kwargs


@cache
def _parameters(model_class: Any) -> tuple[list[str], dict[str, Any]]:
    """From the class, since offload hides the instance's signature; from a base, if a subclass only passes it on."""
    for base in model_class.__mro__:
        parameters = list(inspect.signature(base.forward).parameters.values())[1:]
        if base is torch.nn.Module or not parameters or parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            break
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    return [one.name for one in parameters], defaults
