"""A call's inputs, checked and put in order before any weight is used."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from dar.errors import InputError
from dar.images import Picture, open_picture
from dar.models.bagel.grid import Grid
from dar.models.bagel.resize import Fit
from dar.models.bagel.settings import Settings
from dar.models.bagel.vae import PIXELS_PER_TOKEN
from dar.models.common import check_text, open_pictures, parse_settings

# The model's fixed input, to the byte, from ByteDance-Seed/Bagel (Apache-2.0).
THINK_INSTRUCTION = (
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, "
    "i.e. <think> planning process here </think> image here"
)
OUTPUT_TYPES = ("pil", "np", "pt", "latent")
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".avif", ".heic", ".tif", ".tiff", ".bmp", ".gif")


@dataclass(frozen=True)
class Request:
    """
    Attributes:
        items: Texts and RGB pictures in the order they are read. The pictures are not resized yet.
        vae_fit: Resizes a picture for the VAE.
        grid: The latent patches of the picture to make.
    """

    items: list[str | Image.Image]
    settings: Settings
    vae_fit: Fit
    grid: Grid


def make_request(
    prompt: str | None,
    image: Picture | Sequence[Picture] | None,
    inputs: Sequence[Picture] | None,
    generator: object,
    output_type: str,
    options: Mapping[str, Any],
    grid_side: int,
) -> Request:
    settings = parse_settings(Settings, options)
    if output_type not in OUTPUT_TYPES:
        raise InputError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}, not {output_type!r}.")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise InputError(f"generator must be one torch.Generator, not {generator!r}.")
    longest = grid_side * PIXELS_PER_TOKEN
    check_size(settings, grid_side)
    items = _items(prompt, image, inputs)
    if not isinstance(items[-1], str) and not settings.think and settings.cfg_text_scale > 1:
        warnings.warn(
            "The inputs end with a picture, so BAGEL has no text to guide by and cfg_text_scale does nothing. "
            "Put the instruction last.",
            stacklevel=4,
        )
    fit = Fit(longest, settings.vae_min_size, PIXELS_PER_TOKEN)
    sizes = [(item.height, item.width) for item in items if isinstance(item, Image.Image)]
    if settings.height and settings.width:
        height, width = settings.height, settings.width
    else:
        height, width = fit.size(sizes[-1]) if sizes else (longest, longest)
    return Request(items, settings, fit, (height // PIXELS_PER_TOKEN, width // PIXELS_PER_TOKEN))


def check_size(settings: Settings, grid_side: int) -> None:
    if max(settings.height or 0, settings.width or 0) > (longest := grid_side * PIXELS_PER_TOKEN):
        raise InputError(
            f"This BAGEL checkpoint makes pictures of at most {longest} pixels a side, "
            f"not height={settings.height}, width={settings.width}."
        )


def check_length(request: Request, count_tokens: Callable[[str], int], limit: int) -> None:
    """The limit is on rotary positions, of which a picture takes two."""
    settings = request.settings
    positions = sum(count_tokens(item) if isinstance(item, str) else 2 for item in request.items)
    if settings.think:
        positions += count_tokens(THINK_INSTRUCTION) + settings.max_think_token_n
    if positions >= limit:
        raise InputError(
            f"The texts{' and max_think_token_n' if settings.think else ''} come to {positions} tokens, "
            f"and BAGEL reads fewer than {limit}. Shorten them."
        )


def _items(prompt: object, image: Any, inputs: object) -> list[str | Image.Image]:
    if inputs is None:
        if not isinstance(prompt, str):
            raise InputError(f"prompt must be one string, not {prompt!r}. BAGEL makes one picture a call.")
        return [*open_pictures(image), check_text(prompt)]
    if prompt is not None or image is not None:
        raise InputError("Give either inputs=[...], or prompt and image, but not both.")
    listed = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else []
    if not listed:
        raise InputError(f"inputs must be a list of one or more texts and pictures, not {inputs!r}.")
    for item in listed:
        if isinstance(item, str) and item.lower().endswith(_PICTURE_SUFFIXES) and _is_a_path(item):
            raise InputError(f"In inputs a str is text, but {item!r} names a picture. Give it as a pathlib.Path.")
    return [check_text(item) if isinstance(item, str) else open_picture(item) for item in listed]


def _is_a_path(text: str) -> bool:
    # Unlike Path.is_file, this takes a text too long to be a file name.
    return len(text.split()) == 1 or os.path.isfile(text)  # noqa: PTH113
