"""Wrappers on upstream's BAGEL.

They sit on instances and on `forward_inference`, because accelerate's hooks keep the `forward` that they found.
"""

import inspect
import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dar.errors import NotAppliedError, UnsupportedError
from dar.patches import shim
from dar.patches.bagel.record import grids_from, note_samples, packed_layouts, samples_in
from dar.patches.core import Patch, Site

_METHOD = "forward_inference"
_SAMPLER = "generate_image"
_FLASH = "flash_attn_varlen_func"
_FLASH_ARGUMENTS = (
    *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"),
    *("max_seqlen_q", "max_seqlen_k", "dropout_p", "softmax_scale"),
)
_EMBEDDERS = ("time_embedder", "latent_pos_embed", "vit_pos_embed")

# What each embedder was last given. The language model, which runs next, sees neither timestep nor grid.
_embedded = threading.local()


class UpstreamWiring:
    @staticmethod
    def fits(model: Any) -> bool:
        return all(hasattr(model, name) for name in ("language_model", "vae2llm", "llm2vae", "time_embedder"))

    def __init__(self, patch: Patch, model: Any) -> None:
        self.patch = patch
        self.language_model = next((one for one in model.language_model.modules() if "layers" in one._modules), None)
        self.attentions = [layer.self_attn for layer in getattr(self.language_model, "layers", ())]
        self._methods: list[Any] = []
        two_experts = all(hasattr(one, "q_proj_moe_gen") and hasattr(one, _METHOD) for one in self.attentions)
        if not (self.attentions and two_experts and self._namespaces()):
            raise UnsupportedError(
                f"This BAGEL's layers are not upstream's Qwen2MoTDecoderLayer, whose attention calls {_FLASH} in "
                f"{_METHOD}. For a fork that attends another way, call dar.rebalance in its attention."
            )

    def install(self) -> None:
        model = self.patch.model
        self._hooks = [
            getattr(model, name).register_forward_pre_hook(partial(_note_input, name), with_kwargs=True)
            for name in _EMBEDDERS
            if hasattr(model, name)
        ]
        self._wrappers = [_Wrapper(self.language_model, _METHOD, self._run_pass)]
        if hasattr(model, _SAMPLER):
            self._wrappers.append(_Wrapper(model, _SAMPLER, self._run_sampler))
        self._layer_wrappers: dict[int, _Wrapper] = {}
        self._wire()

    def _wire(self) -> None:
        """Runs before every denoising pass, so that DAR follows replaced modules."""
        self.attentions = [layer.self_attn for layer in self.language_model.layers]  # type: ignore[union-attr]
        self.patch.follow_layers(len(self.attentions))
        for layer, wrapper in list(self._layer_wrappers.items()):
            if layer not in self.patch.sites or wrapper.module is not self.attentions[layer]:
                self._layer_wrappers.pop(layer).take_off()
        for layer, site in self.patch.sites.items():
            attention = self.attentions[layer]
            if layer not in self._layer_wrappers and hasattr(attention, _METHOD):
                if isinstance(copied := vars(attention).get(_METHOD), _Wrapper):
                    copied.take_off()  # The module is a copy of a patched one.
                self._layer_wrappers[layer] = _Wrapper(attention, _METHOD, partial(_run_attention, site))
        methods = [(one, vars(one).get(_METHOD)) for one in self.attentions]
        if methods != self._methods:
            self._methods = methods
            self.patch.proven.clear()

    def uninstall(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for wrapper in (*self._wrappers, *self._layer_wrappers.values()):
            wrapper.take_off()
        shim.release(self.patch)

    def _run_sampler(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        latents = stock(*args, **kwargs)
        self.patch.watch.finish_picture()
        return latents

    def _namespaces(self) -> list[dict[str, Any]]:
        classes = {type(attention) for attention in self.attentions}
        return [namespace for one in classes for namespace in shim.namespaces_of(one, _METHOD, _FLASH)]

    def _run_pass(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(getattr(type(self.language_model), _METHOD)).bind(None, *args, **kwargs)
        call.apply_defaults()
        named, cache = call.arguments, call.arguments["past_key_values"]
        queries = named["query_lens"].tolist()
        cached = [0] * len(queries) if cache is None else named["key_values_lens"].tolist()
        samples = samples_in(cache, cached)
        if not _denoises(named):
            output = stock(*args, **kwargs)
            if named["update_past_key_values"]:
                # An unknown past is no error yet: only denoising needs to know it.
                note_samples(cache, () if samples is None else self._extended(samples, queries, named))
            return output
        if samples is None:
            raise NotAppliedError(
                "This context was filled, wholly or in part, while the model was not patched, so DAR does not know "
                "where its references are. Call dar.apply first, then start from a new context."
            )
        self._wire()
        for namespace in self._namespaces():
            shim.hold(self.patch, namespace, _FLASH)
        timestep = getattr(_embedded, "time_embedder", None)
        time = None if timestep is None else 1 - timestep.flatten()[:1].float()
        self.patch.begin(packed_layouts(samples, queries), time, sum(cached) + sum(queries))
        output = None
        try:
            output = stock(*args, **kwargs)
        finally:
            self.patch.end(completed=output is not None)
        return output

    def _extended(self, samples: Any, queries: list[int], named: dict[str, Any]) -> list[Any]:
        if named["is_causal"]:
            return [sample.with_text(rows) for sample, rows in zip(samples, queries, strict=True)]
        model: Any = self.patch.model
        latents = named["mode"] == "gen"
        side = model.max_latent_size if latents else model.vit_max_num_patch_per_side
        places = vars(_embedded).pop("latent_pos_embed" if latents else "vit_pos_embed", None)
        grids = grids_from([] if places is None else places.tolist(), [rows - 2 for rows in queries], side)
        return [one.with_picture(rows, grid, latents) for one, rows, grid in zip(samples, queries, grids, strict=True)]


class _Wrapper:
    """Calls `around(stock, ...)` in place of a module's method. Unlike a closure, it follows a deep copy."""

    def __init__(self, module: Any, name: str, around: Callable[..., Any]) -> None:
        self.module, self.name = module, name
        self.stock, self.was_on_instance = getattr(module, name), name in vars(module)
        self.around: Callable[..., Any] | None = around
        setattr(module, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.stock, *args, **kwargs) if self.around else self.stock(*args, **kwargs)

    def take_off(self) -> None:
        self.around = None  # Other code may have wrapped this since, and then goes on calling it.
        if vars(self.module).get(self.name) is self:
            delattr(self.module, self.name)
            if self.was_on_instance:
                setattr(self.module, self.name, self.stock)


def _note_input(name: str, embedder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    setattr(_embedded, name, (*args, *kwargs.values())[0])


def _denoises(named: dict[str, Any]) -> bool:
    """Reading a reference's latents is "gen" too, but keeps its keys."""
    return named.get("mode") == "gen" and not named.get("update_past_key_values", True)


def _run_attention(site: Site, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not _denoises(kwargs):
        return stock(*args, **kwargs)
    return shim.intercepting(_FLASH, partial(_rebalance, site), stock, *args, **kwargs)


def _rebalance(site: Site, flash: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    named = dict(zip(_FLASH_ARGUMENTS, args, strict=False)) | kwargs
    # Each sample is a batch row that views the whole packed tensor, of which its layout names its own part.
    query, key = (named[name].expand(len(named["cu_seqlens_k"]) - 1, -1, -1, -1) for name in "qk")
    # Where there are references, upstream has just copied the cache into these keys.
    scaled = site.rebalance(query, key, named.get("softmax_scale"), inplace=True)
    if scaled is key or len(scaled) == 1:
        packed = scaled[0]
    else:
        packed = torch.cat([scaled[n, a:b] for n, (a, b) in enumerate(pairwise(named["cu_seqlens_k"].tolist()))])
    return flash(*args, **kwargs | {"k": packed}) if "k" in kwargs else flash(args[0], packed, *args[2:], **kwargs)
