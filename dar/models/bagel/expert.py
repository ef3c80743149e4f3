"""One expert's share of a layer: the work on single tokens before and after attention.

These two modules hold nearly all weights and are what `compile_blocks` compiles. They see rows of tokens and nothing
of caches, branches or layer numbers, so one graph serves every layer, expert and request.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dar.linear import Linear


def rotation(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """(rows,) positions -> (rows, 1, 2 * head_dim) in float32: the factors of a head, then of its swapped halves."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device=positions.device) / head_dim
    angles = positions[:, None, None].float() * (1 / theta**exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], dim=-1)


def _rotate(heads: Tensor, turn: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    swapped = torch.cat([second, first], dim=-1)
    cos, sin = turn.chunk(2, dim=-1)
    return (heads * cos).addcmul_(swapped, sin).to(heads.dtype)


class BeforeAttention(nn.Module):
    """(rows, width) -> query, key and value, each (rows, its heads, head_dim)."""

    def __init__(self, width: int, heads: int, kv_heads: int, eps: float) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.q_proj = Linear(width, width)
        self.k_proj = Linear(width, kv_heads * self.head_dim)
        self.v_proj = Linear(width, kv_heads * self.head_dim)
        self.q_norm = nn.RMSNorm(self.head_dim, eps)
        self.k_norm = nn.RMSNorm(self.head_dim, eps)

    def forward(self, hidden: Tensor, turn: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.input_layernorm(hidden)
        query, key, value = (
            project(hidden).unflatten(1, (-1, self.head_dim)) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        return _rotate(self.q_norm(query), turn), _rotate(self.k_norm(key), turn), value


class AfterAttention(nn.Module):
    """Adds the attention's result, and then the MLP's, to (rows, width) tokens."""

    def __init__(self, width: int, mlp_width: int, eps: float) -> None:
        super().__init__()
        self.o_proj = Linear(width, width, bias=False)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.gate_proj = Linear(width, mlp_width, bias=False)
        self.up_proj = Linear(width, mlp_width, bias=False)
        self.down_proj = Linear(mlp_width, width, bias=False)

    def forward(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self.o_proj(attended).add_(hidden)
        normed = self.post_attention_layernorm(hidden)
        gated = F.silu(self.gate_proj(normed), inplace=True).mul_(self.up_proj(normed))
        return self.down_proj(gated).add_(hidden)
