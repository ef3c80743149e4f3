"""Upstream OmniGen2 at its fastest, without flash-attn installed. The tests use this too."""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.nn import functional as F

from benchmarks.bagel_shims import packed_attention


def _pad_input(packed, rows, batch, length):
    return packed.new_zeros(batch * length, *packed.shape[1:]).index_copy_(0, rows, packed).unflatten(0, (batch, -1))


@contextmanager
def flash_processors(blocks):
    """Gives these blocks upstream's flash-attn processor, with PyTorch's kernels in place of flash-attn's."""
    module = sys.modules[type(blocks[0].attn.processor).__module__]
    for block in blocks:
        block.attn.set_processor(object.__new__(module.OmniGen2AttnProcessorFlash2Varlen))
    with mock.patch.multiple(
        module,
        create=True,
        flash_attn_varlen_func=lambda *args, dropout_p, **kwargs: packed_attention(*args, **kwargs),
        index_first_axis=lambda tensor, rows: tensor[rows],
        pad_input=_pad_input,
    ):
        yield


@torch.compile(dynamic=True)
def _fused_swiglu(gate, values):
    return F.silu(gate) * values


@contextmanager
def as_published(model):
    """Upstream as people run it: without the saving that `--upstream` adds, and on a GPU as if with flash-attn."""
    blocks = [*model.context_refiner, *model.noise_refiner, *model.ref_image_refiner, *model.layers]
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch(
                "dar.models.omnigen2.upstream._refine_unless_skipped",
                lambda _, forward, *args, **kwargs: forward(*args, **kwargs),
            )
        )
        if model.device.type == "cuda" and model.dtype != torch.float32 and "flash_attn" not in sys.modules:
            stack.enter_context(flash_processors(blocks))
            for block in blocks:
                stack.enter_context(mock.patch.object(block.feed_forward, "swiglu", _fused_swiglu))
        yield
