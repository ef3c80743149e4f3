"""Pictures as rows of patches, and where on the picture each row lies."""

import torch
from torch import Tensor, nn

Grid = tuple[int, int]  # (rows, columns) of patches


def to_patches(planes: Tensor, side: int) -> tuple[Tensor, Grid]:
    """(channels, height, width) -> (patches, side * side * channels), with the channel running fastest."""
    channels, height, width = planes.shape
    rows, columns = height // side, width // side
    patches = planes.reshape(channels, rows, side, columns, side).permute(1, 3, 2, 4, 0)
    return patches.reshape(rows * columns, -1), (rows, columns)


def from_patches(patches: Tensor, grid: Grid, side: int) -> Tensor:
    rows, columns = grid
    planes = patches.reshape(rows, columns, side, side, -1).permute(4, 0, 2, 1, 3)
    return planes.reshape(-1, rows * side, columns * side)


class PositionTable(nn.Module):
    """Adds the stored vector of each patch's place. A picture uses the top left corner of the square table."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.weight = nn.Parameter(torch.zeros(side * side, width))

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        corner = self.weight.unflatten(0, (self.side, self.side))[: grid[0], : grid[1]]
        return (tokens.unflatten(0, grid) + corner).flatten(0, 1)
