"""Two photographs, and a prompt that needs both."""

from pathlib import Path

from PIL import Image, ImageOps

PROMPT = "The cat of image 1 sits beside the cup of image 2."


def squares(size: int) -> dict[str, Image.Image]:
    """By file name."""
    paths = sorted(Path(__file__).parent.glob("*.jpg"))
    return {path.name: ImageOps.fit(Image.open(path), (size, size)) for path in paths}
