"""A layer of BAGEL's language model: two experts that share one attention."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from torch import Tensor, nn

from dar.models.attention import attend
from dar.models.bagel.expert import AfterAttention, BeforeAttention
from dar.models.bagel.plan import Plan


class BagelAttnProcessor:
    _attention_backend: Any = None  # Set by diffusers' `set_attention_backend`.

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        return attend(query, key, value, causal=causal, backend=self._attention_backend)


class BagelAttention(nn.Module, AttentionModuleMixin):
    """The attention of one block after one context, on (1, tokens, heads, dim). The block's keys come last."""

    def __init__(self) -> None:
        super().__init__()
        self.processor = BagelAttnProcessor()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *, causal: bool, branch: int | None) -> Tensor:
        """`branch` is for hooks: the context's place in a denoising plan, or None if the keys are the cache's own."""
        return self.processor(query, key, value, causal and query.shape[1] > 1)  # A lone token needs no mask.


class BagelLayer(nn.Module):
    """Each expert's tokens stay in a tensor of their own, in which the guidance branches follow one another.

    So a step reads every weight once, which is what counts for the base expert (two tokens a branch) and under
    offload. Only attention runs branch by branch, because the contexts differ in length.
    """

    def __init__(self, index: int, width: int, mlp_width: int, heads: int, kv_heads: int, eps: float) -> None:
        super().__init__()
        self.index = index
        self.before = nn.ModuleList(BeforeAttention(width, heads, kv_heads, eps) for _ in range(2))
        self.attention = BagelAttention()
        self.after = nn.ModuleList(AfterAttention(width, mlp_width, eps) for _ in range(2))

    def forward(self, streams: list[Tensor], plan: Plan) -> list[Tensor]:
        """`streams` holds the (rows, width) tokens of the base expert and, if it has any, of the generation expert."""
        projected = _per_expert(self.before, streams, plan.turns(streams[0].device))
        blocks = [self._attend(projected, plan, branch) for branch in range(len(plan.contexts))]
        if len(streams) == 1:
            attended = blocks
        else:
            markers = torch.cat([row for block in blocks for row in (block[:1], block[-1:])])
            attended = [markers, torch.cat([block[1:-1] for block in blocks])]
        return _per_expert(self.after, streams, attended)

    def _attend(self, projected: list[tuple[Tensor, ...]], plan: Plan, branch: int) -> Tensor:
        query, key, value = (_in_order(kind, plan, branch) for kind in zip(*projected, strict=True))
        context = plan.contexts[branch]
        keys, values = plan.keys_and_values(context, self.index, like=key[0])
        torch.cat(key, out=keys[context.length :])
        torch.cat(value, out=values[context.length :])
        attended = self.attention(
            torch.cat(query)[None], keys[None], values[None], causal=plan.text, branch=None if plan.kept else branch
        )
        return attended[0].flatten(1)


def _per_expert(blocks: nn.ModuleList, streams: list[Tensor], extras: list[Tensor]) -> list[Any]:
    # For the compiler: it tunes its kernels on the first call, which should not be the base expert's two markers, and
    # it compiles again for a tensor that is a view, which a detached one is not.
    experts = reversed(range(len(streams)))
    return [blocks[expert](streams[expert].detach(), extras[expert].detach()) for expert in experts][::-1]


def _in_order(streams: Sequence[Tensor], plan: Plan, branch: int) -> list[Tensor]:
    """Views of one branch's tokens, as they follow one another in its block."""
    base, *generated = (each.narrow(0, branch * rows, rows) for each, rows in zip(streams, plan.rows, strict=True))
    return [base[:1], *generated, base[1:]] if generated else [base]
