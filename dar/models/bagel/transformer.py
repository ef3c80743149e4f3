"""BAGEL's language model, with the layers that lead latents into and out of it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding
from torch import Tensor, nn

from dar.layout import Span
from dar.models.bagel.blocks import Reference, Target, Text
from dar.models.bagel.context import Context
from dar.models.bagel.grid import Grid, PositionTable
from dar.models.bagel.layer import BagelLayer
from dar.models.bagel.plan import Plan

_TIME_FREQUENCIES = 128


class LatentEmbedding(nn.Module):
    def __init__(self, patch_dim: int, width: int, grid_side: int) -> None:
        super().__init__()
        self.vae2llm = nn.Linear(patch_dim, width)
        self.time = TimestepEmbedding(2 * _TIME_FREQUENCIES, width)
        self.position = PositionTable(grid_side, width)

    def forward(self, patches: Tensor, grid: Grid, timestep: float) -> Tensor:
        steps = torch.arange(_TIME_FREQUENCIES, dtype=torch.float32, device=patches.device)
        angles = timestep * torch.exp(steps * (-math.log(10_000) / _TIME_FREQUENCIES))
        time = self.time(torch.cat([angles.cos(), angles.sin()])[None].to(patches.dtype))
        return self.position(self.vae2llm(patches) + time, grid)


class BagelTransformer(ModelMixin, ConfigMixin):
    """The defaults are those of BAGEL-7B-MoT. `lm_head` is left out: only think mode needs it."""

    _no_split_modules: ClassVar[list[str]] = ["BagelLayer", "LatentEmbedding"]
    _repeated_blocks: ClassVar[list[str]] = ["BeforeAttention", "AfterAttention"]

    @register_to_config
    def __init__(
        self,
        vocab_size: int = 152064,
        hidden_size: int = 3584,
        intermediate_size: int = 18944,
        num_hidden_layers: int = 28,
        num_attention_heads: int = 28,
        num_key_value_heads: int = 4,
        rms_norm_eps: float = 1e-6,
        rope_theta: float = 1e6,
        max_position_embeddings: int = 32768,
        patch_dim: int = 64,
        grid_side: int = 64,
    ) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocab_size, hidden_size)
        self.embed_latents = LatentEmbedding(patch_dim, hidden_size, grid_side)
        self.layers = nn.ModuleList(
            BagelLayer(index, hidden_size, intermediate_size, num_attention_heads, num_key_value_heads, rms_norm_eps)
            for index in range(num_hidden_layers)
        )
        self.norm = nn.RMSNorm(hidden_size, rms_norm_eps)
        self.norm_moe_gen = nn.RMSNorm(hidden_size, rms_norm_eps)
        self.llm2vae = nn.Linear(hidden_size, patch_dim)

    def forward(self, block: Text | Reference | Target) -> tuple[Context, Tensor] | Context | Tensor:
        """The one way in, because offload hooks bring the weights only for `forward`.

        Returns:
            For a `Text`, the longer context and the last token's final state. For a `Reference`, the longer
            context. For a `Target`, the velocities in float32: (contexts, patches, patch_dim).
        """
        if isinstance(block, Target):
            return self._velocities(block)
        return self._read_text(block) if isinstance(block, Text) else self._read_reference(block)

    def plan_target(self, contexts: Sequence[Context], grid: Grid) -> Plan:
        return self._plan(contexts, (2, grid[0] * grid[1]), kept=False)

    def _read_text(self, text: Text) -> tuple[Context, Tensor]:
        context, count = text.context, len(text.ids)
        (hidden,) = self._run([self.embed_tokens(text.ids)], self._plan([context], (count,), text=True))
        longer = replace(context, length=context.length + count, position=context.position + count)
        return longer, self.norm(hidden[-1])

    def _read_reference(self, reference: Reference) -> Context:
        context, markers = reference.context, self.embed_tokens(reference.markers)
        tokens = reference.tokens.to(markers)
        if reference.latent:
            streams = [markers, self.embed_latents(tokens, reference.grid, 0.0)]
        else:
            streams = [torch.cat([markers[:1], tokens, markers[1:]])]
        self._run(streams, self._plan([context], tuple(len(stream) for stream in streams)))
        span = Span(context.length + 1, context.length + 1 + len(tokens), reference.image, reference.grid)
        return Context(context.cache, span.stop + 1, context.position + 1, (*context.references, span))

    def _velocities(self, target: Target) -> Tensor:
        branches = len(target.plan.contexts)
        markers = self.embed_tokens(target.markers)
        tokens = self.embed_latents(target.latents.to(markers), target.grid, target.timestep)
        _, hidden = self._run([markers.repeat(branches, 1), tokens.repeat(branches, 1)], target.plan)
        return self.llm2vae(self.norm_moe_gen(hidden)).unflatten(0, (branches, -1)).float()

    def _plan(self, contexts: Sequence[Context], rows: tuple[int, ...], text: bool = False, kept: bool = True) -> Plan:
        head_dim = self.config.hidden_size // self.config.num_attention_heads
        return Plan(tuple(contexts), rows, head_dim, self.config.rope_theta, text, kept)

    def _run(self, streams: list[Tensor], plan: Plan) -> list[Tensor]:
        for layer in self.layers:
            streams = layer(streams, plan)
        return streams
