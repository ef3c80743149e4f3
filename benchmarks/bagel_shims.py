"""What upstream BAGEL needs to run without a GPU, flash-attn or OpenCV. The tests use this too."""

import importlib.util
import sys
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
from torch.nn import functional as F

from dar.models.bagel.upstream import import_checkout

_ATTENDING = ("modeling.bagel.qwen2_navit", "modeling.bagel.siglip_navit")


def packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, softmax_scale=None):
    """flash-attn's `flash_attn_varlen_func` on PyTorch's fused kernel: grouped heads, mask aligned bottom right."""
    if len(cu_seqlens_q) == 2:  # Reads no lengths and joins nothing, so that timings are fair to upstream.
        return _attention(q, k, v, causal, softmax_scale)
    rows = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    return torch.cat([_attention(q[a:b], k[c:d], v[c:d], causal, softmax_scale) for (a, b), (c, d) in rows])


def _attention(q, k, v, causal, scale):
    # PyTorch's build of FlashAttention 2, which aligns a mask as it does.
    if q.is_cuda and q.dtype != torch.float32 and len(q):
        call = torch.ops.aten._flash_attention_forward
        return call(q[None], k[None], v[None], None, None, len(q), len(k), 0.0, causal, False, scale=scale)[0][0]
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q)) if causal else None
    heads_first = (each[None].transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, attn_mask=mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def import_upstream(checkout):
    """Upstream's modules, with stand-ins for the libraries that are not installed."""
    # First, so that they never take a stand-in for the real library.
    import diffusers.models.attention_processor  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    missing = [name for name in ("flash_attn", "cv2") if importlib.util.find_spec(name) is None]
    for name in missing:
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None))
        sys.modules[name].flash_attn_varlen_func = packed_attention
    try:
        return import_checkout(Path(checkout))
    finally:
        for name in missing:
            del sys.modules[name]


class _TorchWithoutBfloat16:
    """Stands in for `torch` in upstream's modules, whose casts to bfloat16 are hard-coded."""

    def __init__(self, dtype):
        vars(self).update(vars(torch), bfloat16=dtype)

    def __getattr__(self, name):
        return getattr(torch, name)


@contextmanager
def running_on(device, dtype):
    """Lets the imported upstream run on `device` in `dtype`. On a GPU in bfloat16 this is just its own autocast."""
    device = torch.device(device)
    with ExitStack() as stack:
        for module in (sys.modules[name] for name in _ATTENDING):
            if dtype != torch.bfloat16:
                stack.enter_context(mock.patch.object(module, "torch", _TorchWithoutBfloat16(dtype)))
        if dtype != torch.float32:
            stack.enter_context(torch.autocast(device.type, dtype))
        yield


def use_pytorch_attention():
    """For the CPU or float32, which an installed flash-attn does not serve. Call it before patching."""
    for name in _ATTENDING:
        sys.modules[name].flash_attn_varlen_func = packed_attention
