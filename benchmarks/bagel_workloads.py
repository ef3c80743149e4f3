"""One guided denoising step of BAGEL, in the built-in runtime and in upstream's code, on the same weights and inputs.

Only the language model takes part in a step, so the references are random tokens and no VAE or ViT is run for them.
"""

import sys
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from accelerate import dispatch_model
from PIL import Image
from torch import Tensor

import dar
from benchmarks.bagel_shims import import_upstream, running_on, use_pytorch_attention
from benchmarks.harness import Workload
from benchmarks.weights import fill_randomly, random_like
from dar.errors import InputError
from dar.layout import Step
from dar.models.bagel.conditioning import FULL, NO_IMAGE, NO_TEXT, BagelConditioning, EncodedPicture, prefill
from dar.models.bagel.layers import Context
from dar.models.bagel.loading import Sizes, model_name
from dar.models.bagel.model import BagelTransformer
from dar.models.bagel.pipeline import BagelPipeline
from dar.models.bagel.settings import PIXELS_PER_TOKEN, Resize, Settings
from dar.models.bagel.upstream import empty_model

_BRANCHES = (FULL, NO_TEXT, NO_IMAGE)
_PROMPT = list(range(4, 68))
_MARKERS = {"bos_token_id": 0, "eos_token_id": 1, "start_of_image": 2, "end_of_image": 3}
_QUARTER = {"hidden_size": 896, "intermediate_size": 4736, "num_attention_heads": 7, "num_key_value_heads": 1}
_VIT_RESIZE = Resize(980, 224, 14)
# Upstream's class cannot be built without these two.
_TINY_VIT = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
_TINY_VAE = {"widths": (32,), "blocks": 1, "channels": 16}


@dataclass(frozen=True)
class _Step:
    pipeline: BagelPipeline
    conditioning: BagelConditioning
    latents: Tensor
    size: int
    references: int

    @torch.no_grad()
    def run(self) -> Tensor:
        return self.pipeline.guided_velocity(self.conditioning, self.latents[None], Step(0, 49, 0.0))[0]

    @torch.no_grad()
    def denoise(self, **given: Any) -> Tensor:
        seen = self.conditioning
        conditioning = BagelConditioning(seen.contexts, seen.grid, seen.markers, Settings(**given))
        return self.pipeline.denoise(conditioning, self.latents[None])


@torch.no_grad()
def step_workloads(
    size: int,
    references: int,
    *,
    reduced: bool,
    layers: int | None,
    device: Any,
    dtype: torch.dtype,
    upstream: Path | None,
    model: str | None,
    compile: bool,
) -> dict[str, Workload]:
    """Each `run` returns the guided velocity for a picture and references of `size` x `size`, at editing defaults."""
    device = torch.device(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        if model:
            transformer = _real_transformer(model, size, layers, device, dtype)
        else:
            transformer = _random_transformer(size, reduced, layers, device, dtype)
        step = _built_in_step(transformer, size, references, device, dtype)
        workloads = {"built-in": Workload(step.run, transformer, step.denoise)}
        if upstream:
            workloads["upstream"] = _upstream_workload(upstream, step, device, dtype)
    if compile:
        transformer.compile_repeated_blocks(dynamic=True)
    return workloads


def _real_transformer(model: str, size: int, layers: int | None, device: torch.device, dtype: torch.dtype) -> Any:
    transformer = dar.load(model, device, dtype).transformer
    if not isinstance(transformer, BagelTransformer):
        raise InputError(f"{model} is not a BAGEL checkpoint.")
    if size > (longest := transformer.config.grid_side * PIXELS_PER_TOKEN):
        raise InputError(f"{model} makes pictures of at most {longest} pixels a side, not {size}.")
    transformer.layers = transformer.layers[:layers]
    transformer.register_to_config(num_hidden_layers=len(transformer.layers))
    return transformer


def _random_transformer(size: int, reduced: bool, layers: int | None, device: torch.device, dtype: torch.dtype) -> Any:
    sizes = (_QUARTER | {"vocab_size": 128} if reduced else {}) | ({"num_hidden_layers": layers} if layers else {})
    with torch.device("meta"):
        transformer = BagelTransformer(**sizes, grid_side=max(64, size // PIXELS_PER_TOKEN))
    fill_randomly(transformer, device, dtype)
    return transformer


def _built_in_step(transformer: Any, size: int, references: int, device: torch.device, dtype: torch.dtype) -> _Step:
    def tokens(side: int, width: int) -> tuple[Tensor, tuple[int, int]]:
        return torch.randn(side * side, width, device=device, dtype=dtype), (side, side)

    side, vit_side = size // PIXELS_PER_TOKEN, _VIT_RESIZE.size((size, size))[0] // _VIT_RESIZE.stride
    config = transformer.config
    pictures = [
        EncodedPicture(tokens(side, config.patch_dim), tokens(vit_side, config.hidden_size)) for _ in range(references)
    ]
    markers = torch.tensor([_MARKERS["start_of_image"], _MARKERS["end_of_image"]], device=device)
    text = [_MARKERS["bos_token_id"], *_PROMPT, _MARKERS["eos_token_id"]]
    contexts = prefill(transformer, [*pictures, text], markers, _BRANCHES)
    latents, grid = tokens(side, config.patch_dim)
    conditioning = BagelConditioning(contexts, grid, markers, Settings())
    return _Step(BagelPipeline(transformer, None, None, None), conditioning, latents.float(), size, references)


def _upstream_workload(checkout: Path, step: _Step, device: torch.device, dtype: torch.dtype) -> Workload:
    code = import_upstream(checkout)
    if device.type != "cuda" or dtype == torch.float32:
        use_pytorch_attention()
    model = _upstream_model(code, step.pipeline.transformer, device, dtype)
    with running_on(device, dtype):
        arguments = _upstream_arguments(code, model, step)
    noise = arguments["packed_init_noises"] = step.latents.cpu()

    def run() -> Tensor:
        quiet = mock.patch.object(sys.modules[type(model).__module__], "tqdm", lambda steps, total: steps)
        with running_on(device, dtype), quiet:
            (latents,) = model.generate_image(**arguments)
        return (noise - latents).to(device)  # The one step goes all the way from 1 to 0.

    return Workload(run, model)


def _upstream_model(code: Any, transformer: Any, device: torch.device, dtype: torch.dtype) -> Any:
    config = {name: value for name, value in transformer.config.items() if not name.startswith("_")}
    vit = _TINY_VIT | {"patch_size": _VIT_RESIZE.stride, "grid_side": _VIT_RESIZE.longest // _VIT_RESIZE.stride}
    model = empty_model(code, Sizes(config, vit, _TINY_VAE))
    del model.language_model.lm_head
    shared = transformer.state_dict(prefix="transformer.")
    weights = {
        name: shared[model_name(name)] if model_name(name) in shared else random_like(name, like, device, dtype)
        for name, like in model.state_dict().items()
    }
    model.load_state_dict(weights, assign=True)
    model.eval().requires_grad_(False)
    # On a GPU upstream needs these hooks to move its inputs. Elsewhere they would only slow it down.
    return model if device.type == "cpu" else dispatch_model(model, {"": device}, force_hooks=True)


def _upstream_arguments(code: Any, model: Any, step: _Step) -> dict[str, Any]:
    """What the inferencer passes to `generate_image` for one step, with the built-in step's keys and values."""
    size, transform, settings = step.size, code.transforms.ImageTransform, Settings()
    inferencer = code.inferencer.InterleaveInferencer(
        model,
        SimpleNamespace(encode=lambda pixels: torch.zeros(1, _TINY_VAE["channels"], size // 8, size // 8)),
        SimpleNamespace(encode=lambda text: _PROMPT),
        transform(size, size, PIXELS_PER_TOKEN, max_pixels=size * size),
        transform(_VIT_RESIZE.longest, _VIT_RESIZE.shortest, _VIT_RESIZE.stride),
        _MARKERS,
    )
    with dar.apply(model):  # The patch has to see a context being filled. What it learns stays with the context.
        no_text = inferencer.init_gen_context()
        for _ in range(step.references):
            no_text = inferencer.update_context_image(Image.new("RGB", (size, size)), no_text)
        full = inferencer.update_context_text("", deepcopy(no_text))
        no_image = inferencer.update_context_text("", inferencer.init_gen_context())
    for branch, context in zip(_BRANCHES, (full, no_text, no_image), strict=True):
        _copy_cache(step.conditioning.contexts[branch], context["past_key_values"])
    inferencer.decode_image = lambda latents, size: None
    guidance = {name: value for name, value in vars(settings).items() if name.startswith("cfg_")}
    with mock.patch.object(model, "generate_image") as generate_image:
        inferencer.gen_image(
            (size, size), full, cfg_text_precontext=no_text, cfg_img_precontext=no_image, num_timesteps=2, **guidance
        )
    return dict(generate_image.call_args.kwargs)


def _copy_cache(context: Context, cache: Any) -> None:
    for layer in range(cache.num_layers if context.length else 0):
        keys, values = context.cache.read(layer, context.length)
        cache.key_cache[layer].copy_(keys)
        cache.value_cache[layer].copy_(values)
