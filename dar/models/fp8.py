"""Linear layers that multiply in 8-bit floating point, which recent GPUs do at twice bfloat16's rate.

torchao's version skips layers whose sides are not multiples of 16, which is all of OmniGen2's, so these are padded.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dar.errors import UnsupportedError

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_ALIGN = 16


def require_fp8(device: torch.device, dtype: torch.dtype) -> None:
    instead = "fp8 and int8 save as much memory, and work anywhere."
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        raise UnsupportedError(f"fp8-matmul needs an RTX 40, L4, L40, H100 or newer, not {device}. {instead}")
    if dtype != torch.bfloat16:
        raise UnsupportedError(f"fp8-matmul needs the dtype bfloat16, not {dtype}. {instead}")


def quantise_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, width) in fp8, padded with zeros to a width that the kernel takes, and each row's (rows, 1) scale."""
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / _LARGEST
    return (F.pad(rows, (0, -rows.shape[1] % _ALIGN)) / scales).clamp(-_LARGEST, _LARGEST).to(_FP8), scales


@cache
def _fused_quantise_rows() -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """One kernel. As separate operators, quantising takes longer than the faster product saves."""
    return torch.compile(quantise_rows, dynamic=True)


def to_fp8(linear: Any) -> None:
    """Turns a linear layer into an `Fp8Linear`, in place."""
    weight, scales = quantise_rows(F.pad(linear.weight, (0, 0, 0, -len(linear.weight) % _ALIGN)))
    # As integers, so that casting the model to its dtype leaves them alone.
    linear.weight = nn.Parameter(weight.view(torch.uint8), requires_grad=False)
    linear.scales = nn.Parameter(scales.view(torch.int32), requires_grad=False)
    linear.__class__ = Fp8Linear


class Fp8Linear(nn.Linear):
    """Each output channel and each token has its own scale."""

    scales: Tensor

    def forward(self, input: Tensor) -> Tensor:
        fuse = input.is_cuda and not torch.compiler.is_compiling()
        rows, scales = (_fused_quantise_rows() if fuse else quantise_rows)(input.flatten(0, -2).detach())
        weight, weight_scales = self.weight.view(_FP8).t(), self.scales.view(torch.float32).t()
        output = torch._scaled_mm(rows, weight, scales, weight_scales, out_dtype=input.dtype, use_fast_accum=True)
        output = output[:, : self.out_features].unflatten(0, input.shape[:-1])
        return output if self.bias is None else output + self.bias
