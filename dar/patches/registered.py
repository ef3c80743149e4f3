"""DAR on any model that is described by a `Host`: diffusers' transformers, and those that users register."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dar.config import Config
from dar.errors import InputError, UnsupportedError
from dar.layout import Layout
from dar.patches import shim
from dar.patches.core import Site
from dar.patches.hooked import HookedPatch, Reading, refuse_sharding, transformer_of

_DISPATCH = "dispatch_attention_fn"


@dataclass(frozen=True)
class Host:
    attention: Callable[[Any], Sequence[Any]]
    read: Callable[[Any, dict[str, Any]], Reading]
    check: Callable[[Any, Any], None] = lambda model, owner: None
    remember: Callable[[dict[str, Any], Any], None] = lambda arguments, output: None


# By class, or for diffusers' models by name, so that no version of diffusers has to have them all.
HOSTS: dict[type | str, Host] = {}


def register_host(
    model_class: type,
    *,
    attention: Callable[[Any], Sequence[torch.nn.Module]],
    layout: Callable[[Any, dict[str, Any]], Layout | Sequence[Layout]],
    time: Callable[[Any, dict[str, Any]], Tensor | float] | None = None,
) -> None:
    """Teaches `dar.apply` a model class and its subclasses.

    In each attention module, DAR rebalances the first call to diffusers' `dispatch_attention_fn` or to PyTorch's
    `scaled_dot_product_attention`.

    Args:
        attention: Given the model, its attention modules in which the target and the references meet, in order.
        layout: Given the model and the arguments of its `forward` by name, the layout of all rows or of each.
        time: Given the same, flow time from 0 (noise) to 1. Needed for `interval`, and for a trace's steps.
    """
    if not (isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)):
        raise InputError(f"register_host takes a torch.nn.Module class, not {model_class!r}.")

    def read(model: Any, arguments: dict[str, Any]) -> Reading:
        layouts = layout(model, arguments)
        if not all(isinstance(row, Layout) for row in (layouts if isinstance(layouts, list | tuple) else [layouts])):
            raise InputError(f"The layout function must return a dar.Layout, or a list of them, not {layouts!r}.")
        return Reading(layouts, time(model, arguments) if time else None)

    HOSTS[model_class] = Host(attention, read)


def _host_of(model: Any) -> Host | None:
    for base in type(model).__mro__:
        if host := HOSTS.get(base) or (base.__module__.startswith("diffusers.") and HOSTS.get(base.__name__)):
            return host
    return None


class RegisteredPatch(HookedPatch):
    """Gives each attention module a subclass that overrides `__call__`. Unlike a wrapped processor or `forward`, or a
    hook, that survives later processors, diffusers' own hooks and compilation."""

    def __init__(self, model: Any, config: Config) -> None:
        self._host: Host = _host_of(model)  # type: ignore[assignment]
        layers = self._host.attention(model)
        if len(layers) == 0:
            raise UnsupportedError(f"This {type(model).__name__} has no attention layers for DAR to act in.")
        refuse_sharding(model)
        super().__init__(model, config, len(layers))
        self._wired: dict[int, tuple[Any, ...]] = {}

    @classmethod
    def recognise(cls, target: Any) -> torch.nn.Module | None:
        model = transformer_of(target)
        return model if _host_of(model) else None

    def check_owner(self, target: Any) -> None:
        self._host.check(self.model, target)

    def wire(self) -> None:
        modules, owners = self._host.attention(self.model), set()
        self.follow_layers(len(modules))
        for layer in set(self._wired) - set(self.sites):
            _restore(self._wired.pop(layer)[0])
        stale = [n for n, (module, *_) in self._wired.items() if module is not modules[n]]
        for layer in stale:  # All of them first, since one may have moved to another layer.
            _restore(self._wired.pop(layer)[0])
        for layer, site in self.sites.items():
            module = modules[layer]
            processor = getattr(module, "processor", None)
            refuse_sharding(processor)  # type: ignore[arg-type]
            owner = (type(module), "forward") if processor is None else (type(processor), "__call__")
            owners |= {owner, (type(self.model), "forward")}
            wiring = (module, processor, vars(module).get("forward"))
            if self._wired.get(layer) != wiring:
                _restore(module)  # It may be a copy of a patched one.
                module.__class__ = _patched(type(module))  # type: ignore[arg-type]
                module._dar_site, module._dar_watches_sdpa = site, not shim.namespaces_of(*owner, _DISPATCH)
                self._wired[layer] = wiring
                self.proven.discard(layer)
        for owner in owners:
            for namespace in shim.namespaces_of(*owner, _DISPATCH):
                shim.hold(self, namespace, _DISPATCH)

    def unwire(self) -> None:
        for module, *_ in self._wired.values():
            _restore(module)

    def read(self, arguments: dict[str, Any]) -> Reading:
        return self._host.read(self.model, arguments)

    def remember(self, arguments: dict[str, Any], output: Any) -> None:
        self._host.remember(arguments, output)


class _FirstAttention:
    """Later calls in the same module attend among the references alone (klein's KV cache) or to an adapter."""

    def __init__(self, site: Site) -> None:
        self.site, self.done = site, False

    def __call__(self, attend: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.done:
            self.done = True
            scale = args[4] if len(args) > 4 else kwargs.get("scale")
            key = self.site.rebalance(query, key, scale)
        return attend(query, key, *args, **kwargs)

    def heads_first(self, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.done = True
        key = self.site.rebalance(query.transpose(1, 2), key.transpose(1, 2), kwargs.get("scale")).transpose(1, 2)
        return F.scaled_dot_product_attention(query, key, *args, **kwargs)


class _WatchSDPA(TorchFunctionMode):
    def __init__(self, first: _FirstAttention) -> None:
        super().__init__()
        self.first = first

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and not self.first.done:
            return self.first.heads_first(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@functools.cache  # One subclass for each class, so that blocks share their compiled code.
def _patched(stock: Any) -> type:
    class Patched(stock):
        _dar_site = None

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if self._dar_site is None:
                return super().__call__(*args, **kwargs)
            first = _FirstAttention(self._dar_site)
            if not self._dar_watches_sdpa:
                return shim.intercepting(_DISPATCH, first, super().__call__, *args, **kwargs)
            with _WatchSDPA(first):
                return shim.intercepting(_DISPATCH, first, super().__call__, *args, **kwargs)

    Patched.__name__, Patched.__qualname__ = stock.__name__, stock.__qualname__
    return Patched


def _restore(module: Any) -> None:
    if "_dar_site" in vars(module):
        del module._dar_site, module._dar_watches_sdpa
    if "_dar_site" in vars(type(module)):
        module.__class__ = type(module).__base__
