"""One model with or without DAR, from a prompt and references to a picture."""

import dataclasses
import json
import os
import time
import warnings
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from dar.config import Config
from dar.errors import InputError, NotAppliedError, UnsupportedError
from dar.models.checkpoints import BAGEL, OMNIGEN2, fingerprint, identify, local_folder
from dar.models.placement import Placement
from dar.patches import EmptyIntervalWarning, Handle, apply, backend_used
from dar.run.diffusers_source import DiffusersSource
from dar.run.recipe import Recipe
from dar.run.sources import BagelSource, OmniGen2Source, Source
from dar.trace import Trace

OUT_OF_MEMORY = (
    "out of memory. Try --offload model, then --offload group or --quantize int8; "
    "--device balanced to spread over several GPUs; or smaller pictures."
)


class Painter:
    """Making one checks the recipe and reads no weights. `open` loads the model."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        placement = Placement.choose(_own_device(recipe.device), recipe.dtype, recipe.offload, recipe.quantize)
        kind = identify(recipe.model)
        sources = {OMNIGEN2: OmniGen2Source, BAGEL: BagelSource}
        self.source: Source = (
            sources[kind](recipe, placement) if kind in sources else DiffusersSource(recipe, placement, kind)
        )
        self._pipeline: Any = None
        self._handle: Handle | None = None
        self.load_seconds = 0.0

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.recipe.model)

    def defaults(self) -> dict[str, Any]:
        """What an earlier record means when it lacks a setting or a DAR option."""
        settings = Painter(dataclasses.replace(self.recipe, settings={})).source.settings
        return json.loads(json.dumps({"dar": dataclasses.asdict(Config()), "settings": settings}))

    def identity(self) -> dict[str, Any]:
        """What decides the pictures. The device, offload, compilation and kernels change rounding only."""
        recipe, options = self.recipe, None
        if recipe.config is not None:
            options = {name: value for name, value in dataclasses.asdict(recipe.config).items() if name != "backend"}
        identity = {
            "model": str(local_folder(recipe.model) or recipe.model),
            "model_fingerprint": self._fingerprint,
            "runtime": self.source.runtime,
            "dtype": str(self.source.placement.dtype).removeprefix("torch."),
            "quantize": recipe.quantize,
            "run_seed": recipe.seed,
            "dar": options,
            "settings": self.source.settings,
        }
        return json.loads(json.dumps(identity))  # As it will read back from a file.

    def open(self) -> None:
        device, start = self.source.placement.device, time.perf_counter()
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        try:
            pipeline = self._pipeline = self.source.open()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UnsupportedError(f"Loading {self.recipe.model} ran {OUT_OF_MEMORY}") from error
            raise
        if hasattr(pipeline, "set_progress_bar_config"):
            pipeline.set_progress_bar_config(disable=True)
        if self.recipe.attention:
            try:
                pipeline.transformer.set_attention_backend(self.recipe.attention)
            except (ValueError, RuntimeError, ImportError) as error:
                raise InputError(f"--attention {self.recipe.attention}: {error}") from error
        if self.recipe.config is not None:
            warnings.simplefilter("ignore", EmptyIntervalWarning)  # Here it is an error.
            self._handle = apply(self.source.host(pipeline), self.recipe.config)
        if self.recipe.compile:
            _compile_blocks(pipeline)
        self.load_seconds = time.perf_counter() - start

    def backend(self) -> str:
        """Which of DAR's kernels have run."""
        return "off" if self._handle is None else backend_used(self._handle) or "none, since there are no references"

    def show_steps(self) -> None:
        if hasattr(self._pipeline, "set_progress_bar_config"):
            self._pipeline.set_progress_bar_config(disable=False)

    def paint(self, prompt: str, references: list[Image.Image], seed: int) -> tuple[Image.Image, Trace | None, int]:
        """The picture, its trace if one was asked for, and how many attention calls were rebalanced."""
        handle = self._handle
        calls_before = handle.calls if handle else 0
        torch.manual_seed(seed)  # Upstream OmniGen2 and some diffusers pipelines sample references from this one.
        with handle.trace() if handle and references and self.recipe.trace else nullcontext() as trace:
            picture = self.source.draw(self._pipeline, prompt, references, torch.Generator().manual_seed(seed))
        calls = handle.calls - calls_before if handle else 0
        if handle and references and not calls:
            raise NotAppliedError(
                f"DAR acted in no attention call: no step falls in the interval {handle.config.interval}. "
                "Widen it, or use --no-dar."
            )
        return picture, trace, calls

    def recover(self) -> None:
        """Frees what a failed case left on the device."""
        if hasattr(self._pipeline, "maybe_free_model_hooks"):
            self._pipeline.maybe_free_model_hooks()
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and Apple's allocators raise a plain RuntimeError."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def _own_device(device: str | None) -> str | None:
    """Under a launcher, each process takes the GPU of its local rank."""
    if device in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return device


def _compile_blocks(pipeline: Any) -> None:
    if hasattr(pipeline, "compile_blocks"):
        pipeline.compile_blocks()
        return
    transformer = pipeline.transformer
    for module in transformer.modules():
        if type(module).__name__ in (transformer._repeated_blocks or transformer._no_split_modules):
            module.compile(dynamic=True)
