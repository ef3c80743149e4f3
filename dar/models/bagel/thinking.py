"""Think mode: the model writes a plan, and then reads it before it draws."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dar.models.bagel.blocks import Text
from dar.models.bagel.context import Context
from dar.models.bagel.settings import Settings
from dar.models.bagel.tokenizer import TEXT_END, TEXT_START, BagelTokenizer
from dar.models.bagel.transformer import BagelTransformer


def think(
    transformer: BagelTransformer,
    tokenizer: BagelTokenizer,
    lm_head: Tensor,
    context: Context,
    settings: Settings,
    generator: torch.Generator | None,
) -> str:
    """Writes after `context`, into rows of its cache that the next thing to be read overwrites."""
    ids = [tokenizer.text_start]
    for _ in range(settings.max_think_token_n):
        context, state = transformer(Text(context, torch.tensor(ids[-1:], device=lm_head.device)))
        ids.append(_choose(F.linear(state.to(lm_head), lm_head).float(), settings, generator))
        if ids[-1] == tokenizer.text_end:
            break
    # Upstream drops the last prediction even when it is not the end marker.
    return tokenizer.decode(ids[1:-1]).partition(TEXT_END)[0].partition(TEXT_START)[0]


def _choose(logits: Tensor, settings: Settings, generator: torch.Generator | None) -> int:
    if not settings.do_sample:
        return int(logits.argmax())
    chances = (logits / settings.text_temperature).softmax(dim=-1)
    return int(torch.multinomial(chances.to(generator.device) if generator else chances, 1, generator=generator))
