"""The miniature's accuracy on held-out scenes, with DAR off and on: `python -m training.measure`."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import typer

import dar
from dar.demo import MINIATURE, SETTINGS
from dar.demo.check import check
from dar.demo.scenes import Scene, random_scenes


class Accuracy(NamedTuple):
    right: int
    pixel_error: float  # Mean squared, with channels from 0 to 1.


def accuracy(pipeline: Any, scenes: Sequence[Scene]) -> Accuracy:
    pipeline.set_progress_bar_config(disable=True)
    right, errors = 0, []
    for seed, scene in enumerate(scenes):
        references = [pair.draw() for pair in scene.references]
        generator = torch.Generator().manual_seed(seed)
        picture = pipeline(prompt=str(scene.instruction), image=references, generator=generator, **SETTINGS).images[0]
        right += check(picture, scene.wanted).right
        errors.append(np.square(np.asarray(picture) / 255 - np.asarray(scene.wanted.draw()) / 255).mean())
    return Accuracy(right, float(np.mean(errors)))


def measure(model: Path = MINIATURE, scenes: Annotated[int, typer.Option(min=1)] = 400, seed: int = 1) -> None:
    """Generate the same held-out scenes from the same noise with DAR off and on, and check each picture."""
    pipeline, chosen = dar.load(model, "cpu"), list(islice(random_scenes(seed), scenes))
    results = {"off": accuracy(pipeline, chosen)}
    with dar.apply(pipeline):
        results["on"] = accuracy(pipeline, chosen)
    for name, (right, pixel_error) in results.items():
        print(f"DAR {name}: {right} of {scenes} right ({right / scenes:.1%}), mean squared error {pixel_error:.6f}")


if __name__ == "__main__":
    typer.run(measure)
