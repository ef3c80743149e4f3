"""The timesteps, and how the velocities of the guidance branches become one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dar.models.bagel.settings import Settings

FULL, NO_TEXT, NO_IMAGE = "full", "no_text", "no_image"


def timesteps(settings: Settings) -> Tensor:
    """From 1 (noise) to 0, on the CPU. There is one step between each two."""
    even = torch.linspace(1, 0, settings.num_timesteps, dtype=torch.float32, device="cpu")
    return settings.timestep_shift * even / (1 + (settings.timestep_shift - 1) * even)


def branches_per_step(settings: Settings) -> list[tuple[str, ...]]:
    """The branches whose velocity each step needs."""
    guided: tuple[str, ...] = (FULL,)
    if settings.cfg_text_scale > 1:
        guided = (FULL, NO_TEXT, NO_IMAGE) if settings.cfg_img_scale > 1 else (FULL, NO_TEXT)
    low, high = settings.cfg_interval
    starts = timesteps(settings)[:-1]  # Compared in float32, so that a timestep can lie exactly on an end.
    return [guided if inside else (FULL,) for inside in ((starts > low) & (starts <= high)).tolist()]


def guide(velocities: Mapping[str, Tensor], settings: Settings) -> Tensor:
    """Mixes (tokens, channels) velocities, given for one entry of `branches_per_step`."""
    full = velocities[FULL]
    if NO_TEXT not in velocities:
        return full

    def away_from_image(velocity: Tensor) -> Tensor:
        if NO_IMAGE not in velocities:
            return velocity
        return torch.lerp(velocities[NO_IMAGE], velocity, settings.cfg_img_scale)

    def no_longer_than_full(velocity: Tensor) -> Tensor:
        axes = (0, 1) if settings.cfg_renorm_type == "global" else (1,)
        limit, length = (torch.linalg.vector_norm(each, dim=axes, keepdim=True) for each in (full, velocity))
        return velocity * (limit / (length + 1e-8)).clamp(settings.cfg_renorm_min, 1)

    away_from_text = torch.lerp(velocities[NO_TEXT], full, settings.cfg_text_scale)
    if settings.cfg_renorm_type == "text_channel":
        return away_from_image(no_longer_than_full(away_from_text))
    return no_longer_than_full(away_from_image(away_from_text))
