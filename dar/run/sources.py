"""What the loop needs of a model, and the two that have a built-in runtime."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from dar.errors import InputError
from dar.models import load
from dar.models.checkpoints import default_settings, fetch
from dar.models.common import parse_settings
from dar.models.placement import Placement
from dar.run.recipe import Recipe


class Source(ABC):
    """A model, checked but not yet loaded."""

    runtime: str
    settings: dict[str, Any]  # Every setting, with the defaults filled in.

    def __init__(self, recipe: Recipe, placement: Placement) -> None:
        self.recipe, self.placement = recipe, placement

    def check(self, sizes: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Raises if the model cannot take references of these (height, width) sizes."""

    @abstractmethod
    def open(self) -> Any:
        """The pipeline."""

    def host(self, pipeline: Any) -> Any:
        """What to give `dar.apply`."""
        return pipeline

    def draw(
        self, pipeline: Any, prompt: str, references: list[Image.Image], generator: torch.Generator
    ) -> Image.Image:
        return pipeline(prompt=prompt, image=references, generator=generator, **self.settings).images[0]


class _BuiltIn(Source):
    def __init__(self, recipe: Recipe, placement: Placement, schema: Any) -> None:
        super().__init__(recipe, placement)
        self.runtime = "upstream" if recipe.upstream else "built-in"
        self.parsed = parse_settings(schema, default_settings(recipe.model) | dict(recipe.settings))
        self.settings = dataclasses.asdict(self.parsed)

    def open(self) -> Any:
        recipe, placement = self.recipe, self.placement
        device = recipe.device if placement.spread else placement.device
        return load(recipe.model, device, placement.dtype, offload=placement.offload, quantize=placement.quantize)


class OmniGen2Source(_BuiltIn):
    def __init__(self, recipe: Recipe, placement: Placement) -> None:
        from dar.models.omnigen2.settings import Settings

        super().__init__(recipe, placement, Settings)
        self.parsed.output_sizes([])
        if recipe.upstream:
            _refuse_beside_upstream(compile=recipe.compile, attention=recipe.attention, quantize=recipe.quantize)

    def check(self, sizes: Sequence[tuple[int, int]]) -> None:
        self.parsed.reference_sizes(sizes)

    def open(self) -> Any:
        if not self.recipe.upstream:
            return super().open()
        from dar.models.omnigen2 import HUB_FILES
        from dar.run.upstream_omnigen2 import import_checkout, open_upstream_omnigen2

        code = import_checkout(self.recipe.upstream)
        pipeline = open_upstream_omnigen2(code, fetch(self.recipe.model, HUB_FILES), self.placement.dtype)
        self.placement.apply(pipeline)
        return pipeline

    def draw(
        self, pipeline: Any, prompt: str, references: list[Image.Image], generator: torch.Generator
    ) -> Image.Image:
        if not self.recipe.upstream:
            return super().draw(pipeline, prompt, references, generator)
        from dar.run.upstream_omnigen2 import draw

        return draw(pipeline, prompt, references, generator, self.parsed)


class BagelSource(_BuiltIn):
    def __init__(self, recipe: Recipe, placement: Placement) -> None:
        from dar.models.bagel.settings import Settings

        super().__init__(recipe, placement, Settings)
        if recipe.upstream:
            from dar.run import upstream_bagel

            upstream_bagel.require_hardware(placement.device, placement.dtype)
            _refuse_beside_upstream(
                compile=recipe.compile,
                attention=recipe.attention,
                quantize=recipe.quantize,
                offload=recipe.offload,
                device=placement.spread,
            )

    def open(self) -> Any:
        from dar.models.bagel import HUB_FILES
        from dar.models.bagel.checkpoint import read_sizes
        from dar.models.bagel.request import check_size

        folder = fetch(self.recipe.model, HUB_FILES)
        check_size(self.parsed, read_sizes(folder).transformer["grid_side"])  # From the header, before 29 GB are read.
        if not self.recipe.upstream:
            return super().open()
        from dar.run.upstream_bagel import open_upstream_bagel

        return open_upstream_bagel(self.recipe.upstream, folder, self.placement.device, self.placement.dtype)

    def host(self, pipeline: Any) -> Any:
        return pipeline.model if self.recipe.upstream else pipeline


def _refuse_beside_upstream(**flags: Any) -> None:
    if given := [f"--{name}" for name, value in flags.items() if value]:
        raise InputError(f"{' and '.join(given)} as given needs the built-in runtime. Leave out that, or --upstream.")
