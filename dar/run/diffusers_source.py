"""Generating with diffusers' own multi-reference pipelines."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import diffusers
import pydantic
import torch
from PIL import Image

from dar.errors import InputError, UnsupportedError
from dar.models.checkpoints import local_folder
from dar.models.common import to_picture
from dar.models.placement import Placement
from dar.run.recipe import Recipe
from dar.run.sources import Source

# These take one reference, and read a list as a batch.
_ONE_REFERENCE = ("FluxKontextPipeline", "QwenImageEditPipeline")
_OMNIGEN = "OmniGenPipeline"
_PIPELINES = (
    "Flux2Pipeline",
    "Flux2KleinPipeline",
    "Flux2KleinKVPipeline",
    "QwenImageEditPlusPipeline",
    *_ONE_REFERENCE,
    _OMNIGEN,
)
_NOT_SETTINGS = ("self", "prompt", "image", "input_images", "generator", "latents", "output_type", "return_dict")
_NOT_SETTINGS_PARTS = ("embeds", "callback", "per_prompt", "ip_adapter")


class DiffusersSource(Source):
    runtime = "diffusers"

    def __init__(self, recipe: Recipe, placement: Placement, name: str) -> None:
        super().__init__(recipe, placement)
        if name not in _PIPELINES:
            raise UnsupportedError(
                f"{recipe.model} holds a {name}. dar generate runs OmniGen2, BAGEL, {', '.join(_PIPELINES)}."
            )
        if not hasattr(diffusers, name):
            raise UnsupportedError(f"diffusers {diffusers.__version__} has no {name}. Upgrade it.")
        if recipe.upstream:
            raise InputError(f"--upstream is for OmniGen2 and BAGEL, and {recipe.model} holds a {name}.")
        self._name, self._class = name, getattr(diffusers, name)
        self.settings = _settings(self._class, dict(recipe.settings))

    def check(self, sizes: Sequence[tuple[int, int]]) -> None:
        for number, size in enumerate(sizes, 1):
            if self._name.startswith("Flux2") and (min(size) < 64 or max(size) > 8 * min(size)):
                raise InputError(
                    f"Reference {number} is {size[1]}x{size[0]}. FLUX.2 needs sides of at least 64 pixels, "
                    "the longer at most 8 times the shorter."
                )

    def open(self) -> Any:
        model = local_folder(self.recipe.model) or self.recipe.model
        try:
            pipeline = self._class.from_pretrained(model, torch_dtype=self.placement.dtype, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.recipe.model} cannot be loaded from safetensors files: {error}") from error
        self.placement.apply(pipeline)
        return pipeline

    def draw(
        self, pipeline: Any, prompt: str, references: list[Image.Image], generator: torch.Generator
    ) -> Image.Image:
        pictures: dict[str, Any] = {"image": references or None}
        if self._name == _OMNIGEN:
            prompt, pictures = _with_placeholders(prompt, len(references)), {"input_images": references or None}
        elif self._name in _ONE_REFERENCE and references:
            if len(references) > 1:
                warnings.warn(f"{self._name} takes one reference, so it gets them side by side in one.", stacklevel=1)
            pictures = {"image": _side_by_side(references)}
        output = pipeline(prompt=prompt, generator=generator, output_type="np", **pictures, **self.settings)
        return to_picture(output.images[0], self.placement.dtype)


def _settings(pipeline_class: Any, given: dict[str, Any]) -> dict[str, Any]:
    parameters = {
        name: parameter
        for name, parameter in inspect.signature(pipeline_class.__call__).parameters.items()
        if name not in _NOT_SETTINGS and not any(part in name for part in _NOT_SETTINGS_PARTS)
    }
    if unknown := sorted(set(given) - set(parameters)):
        raise InputError(f"Unknown setting {', '.join(unknown)}. The settings are {', '.join(parameters)}.")
    for name, value in given.items():
        try:
            if value is not None and parameters[name].annotation is not inspect.Parameter.empty:
                given[name] = pydantic.TypeAdapter(parameters[name].annotation).validate_python(value)
        except pydantic.ValidationError as error:
            raise InputError(f"Bad setting {name}={value!r}: {error.errors()[0]['msg']}.") from None
    return {name: parameter.default for name, parameter in parameters.items()} | given


def _with_placeholders(prompt: str, count: int) -> str:
    """OmniGen v1 finds its references by these marks in the prompt."""
    if "<|image_" in prompt:
        return prompt
    return "".join(f"<img><|image_{number}|></img> " for number in range(1, count + 1)) + prompt


def _side_by_side(pictures: list[Image.Image]) -> Image.Image:
    height = min(picture.height for picture in pictures)
    widths = [max(1, round(picture.width * height / picture.height)) for picture in pictures]
    strip = Image.new("RGB", (sum(widths), height))
    for index, picture in enumerate(pictures):
        strip.paste(picture.resize((widths[index], height), Image.Resampling.LANCZOS), (sum(widths[:index]), 0))
    return strip
