"""Three-axis rotary positions: text index or picture offset, row, column."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dar.errors import InputError

_BASE = 10_000.0


def position_ids(text_tokens: int, grids: Sequence[tuple[int, int]], limits: Sequence[int]) -> Tensor:
    """(tokens, 3) for the text and then each picture's token grid."""
    parts = [torch.arange(text_tokens, device="cpu")[:, None].expand(-1, 3)]
    offset = text_tokens
    for rows, columns in grids:
        if offset >= limits[0]:
            raise InputError(
                f"The prompt's {text_tokens} tokens and the references' sides need position {offset}, and OmniGen2's "
                f"limit is {limits[0] - 1}. Shorten the prompt, or lower max_input_image_side_length."
            )
        if rows > limits[1] or columns > limits[2]:
            raise InputError(
                f"A picture of {columns}x{rows} tokens is over OmniGen2's limit of {limits[2]}x{limits[1]}. "
                "Use a smaller size."
            )
        axes = ((offset, offset + 1), (0, rows), (0, columns))
        parts.append(torch.cartesian_prod(*(torch.arange(*axis, device="cpu") for axis in axes)))
        offset += max(rows, columns)
    return torch.cat(parts)


def rotations(ids: Tensor, widths: Sequence[int], device: torch.device) -> Tensor:
    """(tokens, head size / 2, 2): each pair's cosine and sine, worked out in float64 and kept in float32."""
    angles = torch.cat(
        [
            ids[:, axis, None] * _BASE ** (-torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
            for axis, width in enumerate(widths)
        ],
        dim=1,
    )
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float().to(device, non_blocking=True)


def apply_rotary_emb(heads: Tensor, table: Tensor) -> Tensor:
    """Turns adjacent pairs of (batch, tokens, heads, dim) by a (batch, tokens, dim / 2, 2) table."""
    pairs, table = heads.float().unflatten(-1, (-1, 2)), table[:, :, None]
    if torch.compiler.is_compiling():  # Inductor fuses real arithmetic only.
        (x, y), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        turned = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return turned.flatten(-2).to(heads.dtype)
