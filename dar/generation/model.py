"""One model that serves many runs, each with or without DAR."""

import dataclasses
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from PIL import Image

from dar.config import Config
from dar.errors import NotAppliedError, UnsupportedError
from dar.generation.options import LoadOptions, RunOptions
from dar.models.adapters import adapter_for
from dar.models.checkpoints import fingerprint, local_folder
from dar.patches import EmptyIntervalWarning, Handle, apply
from dar.trace import Trace

OUT_OF_MEMORY = (
    "out of memory. Try --offload model, then --offload group or --quantize int8; "
    "--device balanced to spread over several GPUs; or smaller pictures."
)


class Generated(NamedTuple):
    picture: Image.Image
    trace: Trace | None
    calls_rebalanced: int


class Cost(NamedTuple):
    """Memory is this process's peak, in bytes. `gpu_bytes` is summed over the GPUs, and None without one."""

    load_seconds: float
    picture_seconds: float | None
    host_bytes: int
    gpu_bytes: int | None


class LoadedModel:
    """Making one checks the options and reads no weights, so that cases can be checked first. `load` reads them."""

    def __init__(self, options: LoadOptions) -> None:
        self.name = options.model
        self.adapter = adapter_for(**vars(dataclasses.replace(options, device=_own_device(options.device))))
        self.device = self.adapter.placement.device
        self.pipeline: Any = None
        self.handle: Handle | None = None
        self._load_seconds = 0.0

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.name)

    def identity(self, run: RunOptions) -> dict[str, Any]:
        """What decides a run's pictures. The device, offload, compilation and kernels change rounding only."""
        settings = self.adapter.settings(run.settings)  # First, since the fingerprint may need a download.
        identity = {
            "model": str(local_folder(self.name) or self.name),
            "model_fingerprint": self._fingerprint,
            "runtime": self.adapter.runtime,
            "dtype": str(self.adapter.placement.dtype).removeprefix("torch."),
            "quantize": self.adapter.placement.quantize,
            "run_seed": run.seed,
            "dar": run.config and {k: v for k, v in dataclasses.asdict(run.config).items() if k != "backend"},
            "settings": settings,
        }
        return json.loads(json.dumps(identity))  # As it will read back from a file.

    def load(self, show_steps: bool = False) -> None:
        if self.pipeline is not None:
            return
        start = time.perf_counter()
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        try:
            self.pipeline = self.adapter.load()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise UnsupportedError(f"Loading {self.name} ran {OUT_OF_MEMORY}") from error
            raise
        if hasattr(self.pipeline, "set_progress_bar_config"):
            self.pipeline.set_progress_bar_config(disable=not show_steps)
        self._load_seconds = time.perf_counter() - start

    def patch(self, config: Config | None) -> Handle | None:
        """Puts DAR on with `config`, or takes it off. A patch stays for as long as the runs ask for the same one."""
        if self.handle and self.handle.config != config:
            self.handle.remove()
            self.handle = None
        if config and not self.handle:
            self.handle = apply(self.pipeline, config)
        return self.handle

    def generate(
        self,
        run: RunOptions,
        prompt: str,
        references: list[Image.Image],
        seed: int,
        on_step: Callable[[], None] | None = None,
    ) -> Generated:
        handle, settings = self.patch(run.config), self.adapter.settings(run.settings)
        calls_before = handle.calls if handle else 0
        warnings.simplefilter("ignore", EmptyIntervalWarning)  # Here it is an error.
        torch.manual_seed(seed)  # Upstream OmniGen2 and some diffusers pipelines sample references from this one.
        generator = torch.Generator().manual_seed(seed)
        with handle.trace() if handle and references and run.trace else nullcontext() as trace:
            picture = self.adapter.generate(self.pipeline, prompt, references, generator, settings, on_step)
        calls = handle.calls - calls_before if handle else 0
        if handle and references and not calls:
            raise NotAppliedError(
                f"DAR acted in no attention call: no step falls in the interval {handle.config.interval}. "
                "Widen it, or use --no-dar."
            )
        return Generated(picture, trace, calls)

    def recover(self) -> None:
        """Frees what a failed case left on the device."""
        if hasattr(self.pipeline, "maybe_free_model_hooks"):
            self.pipeline.maybe_free_model_hooks()
        torch.cuda.empty_cache()

    def cost(self, picture_seconds: float | None) -> Cost:
        peaks = map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))
        gpu_bytes = sum(peaks) if self.device.type == "cuda" else None
        return Cost(self._load_seconds, picture_seconds, _host_peak(), gpu_bytes)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and Apple's allocators raise a plain RuntimeError."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def _own_device(device: str | None) -> str | None:
    """Under a launcher, each process takes the GPU of its local rank."""
    if device in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return device


def _host_peak() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
