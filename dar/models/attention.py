"""Grouped-query attention through diffusers' attention backends, without copying keys or values."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor


def attend(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None = None, causal: bool = False, backend: Any = None
) -> Tensor:
    """All tensors are (batch, tokens, heads, dim). `mask` is boolean, true to keep, and broadcasts to
    (batch, 1, queries, keys). With `causal`, the queries are the last rows of the keys."""
    queries, keys = query.shape[1], key.shape[1]
    if causal:
        earlier = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        mask = earlier if mask is None else mask & earlier
    if mask is not None:
        backend = "native"  # Flash and Sage kernels take no mask.
    if query.shape[2] == key.shape[2]:
        return dispatch_attention_fn(query, key, value, attn_mask=mask, backend=backend)
    if _kernel_groups_heads(query, mask, backend):
        return dispatch_attention_fn(query, key, value, attn_mask=mask, enable_gqa=True, backend=backend)

    # The query heads that share a key head become more rows of that one head.
    group = query.shape[2] // key.shape[2]
    folded = query.unflatten(2, (-1, group)).transpose(2, 3).flatten(1, 2)
    if mask is not None and mask.shape[-2] > 1:
        mask = mask.repeat_interleave(group, dim=-2)
    attended = dispatch_attention_fn(folded, key, value, attn_mask=mask, backend=backend)
    return attended.unflatten(1, (queries, group)).transpose(2, 3).flatten(2, 3)


def _kernel_groups_heads(query: Tensor, mask: Tensor | None, backend: Any) -> bool:
    """On a GPU, a mask or float32 needs PyTorch's memory-efficient kernel, which does not group heads. Asked to,
    PyTorch would fall back to the kernel that stores every probability."""
    if query.device.type == "cpu":
        return True
    return mask is None and query.dtype != torch.float32 and backend != "_native_efficient"
