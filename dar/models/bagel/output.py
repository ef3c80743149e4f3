"""What a BAGEL call returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

from dar.models.common import require_finite

StepCallback = Callable[[Any, int, float, dict[str, Tensor]], dict[str, Tensor] | None]


@dataclass
class BagelOutput(BaseOutput):
    """`images` holds the one picture; `thought` is what the model wrote in think mode."""

    images: Any
    thought: str | None = None


def after_step(callback: StepCallback | None, pipeline: object, step: int, timestep: float, latents: Tensor) -> Tensor:
    """Calls back as diffusers does, and returns the (patches, channels) latents to go on with."""
    changed = callback(pipeline, step, timestep, {"latents": latents[None]}) if callback else None
    return changed["latents"][0] if changed and "latents" in changed else latents


def as_images(latents: Tensor, decode: Callable[[Tensor], Tensor], output_type: str, dtype: torch.dtype) -> Any:
    """`decode` turns the latent patches into (3, height, width) pixels from -1 to 1. `dtype` is the model's."""
    require_finite(latents, dtype)
    if output_type == "latent":
        return latents[None]
    pixels = decode(latents)
    require_finite(pixels, dtype)
    pixels = (pixels / 2 + 0.5).clamp(0, 1)
    if output_type == "pt":
        return pixels[None]
    pixels = pixels.permute(1, 2, 0)
    if output_type == "np":
        return pixels[None].cpu().numpy()
    return [Image.fromarray((pixels * 255).to(torch.uint8).cpu().numpy())]  # Truncated, as upstream does.
