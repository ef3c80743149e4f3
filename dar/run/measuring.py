"""What a run costs: measured for a real run, and estimated from two steps for `--dry-run`."""

import io
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image

from dar.errors import DARError
from dar.images import open_picture
from dar.models.attention import kernels_used
from dar.run.jobs import Job, why_failed
from dar.run.painter import Painter


@dataclass(frozen=True)
class Cost:
    """Memory is this process's peak, in bytes. `gpu_bytes` is None without a GPU, and summed over several."""

    load_seconds: float
    picture_seconds: float | None
    host_bytes: int
    gpu_bytes: int | None

    @classmethod
    def so_far(cls, painter: Painter, picture_seconds: float | None) -> "Cost":
        gpu = None
        if painter.source.placement.device.type == "cuda":
            gpu = sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
        return cls(painter.load_seconds, picture_seconds, _host_peak(), gpu)


@dataclass(frozen=True)
class Estimate:
    """What a dry run found. Its times are those of the largest case, so the totals err on the high side."""

    case: str
    device: str
    dtype: str
    attention: str
    backend: str
    step_seconds: float
    cost: Cost
    picture_bytes: int


def estimate(painter: Painter, jobs: Sequence[Job]) -> Estimate:
    """Loads the model and makes the case with the most reference pixels in two steps."""
    job = max(jobs, key=lambda job: (job.tokens, len(job.prompt)))
    recipe, settings = painter.recipe, painter.source.settings
    # BAGEL counts the ends of its steps.
    name, extra = ("num_timesteps", 1) if "num_timesteps" in settings else ("num_inference_steps", 0)
    trial = Painter(
        replace(
            recipe,
            settings={**recipe.settings, name: 2 + extra},
            config=recipe.config and replace(recipe.config, interval=(0, 1)),  # Two steps could miss a narrow one.
        )
    )
    device, watching = trial.source.placement.device, ExitStack()
    ticks: list[float] = []
    kernels: list[str] = []
    watching_seconds = 0.0

    def tick(*_: Any) -> dict[str, Any]:
        """Only the second step is watched: the first warms up, and the encoders have kernels of their own."""
        nonlocal kernels, watching_seconds
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
        ended = time.perf_counter()
        if ticks:
            watching.close()
        else:
            kernels = watching.enter_context(kernels_used())
        watching_seconds += time.perf_counter() - ended
        ticks.append(ended if ticks else time.perf_counter())
        return {}

    references = [open_picture(path) for path in job.references]
    trial.open()
    trial.source.settings["callback_on_step_end"] = tick
    start = time.perf_counter()
    try:
        with watching:
            picture, trace, _ = trial.paint(job.prompt, references, job.seed)
    except Exception as error:
        raise DARError(f"The dry run failed on {job.label}: {why_failed(error)}") from error
    seconds = time.perf_counter() - start - watching_seconds
    step = ticks[1] - ticks[0] if len(ticks) == 2 else seconds / 2
    steps = settings[name] - extra
    trace_bytes = 0
    if trace is not None:
        trace_bytes = trace.records.nbytes * steps // 2 + sum(2 * one.score.nbytes for one in trace.maps)
    return Estimate(
        case=job.label,
        device=f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device),
        dtype=painter.identity()["dtype"],
        attention=", ".join(kernels) or "unknown",
        backend=trial.backend(),
        step_seconds=step,
        cost=Cost.so_far(trial, seconds + (steps - 2) * step),
        picture_bytes=_png_bytes(picture) + trace_bytes,
    )


def _png_bytes(picture: Image.Image) -> int:
    """Two steps give a blur that packs far better than a finished picture, which takes about half its raw size."""
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return max(buffer.tell(), picture.width * picture.height * 3 // 2) + 1500  # With its record.


def _host_peak() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
