"""One guided denoising step of OmniGen2, in the built-in runtime and in upstream's code, on the same weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dar
from benchmarks.harness import Workload
from benchmarks.weights import fill_randomly
from dar.layout import Pass, Step, spans_from_grids
from dar.models.omnigen2.conditioning import OmniGen2Conditioning
from dar.models.omnigen2.layers import position_ids, rotations
from dar.models.omnigen2.model import OmniGen2Transformer
from dar.models.omnigen2.pipeline import OmniGen2Pipeline
from dar.models.omnigen2.settings import Settings
from dar.models.omnigen2.upstream import import_checkout
from dar.patches.handle import patch_on

_QUARTER = {"hidden_size": 720, "num_attention_heads": 6, "num_kv_heads": 2}
_TEXT_TOKENS, _TIME = 50, 0.25


def step_workloads(
    size: int,
    references: int,
    *,
    reduced: bool,
    layers: int | None,
    device: torch.device,
    dtype: torch.dtype,
    upstream: Path | None,
    model: str | None,
    compile: bool,
) -> dict[str, Workload]:
    """With `layers=1`, one joint layer on the whole sequence in place of a step."""
    torch.manual_seed(0)
    if model:
        ours = dar.load(model, device, dtype).transformer
        ours.layers = ours.layers[:layers]
        ours.register_to_config(num_layers=len(ours.layers))
    else:
        depth = {"num_layers": layers, "num_refiner_layers": 0} if layers else {}
        with torch.device("meta"):
            ours = OmniGen2Transformer(**(_QUARTER if reduced else {}) | depth)
        fill_randomly(ours, device, dtype)
    theirs = _upstream_model(upstream, ours) if upstream else None
    runs = (_one_layer if layers == 1 else _one_step)(ours, theirs, size, references, device, dtype)
    if compile:
        ours.compile_repeated_blocks(dynamic=True)
    workloads = {"built-in": Workload(torch.no_grad()(runs[0]), ours, partial(_denoise, ours, size, references))}
    return workloads | ({"upstream": Workload(torch.no_grad()(runs[1]), theirs)} if theirs else {})


def _upstream_model(checkout: Path, ours: Any) -> Any:
    config = {name: value for name, value in ours.config.items() if not name.startswith("_")}
    model_class = import_checkout(checkout).transformer.OmniGen2Transformer2DModel
    with torch.device("meta"):
        theirs = model_class(**config)
    theirs.load_state_dict(ours.state_dict(), assign=True)
    return theirs.eval().requires_grad_(False)


def _upstream_tables(theirs: Any) -> list[Tensor]:
    return theirs.rope_embedder.get_freqs_cis(theirs.config.axes_dim_rope, theirs.config.axes_lens, theta=10000)


def _inputs(ours: Any, size: int, count: int) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """Noise, the prompt, the negative prompt and the references."""
    like = {"device": ours.device, "dtype": ours.dtype}
    latents, *references = torch.randn(count + 1, ours.config.in_channels, size // 8, size // 8, **like)
    prompt, negative = torch.randn(2, 1, _TEXT_TOKENS, ours.config.text_feat_dim, **like)
    return latents, prompt, negative, references


@torch.no_grad()
def _denoise(ours: Any, size: int, count: int, **given: Any) -> Tensor:
    settings, (latents, *seen) = Settings(**given), _inputs(ours, size, count)
    times = torch.linspace(0, 1, settings.num_inference_steps + 1).tolist()
    conditioning = OmniGen2Conditioning(*seen, settings, times, (size, size))
    return OmniGen2Pipeline(ours, None, None, None).denoise(conditioning, latents[None])


def _one_step(
    ours: Any, theirs: Any, size: int, count: int, device: torch.device, dtype: torch.dtype
) -> list[Callable[[], Tensor]]:
    latents, prompt, negative, references = _inputs(ours, size, count)
    settings, time = Settings(), torch.tensor([_TIME], dtype=dtype)
    conditioning = OmniGen2Conditioning(prompt, negative, references, settings, [_TIME, 1.0], (size, size))
    pipeline, step = OmniGen2Pipeline(ours, None, None, None), Step(0, settings.num_inference_steps, _TIME)
    mask = torch.ones(1, _TEXT_TOKENS, dtype=torch.long, device=device)
    if mask.is_meta:  # It holds no values, and upstream reads the text's length from it.
        mask.sum = lambda *_, **__: torch.tensor([_TEXT_TOKENS])
    tables, time_on_device = theirs and _upstream_tables(theirs), time.to(device)

    def upstream_step() -> Tensor:
        full, pictures, nothing = (
            theirs(latents[None], time_on_device, text, tables, mask, ref_image_hidden_states=shown)
            for text, shown in ((prompt, [references]), (negative, [references]), (negative, None))
        )
        text_scale, image_scale = settings.text_guidance_scale, settings.image_guidance_scale
        return nothing + image_scale * (pictures - nothing) + text_scale * (full - pictures)

    return [lambda: pipeline.guided_velocity(conditioning, latents[None], step), upstream_step]


def _one_layer(
    ours: Any, theirs: Any, size: int, count: int, device: torch.device, dtype: torch.dtype
) -> list[Callable[[], Tensor]]:
    config, grids = ours.config, [(size // 16, size // 16)] * (count + 1)
    *spans, target = spans_from_grids(_TEXT_TOKENS, grids)
    tokens = torch.randn(1, target.stop, config.hidden_size, device=device, dtype=dtype)
    time = torch.randn(1, min(config.hidden_size, 1024), device=device, dtype=dtype)
    rotation = rotations(position_ids(_TEXT_TOKENS, grids, config.axes_lens), config.axes_dim_rope, device)[None]
    mask, complex_rotation = torch.ones_like(tokens[..., 0], dtype=torch.bool), torch.view_as_complex(rotation.double())

    def layer(model: Any, *arguments: Tensor) -> Tensor:
        """Outside its model, a layer needs its patch told the layout."""
        if patch := patch_on(model):
            patch.begin([Pass(dar.Layout(target, spans), _TIME)])
        output = model.layers[0](tokens, *arguments)
        if patch:
            patch.end(completed=True)
        return output

    activated = torch.nn.functional.silu(time)
    return [lambda: layer(ours, rotation, activated), lambda: layer(theirs, mask, complex_rotation, time)]
