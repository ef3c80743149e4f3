"""Upstream BAGEL's calling convention with no model behind it, so that its patch is tested without a checkout.

A token is given as its query, key and value, and a pass returns the result of the one layer's attention.
"""

from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import nn

from benchmarks.bagel_shims import packed_attention as flash_attn_varlen_func

TABLE_SIDE = 16


@dataclass
class Cache:
    keys_and_values: list = field(default_factory=list)


class Inference(nn.Module):
    def forward(self, **arguments):
        return self.forward_inference(**arguments)


class Attention(Inference):
    q_proj_moe_gen = None
    by_position = False

    def forward_inference(self, blocks, past_key_values, mode, update_past_key_values):
        past = past_key_values.keys_and_values or [torch.empty(0)] * len(blocks)
        joined = [torch.cat([old, torch.stack([k, v])], dim=1) for old, (_, k, v) in zip(past, blocks, strict=True)]
        if update_past_key_values:
            past_key_values.keys_and_values = joined
        queries, keys = [len(block[0]) for block in blocks], [each.shape[1] for each in joined]
        k, v = torch.cat(joined, dim=1)
        arguments = {"q": torch.cat([block[0] for block in blocks]), "k": k, "v": v}
        arguments |= {"cu_seqlens_q": torch.tensor([0, *accumulate(queries)])}
        arguments |= {"cu_seqlens_k": torch.tensor([0, *accumulate(keys)])}
        arguments |= {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}
        attended = (
            flash_attn_varlen_func(*arguments.values()) if self.by_position else flash_attn_varlen_func(**arguments)
        )
        return attended.split(queries)


class Decoder(Inference):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.ModuleDict({"self_attn": Attention()})])

    def forward_inference(
        self, blocks, query_lens, past_key_values, key_values_lens, update_past_key_values, is_causal, mode="und"
    ):
        return self.layers[0].self_attn(
            blocks=blocks, past_key_values=past_key_values, mode=mode, update_past_key_values=update_past_key_values
        )


class Bagel(nn.Module):
    """`blocks` holds a (query, key, value) for each sample of the packed batch."""

    max_latent_size = vit_max_num_patch_per_side = TABLE_SIDE

    def __init__(self):
        super().__init__()
        self.language_model = nn.ModuleDict({"model": Decoder()})
        for name in ("vae2llm", "llm2vae", "time_embedder", "latent_pos_embed", "vit_pos_embed"):
            self.add_module(name, nn.Identity())

    def read_text(self, cache, blocks):
        return self._run(cache, blocks, update_past_key_values=True, is_causal=True)

    def read_picture(self, cache, blocks, grids, latents):
        places = torch.arange(TABLE_SIDE**2).view(TABLE_SIDE, TABLE_SIDE)
        table = self.latent_pos_embed if latents else self.vit_pos_embed
        table(torch.cat([places[:rows, :columns].flatten() for rows, columns in grids]))
        return self._run(cache, blocks, update_past_key_values=True, is_causal=False, mode="gen" if latents else "und")

    def denoise(self, cache, blocks, timestep=1.0):
        self.time_embedder(torch.full((5,), timestep))
        return self._run(cache, blocks, update_past_key_values=False, is_causal=False, mode="gen")

    def _run(self, cache, blocks, **kind):
        return self.language_model.model(
            blocks=blocks,
            query_lens=torch.tensor([len(block[0]) for block in blocks]),
            past_key_values=cache,
            key_values_lens=torch.tensor([each.shape[1] for each in cache.keys_and_values] or [0] * len(blocks)),
            **kind,
        )
