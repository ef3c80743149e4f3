"""Reads a request's texts and pictures into the context of each guidance branch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dar.models.bagel.blocks import Reference, Text
from dar.models.bagel.context import Context
from dar.models.bagel.grid import Grid
from dar.models.bagel.guidance import FULL, NO_IMAGE, NO_TEXT
from dar.models.bagel.transformer import BagelTransformer


@dataclass(frozen=True)
class EncodedPicture:
    latents: tuple[Tensor, Grid]
    vit_tokens: tuple[Tensor, Grid]


Item = list[int] | EncodedPicture


def read_ids(transformer: BagelTransformer, context: Context, ids: list[int], device: torch.device) -> Context:
    return transformer(Text(context, torch.tensor(ids, device=device)))[0]


def prefill(
    transformer: BagelTransformer, items: Sequence[Item], markers: Tensor, wanted: Collection[str]
) -> dict[str, Context]:
    """Branches that have read the same get the same context, and so are computed once."""
    full = no_text = Context()
    pictures = 0
    for item in items:
        if isinstance(item, EncodedPicture):
            full = transformer(Reference(full, *item.latents, markers, pictures, latent=True))
            full = no_text = transformer(Reference(full, *item.vit_tokens, markers, pictures, latent=False))
            pictures += 1
        else:
            no_text, full = full, read_ids(transformer, full, item, markers.device)
    contexts = {FULL: full, NO_TEXT: no_text}
    if NO_IMAGE in wanted:
        no_image = full
        if pictures:
            no_image = Context()
            for ids in (item for item in items if isinstance(item, list)):
                no_image = read_ids(transformer, no_image, ids, markers.device)
        contexts[NO_IMAGE] = no_image
    return contexts
