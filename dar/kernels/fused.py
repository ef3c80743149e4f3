"""Launches the Triton kernels."""

import math
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from dar.config import Config
from dar.kernels import triton_kernels as kernels
from dar.kernels.common import FLAT_ULPS, Weighing
from dar.layout import Layout, Span

INTERPRETED = not isinstance(kernels.total_scores, triton.JITFunction)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# With 21 or more heads this gives an H100's 132 multiprocessors two or more programs each. It does not follow the
# device, so that the order of the sums does not either.
_SPLITS = 16
_EPS = torch.finfo(torch.float32).eps


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def weigh(query: Tensor, key: Tensor, layout: Layout, config: Config, scale: float, scale_keys: bool) -> Weighing:
    # Triton launches on the current device, which under a device map is not the tensor's.
    with torch.cuda.device(key.device) if key.is_cuda else nullcontext():
        weighing, launches = prepare(query, key, layout, config, scale, scale_keys)
        for kernel, grid, arguments, constants in launches:
            kernel[grid](*arguments, **constants)
    return weighing


def prepare(
    query: Tensor, key: Tensor, layout: Layout, config: Config, scale: float, scale_keys: bool
) -> tuple[Weighing, list[Launch]]:
    """Apart from `weigh`, so that a machine with no GPU can compile exactly what a GPU would run."""
    heads, (kv_heads, dim) = query.shape[1], key.shape[1:]
    unit = 8 if _aligned(query) and _aligned(key) else 1
    # Float32 products run outside the tensor cores and unaligned loads need an address each: both take more
    # registers, and spill at the larger tile or when `head_scores` prefetches its queries.
    block_q, block_k, query_stages = (64, 64, 2) if key.dtype != torch.float32 and unit > 1 else (16, 32, 1)
    stream = torch.cuda.current_stream(key.device).cuda_stream if key.is_cuda else None
    blocks = _block_table(layout.references, config.scope == "joint", block_k, key.device, stream)
    block_count, key_count = len(blocks), sum(span.tokens for span in layout.references)
    samples = min(config.queries, layout.target.tokens)
    tiles = heads * -(-samples // block_q)

    statistics = tiles * _SPLITS * block_q
    maxima, sums, partial_scores, extrema, scores, weights = (
        key.new_empty(size, dtype=torch.float32)
        for size in (statistics, statistics, kv_heads * key_count, 2 * block_count, key_count, key_count)
    )
    q_strides, k_strides = ((x.stride(0) // unit, x.stride(1) // unit, x.stride(2)) for x in (query, key))
    rows = (*q_strides, *k_strides, layout.target.start, layout.target.tokens, samples)
    scale_log2 = scale * math.log2(math.e)
    tile = {
        "DIM": dim,
        "BLOCK_D": max(16, 1 << (dim - 1).bit_length()),
        "BLOCK_K": block_k,
        "UNIT": unit,
        "INTERPRETED": INTERPRETED,
    }
    scoring = tile | {"GROUP": heads // kv_heads, "BLOCK_Q": block_q, "SPLITS": _SPLITS, "num_stages": 2}

    rule = (1 + config.gamma, 1 - config.gamma, config.tau_high, config.tau_low, FLAT_ULPS * _EPS)
    inputs = (query, key, blocks, maxima, sums)
    return Weighing(scores, weights), [
        Launch(kernels.softmax_statistics, (tiles, _SPLITS), (*inputs, *rows, block_count, scale_log2), scoring),
        Launch(
            kernels.head_scores,
            (block_count, kv_heads),
            (*inputs, partial_scores, *rows, key_count, scale_log2),
            scoring | {"num_stages": query_stages},
        ),
        Launch(
            kernels.total_scores,
            (block_count,),
            (blocks, partial_scores, scores, extrema, key_count),
            {"KV_HEADS": kv_heads, "BLOCK_K": block_k, "num_warps": 1},
        ),
        Launch(
            kernels.weigh_and_scale,
            (block_count, kv_heads if scale_keys else 1),
            (key, blocks, scores, extrema, weights, *k_strides, *rule),
            tile | {"SCALE_KEYS": scale_keys},
        ),
    ]


def _aligned(tensor: Tensor) -> bool:
    token, head, dim = tensor.stride()
    return dim == 1 and token % 8 == 0 and head % 8 == 0 and tensor.data_ptr() % 16 == 0


@lru_cache(maxsize=256)
def _block_table(spans: tuple[Span, ...], joint: bool, size: int, device: torch.device, stream: int | None) -> Tensor:
    """Uploaded once for each layout, without waiting. Each stream has its own, so none reads it before it lands."""
    counts = [-(-span.tokens // size) for span in spans]
    table: list[tuple[int, ...]] = []
    place = 0
    for span, count in zip(spans, counts, strict=True):
        group = (0, sum(counts)) if joint else (len(table), len(table) + count)
        table += [
            (span.start + at, min(size, span.tokens - at), place + at, *group) for at in range(0, span.tokens, size)
        ]
        place += span.tokens
    return torch.tensor(table, dtype=torch.int32, device="cpu").to(device, non_blocking=True)
