"""What the layers need to know about a pass, worked out on the host and once."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dar.models.bagel.context import Context
from dar.models.bagel.expert import rotation


@dataclass
class Plan:
    """One block of tokens after each of `contexts`. All denoising steps with the same branches share a plan.

    Attributes:
        rows: How many tokens of a block go to the base expert and, if any do, to the generation expert. The latter
            lie between the base expert's two markers.
        text: The tokens have consecutive positions and see only earlier ones. A picture's share one and see all.
        kept: The block joins its context's cache.
    """

    contexts: tuple[Context, ...]
    rows: tuple[int, ...]
    head_dim: int
    theta: float
    text: bool = False
    kept: bool = True
    # By device, because a device map spreads the layers over several.
    _turns: dict[torch.device, list[Tensor]] = field(default_factory=dict)
    _buffers: dict[torch.device, Tensor] = field(default_factory=dict)

    def turns(self, device: torch.device) -> list[Tensor]:
        """Each expert's rotary factors, context after context."""
        if device not in self._turns:
            self._turns[device] = [self._turn(rows, device) for rows in self.rows]
        return self._turns[device]

    def keys_and_values(self, context: Context, layer: int, like: Tensor) -> Tensor:
        """(2, rows, kv heads, dim): the context's rows, then room for the block's.

        A block that is not kept gets a copy, in one buffer that all layers, branches and steps reuse. So whatever
        happens to the keys in a denoising call never reaches the cache.
        """
        if self.kept:
            return context.cache.extend(layer, context.length, sum(self.rows), like)
        if like.device not in self._buffers:
            longest = max(each.length for each in self.contexts) + sum(self.rows)
            self._buffers[like.device] = like.new_empty(2, longest, *like.shape[-2:])
        joined = self._buffers[like.device][:, : context.length + sum(self.rows)]
        if context.length:
            joined[:, : context.length] = context.cache.read(layer, context.length)
        return joined

    def _turn(self, rows: int, device: torch.device) -> Tensor:
        offsets = torch.arange(rows, device=device) * int(self.text)
        return rotation(torch.cat([offsets + each.position for each in self.contexts]), self.head_dim, self.theta)
