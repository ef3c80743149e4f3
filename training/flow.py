"""Flow matching for OmniGen2's transformer, with the text encoder learning beside it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dar.demo.scenes import INSTRUCTIONS, Pair, Scene
from dar.models.omnigen2.conditioning import CHAT_TEMPLATE
from dar.models.omnigen2.model import OmniGen2Transformer
from training.autoencoder import CHANNELS
from training.loop import minimise

_BATCH = 16


def build_transformer(text_width: int) -> OmniGen2Transformer:
    """8x8 tokens a picture. It has no refiners, so every layer is a joint one, where DAR acts."""
    transformer = OmniGen2Transformer(
        patch_size=3,
        in_channels=CHANNELS,
        hidden_size=96,
        num_layers=4,
        num_refiner_layers=0,
        num_attention_heads=3,
        num_kv_heads=3,
        multiple_of=32,
        ffn_dim_multiplier=0.5,
        axes_dim_rope=(4, 14, 14),
        text_feat_dim=text_width,
        timestep_scale=10.0,
    )
    # The two references must look different from the start, or the model long averages them.
    nn.init.normal_(transformer.image_index_embedding, std=0.5)
    return transformer


def train_flow(
    transformer: OmniGen2Transformer,
    text_encoder: Any,
    tokenizer: Any,
    latents: Mapping[Pair, Tensor],
    scenes: Iterator[Scene],
    steps: int,
) -> None:
    prompts = [CHAT_TEMPLATE.format(prompt=instruction) for instruction in INSTRUCTIONS]
    token_ids = tokenizer(prompts, return_tensors="pt").input_ids

    def loss() -> Tensor:
        batch = list(itertools.islice(scenes, _BATCH))
        texts = text_encoder(input_ids=token_ids, use_cache=False).last_hidden_state
        wanted = torch.stack([latents[scene.wanted] for scene in batch])
        noise = torch.randn_like(wanted)
        # Mostly near pure noise: later the picture gives itself away, and nothing is learned about the references.
        time = torch.rand(_BATCH) ** 4
        velocity = transformer(
            torch.lerp(noise, wanted, time[:, None, None, None]),
            time,
            texts[[INSTRUCTIONS.index(scene.instruction) for scene in batch]],
            ref_image_hidden_states=[[latents[pair] for pair in scene.references] for scene in batch],
        )
        # Weighed as the error in the finished picture, which shrinks with the way left to go.
        errors = F.mse_loss(velocity.float(), wanted - noise, reduction="none").mean((1, 2, 3))
        return (errors * (1 - time) ** 2).mean()

    minimise("transformer", loss, _optimizers(transformer, text_encoder), steps)


def _optimizers(transformer: OmniGen2Transformer, text_encoder: Any) -> list[torch.optim.Optimizer]:
    matrices: list[nn.Parameter] = []
    others = list(text_encoder.parameters())
    for name, weight in transformer.named_parameters():
        in_block = ".attn." in name or ".feed_forward." in name
        (matrices if in_block and weight.ndim == 2 else others).append(weight)
    return [
        torch.optim.Muon(matrices, 3e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(others, 2e-3, betas=(0.9, 0.98), fused=True),
    ]
