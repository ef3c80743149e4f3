"""Making pictures one after another, while threads read the next case's references and save the last picture."""

import errno
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from dar.errors import DARError, NotAppliedError
from dar.images import open_picture
from dar.records import fingerprints, save_picture
from dar.run.painter import OUT_OF_MEMORY, Painter, is_out_of_memory
from dar.trace import TRACE_SUFFIX, Trace

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


@dataclass(frozen=True)
class Job:
    """Plain values, so that processes can pass it on as JSON."""

    label: str
    prompt: str
    references: list[str]
    seed: int
    out: str
    tokens: int = 0  # About how many its references take, to tell the largest case.


def run_jobs(painter: Painter, jobs: Iterator[Job], finished: Callable[[Job, str | None], None]) -> None:
    """Calls `finished(job, None)` once a picture is on disk, or `finished(job, why)` if it failed.

    Stops at a fault that every later case would meet too, such as a full disk.
    """
    identity, stop = painter.identity(), threading.Event()
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:

        def read_next() -> tuple[Job, Future[list[Image.Image]]] | None:
            job = next(jobs, None)
            return job and (job, reader.submit(lambda: [open_picture(path) for path in job.references]))  # type: ignore[return-value]

        def save(
            job: Job, references: list[Image.Image], picture: Image.Image, trace: Trace | None, calls: int
        ) -> None:
            record = inputs_of(job, references) | identity | {"calls_rebalanced": calls, "device": device}
            try:
                _save(Path(job.out), picture, trace, record)
            except Exception as error:
                if getattr(error.__cause__ or error, "errno", None) in _DISK_FAULTS:
                    stop.set()
                finished(job, why_failed(error))
            else:
                finished(job, None)

        device, upcoming, saving = painter.source.placement.device.type, read_next(), None
        while upcoming and not stop.is_set():
            (job, reading), upcoming = upcoming, read_next()
            try:
                references = reading.result()
                result = painter.paint(job.prompt, references, job.seed)
            except Exception as error:  # One case must not cost the other thousand.
                why = why_failed(error)
                # A CUDA error lasts for the process, which would only fail the cases that others can do.
                lasting = isinstance(error, NotAppliedError) or "CUDA error" in why
            else:
                earlier, saving = saving, writer.submit(save, job, references, *result)
                # A slow disk holds back one picture, not all of them. The first shows whether the disk works.
                (earlier or saving).result()
                continue
            finished(job, why)
            if lasting:
                break
            painter.recover()  # Outside the except block, whose traceback holds the failed case's tensors.
        if saving:
            saving.result()


def tokens_of(references: list[Image.Image]) -> int:
    """The models scale a reference down to about a megapixel, and cut it into squares of 16 pixels."""
    return sum(min(one.width * one.height, 1024**2) for one in references) // 16**2


def inputs_of(job: Job, references: list[Image.Image]) -> dict[str, Any]:
    return {"prompt": job.prompt, "seed": job.seed, "references": fingerprints(references)}


def _save(out: Path, picture: Image.Image, trace: Trace | None, record: dict[str, Any]) -> None:
    """The picture goes last, since it is what marks the case as done."""
    if trace is None:
        out.with_suffix(TRACE_SUFFIX).unlink(missing_ok=True)  # It would describe an earlier picture.
    else:
        trace.save(out.with_suffix(TRACE_SUFFIX))
    save_picture(out, picture, record)


def why_failed(error: Exception) -> str:
    if isinstance(error, DARError):
        return str(error)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
