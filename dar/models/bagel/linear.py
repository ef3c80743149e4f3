"""A linear layer that is as fast on AMD's CPUs as on Intel's."""

import torch
from torch import Tensor, nn

_HAS_BOTH_LIBRARIES = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


class Linear(nn.Linear):
    """PyTorch multiplies float32 with MKL, which runs at half speed on AMD. Its oneDNN kernel does not."""

    def forward(self, input: Tensor) -> Tensor:
        plain = type(self.weight) is nn.Parameter and input.dtype == self.weight.dtype == torch.float32  # Unquantised.
        # The kernel has no gradient, and Inductor takes it only with frozen weights.
        eager_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if _HAS_BOTH_LIBRARIES and plain and input.is_cpu and eager_inference:
            return torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        return super().forward(input)
