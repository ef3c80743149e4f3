"""Builds the pipeline from a folder in the official format."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import nn

from dar.models.bagel.checkpoint import MODEL_FILE, TOKENIZER_FILE, VAE_FILE, Sizes, read_sizes
from dar.models.bagel.names import model_name, vae_name
from dar.models.bagel.pipeline import BagelPipeline
from dar.models.bagel.tokenizer import BagelTokenizer
from dar.models.bagel.transformer import BagelTransformer
from dar.models.bagel.vae import build_vae
from dar.models.bagel.vision import BagelVision
from dar.models.placement import Placement
from dar.models.weights import match_weights


def load_pipeline(folder: Path, placement: Placement) -> BagelPipeline:
    """The VAE stays in float32, as upstream's does."""
    sizes = read_sizes(folder)
    tokenizer = BagelTokenizer(folder / TOKENIZER_FILE)
    models, vae = empty_models(sizes), empty_vae(sizes)
    weights = match_weights(models, [folder / MODEL_FILE], model_name)
    vae_weights = match_weights(vae, [folder / VAE_FILE], partial(vae_name, levels=len(sizes.vae["widths"])))
    placement.fill(vae, vae_weights, "vae", torch.float32)
    for linear in _linears(vae):
        linear.weight = nn.Parameter(linear.weight.flatten(1), requires_grad=False)
    for part in ("vit", "transformer"):
        own = {name.partition(".")[2]: tensor for name, tensor in weights.items() if name.startswith(f"{part}.")}
        placement.fill(models[part], own, part)
    return BagelPipeline(models.transformer, models.vit, vae, tokenizer, str((folder / MODEL_FILE).absolute()))


def empty_models(sizes: Sizes) -> Any:
    """The two components that share ema.safetensors, on the meta device."""
    with torch.device("meta"):
        return nn.ModuleDict({"transformer": BagelTransformer(**sizes.transformer), "vit": BagelVision(**sizes.vit)})


def empty_vae(sizes: Sizes) -> AutoencoderKL:
    """On the meta device and in the file's shapes, where the attention's linear layers are 1x1 convolutions."""
    with torch.device("meta"):
        vae = build_vae(**sizes.vae)
    for linear in _linears(vae):
        linear.weight = nn.Parameter(linear.weight[..., None, None])
    return vae


def _linears(vae: AutoencoderKL) -> list[nn.Linear]:
    return [module for module in vae.modules() if isinstance(module, nn.Linear)]
