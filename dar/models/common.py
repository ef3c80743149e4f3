"""What the built-in pipelines do alike with their arguments and results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pydantic
import torch
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image

from dar.errors import InputError, NonFiniteError, bullets
from dar.images import MAX_PIXELS, Picture, open_picture

T = TypeVar("T")


def parse_settings(schema: type[T], values: Mapping[str, Any]) -> T:
    """`values` as an instance of a pydantic dataclass. One error lists every bad or unknown setting."""
    known = [field.name for field in dataclasses.fields(schema)]  # type: ignore[arg-type]
    if unknown := sorted(set(values) - set(known)):
        raise InputError(f"Unknown setting {', '.join(unknown)}. The settings are {', '.join(known)}.")
    try:
        return schema(**values)
    except pydantic.ValidationError as error:
        raise InputError(f"Bad settings:{bullets(_describe(problem) for problem in error.errors())}") from None


def _describe(problem: Any) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    return f"{problem['loc'][0]}={problem['input']!r}: {message}" if problem["loc"] else message


def check_text(text: str) -> str:
    """A lone surrogate, as a shell in another encoding leaves it, would crash the tokenizer."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"Character {error.start + 1} of the text {text!r} is not valid Unicode.") from error
    return text


def check_output_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise InputError(
            f"An output of {width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels. Ask for less."
        )


def open_pictures(image: Picture | Sequence[Picture] | None) -> list[Image.Image]:
    if image is None:
        return []
    return [open_picture(one) for one in (image if isinstance(image, list | tuple) else [image])]  # type: ignore[arg-type]


def draw_noise(
    shape: Sequence[int], generator: torch.Generator | None, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    """Drawn on the generator's device, so that a CPU generator gives the same noise everywhere."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise InputError(
            f"generator must be one torch.Generator, as in torch.Generator().manual_seed(0): {generator!r}"
        )
    return randn_tensor(tuple(shape), generator=generator, device=device, dtype=dtype)


def require_finite(values: torch.Tensor, dtype: torch.dtype | None = None) -> None:
    """`dtype` is the one that the model computed in, if `values` has another."""
    if not values.isfinite().all():
        raise NonFiniteError(dtype or values.dtype)


def to_picture(pixels: np.ndarray, dtype: torch.dtype) -> Image.Image:
    """From (height, width, 3) in 0 to 1. Other pipelines would turn NaN into a black picture."""
    if not np.isfinite(pixels).all():
        raise NonFiniteError(dtype)
    return Image.fromarray((pixels * 255).round().astype(np.uint8))
