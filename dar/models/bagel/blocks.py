"""The kinds of token block that the transformer takes."""

from dataclasses import dataclass

from torch import Tensor

from dar.layout import Step
from dar.models.bagel.context import Context
from dar.models.bagel.grid import Grid
from dar.models.bagel.plan import Plan


@dataclass(frozen=True)
class Text:
    """Token ids to read after `context`."""

    context: Context
    ids: Tensor


@dataclass(frozen=True)
class Reference:
    """Picture number `image` to read after `context`: its latent patches or, if not `latent`, its ViT tokens."""

    context: Context
    tokens: Tensor
    grid: Grid
    markers: Tensor
    image: int
    latent: bool


@dataclass(frozen=True)
class Target:
    """The noisy latent patches of the picture being made, after each context of `plan`."""

    plan: Plan
    latents: Tensor
    grid: Grid
    markers: Tensor
    timestep: float
    step: Step | None = None
