"""Hooks on the built-in BAGEL, whose contexts know where their references are."""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dar.layout import Layout, Span
from dar.patches.core import Forward, Patch, Site
from dar.patches.hooked import refuse_sharding


class _Step(threading.local):
    """The built-in model runs all guidance branches in one call, so their passes are open side by side."""

    def __init__(self) -> None:
        self.passes: list[Forward] = []


_step = _Step()


class BuiltInWiring:
    @staticmethod
    def fits(model: Any) -> bool:
        return all(hasattr(model, name) for name in ("plan_target", "llm2vae", "layers"))

    def __init__(self, patch: Patch, model: Any) -> None:
        self.patch = patch
        self.attentions = [layer.attention for layer in model.layers]

    def install(self) -> None:
        model = self.patch.model
        self._hooks = [
            model.register_forward_pre_hook(self._begin, with_kwargs=True),
            model.register_forward_hook(self._end, always_call=True),
        ]
        self._layer_hooks: list[Any] = []
        self._wire()

    def _wire(self) -> None:
        """Runs before every pass, so that DAR follows replaced modules."""
        attentions = [layer.attention for layer in self.patch.model.layers]  # type: ignore[union-attr]
        if self._layer_hooks and attentions == self.attentions:
            return
        for hook in self._layer_hooks:
            hook.remove()
        self.attentions = attentions
        self.patch.follow_layers(len(attentions))
        self.patch.proven.clear()
        self._layer_hooks = []
        for layer, site in self.patch.sites.items():
            hooks = attentions[layer]._forward_pre_hooks
            for key in [key for key, hook in hooks.items() if getattr(hook, "func", None) is _rebalance]:
                del hooks[key]  # The module is a copy of a patched one.
            hook = attentions[layer].register_forward_pre_hook(partial(_rebalance, site), with_kwargs=True)
            self._layer_hooks.append(hook)

    def uninstall(self) -> None:
        for hook in (*self._hooks, *self._layer_hooks):
            hook.remove()

    @torch.compiler.disable
    def _begin(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        refuse_sharding(model)
        self._wire()
        block = args[0] if args else kwargs["block"]
        _step.passes = []
        if hasattr(block, "timestep"):  # Only the target has one; the rest is prefill and thinking.
            target = Span(1, 1 + len(block.latents), grid=block.grid)
            for context in block.plan.contexts:
                layout, step = Layout(target, context.references), getattr(block, "step", None)
                _step.passes.append(self.patch.begin(layout, 1 - block.timestep, step=step))

    @torch.compiler.disable
    def _end(self, model: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
        passes, _step.passes = _step.passes, []
        for opened in passes:
            opened.resume()
            self.patch.end(completed=output is not None)  # torch passes None when forward raised.


@torch.compiler.disable
def _rebalance(
    site: Site, attention: torch.nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Tensor, ...], dict[str, Any]] | None:
    if kwargs["branch"] is None:
        return None
    query, key, value = args
    if _step.passes:  # Else the site says that the model was called in a way that skips its hooks.
        _step.passes[kwargs["branch"]].resume()
    return (query, site.rebalance(query, key, inplace=True), value), kwargs
