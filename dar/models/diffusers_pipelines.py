"""The adapter for diffusers' own multi-reference pipelines."""

import inspect
import math
import typing
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import pydantic
import torch
import transformers
from PIL import Image

from dar.errors import InputError, UnsupportedError
from dar.images import check_size
from dar.layout import side_by_side_sizes
from dar.models.adapters import Adapter
from dar.models.arguments import check_text
from dar.models.checkpoints import components, read_index
from dar.models.weights import from_pretrained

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


class DiffusersAdapter(Adapter):
    runtime = "diffusers"

    def __post_init__(self) -> None:
        if self.kind not in _PIPELINES:
            raise UnsupportedError(
                f"{self.model or 'The model'} is a {self.kind}. dar runs OmniGen2, BAGEL, {', '.join(_PIPELINES)}."
            )
        if not hasattr(diffusers, self.kind):
            raise UnsupportedError(f"diffusers {diffusers.__version__} has no {self.kind}. Upgrade it.")
        if self.upstream:
            raise InputError(f"--upstream is for OmniGen2 and BAGEL, and {self.model} holds a {self.kind}.")
        self._class, self.side_by_side = getattr(diffusers, self.kind), self.kind in _ONE_REFERENCE
        self._distilled = (read_index(self.model) if self.loaded is None else self.loaded.config).get("is_distilled")

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # Qwen guides only if it has a negative prompt, and its model card gives a space.
        defaults = {"negative_prompt": " "} if self.kind.startswith("Qwen") else {}
        settings = _parse_settings(self._class, {**defaults, **given})
        self._check_settings(settings)
        return settings

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        side = math.isqrt(max(0, settings.get("max_area") or 1024**2))
        for height, width in ((side, side), (settings["height"] or side, settings["width"] or side)):
            check_size(width, height, "The output")
        for text in (value for value in settings.values() if isinstance(value, str)):
            check_text(text)

    def check(self, settings: Mapping[str, Any], sizes: Sequence[tuple[int, int]]) -> None:
        self._check_settings(settings)
        if self._distilled and self.steps(settings) == 50:
            warnings.warn(
                "This klein is distilled for 4 steps, and 50 is diffusers' default. "
                "Add --set num_inference_steps=4 --set guidance_scale=1.",
                stacklevel=1,
            )
        for number, size in enumerate(sizes, 1):
            if self.kind.startswith("Flux2") and (min(size) < 64 or max(size) > 8 * min(size)):
                raise InputError(
                    f"Reference {number} is {size[1]}x{size[0]}. FLUX.2 needs sides of at least 64 pixels, "
                    "the longer at most 8 times the shorter."
                )

    def steps(self, settings: Mapping[str, Any]) -> int:
        return len(settings.get("sigmas") or settings.get("timesteps") or ()) or settings["num_inference_steps"]

    def with_steps(self, settings: Mapping[str, Any], steps: int) -> dict[str, Any]:
        schedules = {name: None for name in ("sigmas", "timesteps") if name in settings}
        return {**settings, **schedules, "num_inference_steps": steps}

    def _load(self, folder: Path) -> Any:
        models = {}
        for part, (library, name) in components(folder).items():
            part_class = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), name, None)
            if not isinstance(part_class, type):
                raise UnsupportedError(
                    f"{folder}: neither diffusers nor transformers has {library}.{name}. Upgrade them."
                )
            if issubclass(part_class, torch.nn.Module):
                models[part] = from_pretrained(part_class, folder / part, self.placement.dtype)
        try:
            pipeline = self._class.from_pretrained(folder, use_safetensors=True, **models)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.model} cannot be loaded: {error}") from error
        self.placement.apply(pipeline)
        return pipeline

    def _call(self, pipeline: Any, prompt: str, references: list[Image.Image], **arguments: Any) -> Image.Image:
        pictures: dict[str, Any] = {"image": references or None}
        if self.kind == _OMNIGEN:
            prompt, pictures = _with_placeholders(prompt, len(references)), {"input_images": references or None}
        elif self.side_by_side and references:
            if len(references) > 1:
                warnings.warn(f"{self.kind} takes one reference, so it gets them side by side in one.", stacklevel=1)
            pictures = {"image": join_side_by_side(references)}
        return self._to_picture(
            pipeline(prompt=check_text(prompt), output_type="np", **pictures, **arguments).images[0]
        )


def _parse_settings(pipeline_class: Any, given: dict[str, Any]) -> dict[str, Any]:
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


def join_side_by_side(pictures: list[Image.Image]) -> Image.Image:
    (height, *_), widths = zip(*side_by_side_sizes([picture.size[::-1] for picture in pictures]), strict=True)
    strip = Image.new("RGB", (sum(widths), height))
    for index, picture in enumerate(pictures):
        strip.paste(picture.resize((widths[index], height), Image.Resampling.LANCZOS), (sum(widths[:index]), 0))
    return strip
