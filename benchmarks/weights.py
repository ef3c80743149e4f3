"""Random weights for models built on the meta device."""

import torch
from torch import Tensor


def random_like(name: str, like: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Keeps activations at about unit size."""
    weights, bound = torch.empty(like.shape, device=device, dtype=dtype), like.shape[-1] ** -0.5
    return weights.fill_(1) if "norm" in name and "linear" not in name else weights.uniform_(-bound, bound)


def fill_randomly(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    weights = {name: random_like(name, like, device, dtype) for name, like in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    model.eval().requires_grad_(False)
