"""A matrix product that is as fast on AMD's CPUs as on Intel's.

PyTorch multiplies float32 with MKL, which leaves AVX-512 unused on AMD. Its oneDNN kernel does not.
`torch.backends.mkldnn.enabled = False` brings back the default.
"""

import torch
from torch import Tensor, nn

_HAS_BOTH_LIBRARIES = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    # The kernel has no gradient, and Inductor takes it only with frozen weights.
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not rows.is_cpu:
        return False
    plain = type(weight) in (Tensor, nn.Parameter) and rows.dtype == weight.dtype == torch.float32  # Unquantised.
    return (
        plain and _HAS_BOTH_LIBRARIES and bool(torch.backends.mkldnn.enabled) and not torch.is_autocast_enabled("cpu")
    )


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if suits_onednn(input, self.weight):
            return onednn_linear(input, self.weight, self.bias)
        return super().forward(input)
