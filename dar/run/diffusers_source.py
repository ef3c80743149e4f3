"""Generating with diffusers' own multi-reference pipelines."""

import inspect
import math
import typing
import warnings
from collections.abc import Sequence
from typing import Any

import diffusers
import pydantic
import torch
import transformers
from PIL import Image

from dar.errors import InputError, UnsupportedError
from dar.models.checkpoints import components, download, fetch
from dar.models.common import check_output_size, check_text, to_picture
from dar.models.placement import Placement
from dar.models.weights import from_pretrained, read_config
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
        # Qwen guides only if it has a negative prompt, and its model card gives a space.
        defaults = {"negative_prompt": " "} if name.startswith("Qwen") else {}
        self.settings = _settings(self._class, defaults | dict(recipe.settings))
        side = math.isqrt(max(0, self.settings.get("max_area") or 1024**2))
        check_output_size(side, side)
        check_output_size(self.settings["height"] or side, self.settings["width"] or side)
        distilled = read_config(fetch(recipe.model, ["model_index.json"]) / "model_index.json").get("is_distilled")
        if distilled and "num_inference_steps" not in recipe.settings and self.settings["num_inference_steps"] > 4:
            warnings.warn(
                f"This klein is distilled for 4 steps, but the default is {self.settings['num_inference_steps']}. "
                "Add --set num_inference_steps=4 --set guidance_scale=1.",
                stacklevel=1,
            )

    def check(self, sizes: Sequence[tuple[int, int]]) -> None:
        for number, size in enumerate(sizes, 1):
            if self._name.startswith("Flux2") and (min(size) < 64 or max(size) > 8 * min(size)):
                raise InputError(
                    f"Reference {number} is {size[1]}x{size[0]}. FLUX.2 needs sides of at least 64 pixels, "
                    "the longer at most 8 times the shorter."
                )

    def open(self) -> Any:
        folder, dtype, models = download(self.recipe.model), self.placement.dtype, {}
        for part, (library, name) in components(folder).items():
            part_class = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), name, None)
            if not isinstance(part_class, type):
                raise UnsupportedError(
                    f"{folder}: neither diffusers nor transformers has {library}.{name}. Upgrade them."
                )
            if issubclass(part_class, torch.nn.Module):
                models[part] = from_pretrained(part_class, folder / part, dtype)
        try:
            pipeline = self._class.from_pretrained(folder, use_safetensors=True, **models)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.recipe.model} cannot be loaded: {error}") from error
        self.placement.apply(pipeline)
        return pipeline

    def draw(
        self, pipeline: Any, prompt: str, references: list[Image.Image], generator: torch.Generator
    ) -> Image.Image:
        for text in (prompt, *self.settings.values()):
            if isinstance(text, str):
                check_text(text)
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
            annotation = parameters[name].annotation
            if annotation in (tuple[int], typing.Tuple[int]):  # noqa: UP006  (diffusers means any number of them.)
                annotation, value = tuple[int, ...], [value] if isinstance(value, int) else value
            if value is not None and annotation is not inspect.Parameter.empty:
                given[name] = pydantic.TypeAdapter(annotation).validate_python(value)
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
