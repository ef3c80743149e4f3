"""Draws the pictures of docs/steering.md with the miniature: `python -m training.steering_figure`."""

from pathlib import Path
from typing import Any

import torch
import typer
from matplotlib.figure import Figure
from PIL import Image

import dar
from dar.demo.scenes import SIDES, half_mask, random_scenes

_STRENGTHS = (1, 0.5, 0.25, 0.1, 0)


def figure(folder: Path = Path("docs")) -> None:
    """Steer the demo's first scene with DAR off, always from the same noise."""
    scene, pipeline = next(random_scenes(seed=0)), dar.load("miniature", "cpu")
    pipeline.set_progress_bar_config(disable=True)
    prompt, references = str(scene.instruction), [pair.draw() for pair in scene.references]

    def steered(**steering: Any) -> Image.Image:
        with dar.apply(pipeline, gamma=0) as handle, handle.steer(**steering):
            return pipeline(prompt, references, generator=torch.Generator().manual_seed(0)).images[0]

    given = list(zip(("image 1", "image 2"), references, strict=True))
    by_strength = [(f"strength [1, {value}]", steered(strength=[1, value])) for value in _STRENGTHS]
    by_mask = []
    for side in reversed(SIDES):
        mask = half_mask(side)
        by_mask += [("mask on image 1", mask.convert("RGB")), ("result", steered(masks=[mask, None]))]
    by_mask.append(("with outside=0.5", steered(masks=[mask, None], outside=0.5)))
    _strip(prompt, given + by_strength, folder / "steering-strength.png")
    _strip(prompt, given + by_mask, folder / "steering-masks.png")


def _strip(prompt: str, pictures: list[tuple[str, Image.Image]], out: Path) -> None:
    canvas = Figure(figsize=(1.25 * len(pictures), 1.7), dpi=100, layout="constrained")
    canvas.suptitle(f"“{prompt}”", x=0.006, ha="left", fontsize=10)
    for axes, (label, picture) in zip(canvas.subplots(1, len(pictures)), pictures, strict=True):
        axes.imshow(picture, interpolation="lanczos")
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(label, fontsize=9)
        axes.spines[:].set_color("0.7")
    canvas.savefig(out, metadata={"Software": None}, pil_kwargs={"optimize": True})


if __name__ == "__main__":
    typer.run(figure)
