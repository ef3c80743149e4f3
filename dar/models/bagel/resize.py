"""The sizes at which BAGEL looks at a picture."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

MAX_AREA = 1_806_336

Size = tuple[int, int]  # (height, width)


@dataclass(frozen=True)
class Fit:
    """Brings the short side up to `shortest` and the long side down to `longest`, on a grid of `stride` pixels."""

    longest: int
    shortest: int
    stride: int

    def size(self, size: Size) -> Size:
        size = self._scaled(size, max(min(self.longest / max(size), 1.0), self.shortest / min(size)))
        if (area := size[0] * size[1]) > MAX_AREA:
            size = self._scaled(size, MAX_AREA / area)  # No square root: the model was trained so.
        if max(size) > self.longest:
            size = self._scaled(size, self.longest / max(size))
        return size

    def __call__(self, picture: Image.Image) -> Image.Image:
        height, width = self.size((picture.height, picture.width))
        return picture.resize((width, height), Image.Resampling.BICUBIC)

    def _scaled(self, size: Size, factor: float) -> Size:
        height, width = (max(1, round(round(side * factor) / self.stride)) * self.stride for side in size)
        return height, width


def to_pixels(picture: Image.Image, device: torch.device) -> torch.Tensor:
    """(3, height, width) in float32, from -1 to 1."""
    return torch.from_numpy(np.array(picture)).to(device).permute(2, 0, 1) / 127.5 - 1
