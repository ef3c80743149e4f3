"""Every host at a tiny size, with its spans written out by hand, and steering as its definition gives it.

The oracle runs the stock model and lists or drops keys at PyTorch's own attention. It shares no code with the package.
"""

import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import dar
from benchmarks import bagel_shims, omnigen2_shims
from dar.models.adapters import adapter_for
from tests.models.bagel import golden as bagel
from tests.models.omnigen2 import golden as omnigen2
from tests.patches import tiny
from tests.support import oracle

DIFFUSERS = ("flux2", "klein", "klein_kv", "kontext", "qwen", "omnigen")
OURS = (*DIFFUSERS, "registered", "omnigen2", "bagel")
UPSTREAM = ("upstream omnigen2", "upstream omnigen2 flash", "upstream bagel")
HOSTS = [*OURS, *(pytest.param(name, marks=pytest.mark.upstream) for name in UPSTREAM)]
GRIDS = ((4, 6), (6, 2))


class Tokens(NamedTuple):
    image: int
    start: int
    grid: tuple


@dataclass
class Rig:
    """`rows` gives, for the number of keys of a joint attention, each batch row's target queries and references.
    `cached` gives, for the same, how many rows later the target's keys are than those queries."""

    model: Any
    run: Callable
    rows: dict
    cached: Callable = lambda keys: 0

    def mask(self, image, quadrants):
        """A picture of that reference's shape, in four flat parts."""
        rows, columns = next(one.grid for one in next(iter(self.rows.values()))[0][1] if one.image == image)
        return Image.fromarray(np.kron(np.array(quadrants) * 255, np.ones((8 * rows, 8 * columns))).astype(np.uint8))

    def expected(self, strength=(1, 1), quadrants=(None, None), rebalance=None, listed=None, shares=None):
        """`rebalance` holds the options of DAR's oracle, which acts first. `listed(weights)` lists keys by those.

        `shares` collects, for each call with references, the (before, after) of image 1, image 2, text and target.
        """
        stock = F.scaled_dot_product_attention

        def attention(query, key, value, attn_mask=None, *args, **options):
            if key.shape[2] not in self.rows:
                return stock(query, key, value, attn_mask, *args, **options)
            attended = []
            for row, (target, references) in enumerate(self.rows[key.shape[2]]):
                q, k, v, times = query[row], key[row], value[row], np.ones(key.shape[2])
                spans = [(start, start + rows * columns) for _, start, (rows, columns) in references]
                shift = min(0, q.shape[1] - target[1])  # OmniGen2's last layer has only the target's queries.
                where = (target[0] + shift, target[1] + shift)
                if rebalance is not None and spans:
                    scaled, *_, weights = oracle(q.transpose(0, 1), k.transpose(0, 1), where, spans, **rebalance)
                    if listed:
                        times[np.concatenate([np.arange(*span) for span in spans])] = listed(weights)
                    else:
                        k = scaled.transpose(0, 1)
                for (image, _, grid), span in zip(references, spans, strict=True):
                    times[slice(*span)] *= strength[image] * _kept(quadrants[image], grid)
                if (times % 1).any():  # Listing every key four times changes nothing, and lets a quarter be counted.
                    times *= 4
                assert not (times % 1).any()
                index = torch.from_numpy(np.repeat(np.arange(len(times)), times.astype(int)))

                def attend(k, v, index, q=q, row=row):
                    mask = None if attn_mask is None else attn_mask[row % len(attn_mask)][None, ..., index]
                    return stock(q[None], k[None, :, index], v[None, :, index], mask, *args, **options)

                attended.append(attend(k, v, index))
                if shares is not None and spans:  # With a label as each key's value, attention sums by label.
                    labels = torch.full((key.shape[2],), 2)
                    labels[torch.arange(*target) + self.cached(key.shape[2])] = 3
                    for (image, *_), span in zip(references, spans, strict=True):
                        labels[slice(*span)] = image
                    values = F.one_hot(labels, v.shape[-1]).to(v).expand_as(v)
                    both = torch.cat([attend(key[row], values, slice(None)), attend(k, values, index)])
                    sampled = np.linspace(where[0], where[1] - 1, min(64, where[1] - where[0])).astype(int)
                    shares.append(both[:, :, sampled, :4].mean((1, 2)).T.numpy())
            return torch.cat(attended)

        with mock.patch.object(F, "scaled_dot_product_attention", attention):
            return self.run()


def _kept(quadrants, grid):
    halves = np.kron(np.ones((2, 2)) if quadrants is None else quadrants, np.ones(grid))
    return halves.reshape(grid[0], 2, grid[1], 2).mean(axis=(1, 3)).ravel()


@contextmanager
def open_rig(name):
    if name.startswith("upstream"):
        variable = f"DAR_{name.split()[1].upper()}_SRC"
        checkout = Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))
    if name in DIFFUSERS:
        yield _diffusers(name)
    elif name == "registered":
        yield _registered()
    elif name == "omnigen2":
        yield _omnigen2(omnigen2.load().transformer)
    elif name == "bagel":
        yield _bagel(dar.load(bagel.CHECKPOINT, "cpu"))
    elif name == "upstream bagel":
        bagel_shims.import_upstream(checkout)
        bagel_shims.use_pytorch_attention()
        with bagel_shims.running_on("cpu", torch.float32):
            with mock.patch("dar.models.bagel.upstream.require_hardware"):
                pipe = adapter_for(bagel.CHECKPOINT, device="cpu", upstream=checkout).load()
            yield _bagel(pipe)
    else:
        model = adapter_for(omnigen2.CHECKPOINT, device="cpu", upstream=checkout).load().transformer
        table = model.rope_embedder.get_freqs_cis(model.config.axes_dim_rope, model.config.axes_lens, theta=10000)
        rig = _omnigen2(model, freqs_cis=table)
        if not name.endswith("flash"):
            yield rig
            return
        with omnigen2_shims.flash_processors(model.layers):  # Its attention goes row by row, without the padding.
            rig.rows = {row[0][1]: [row] for row in next(iter(rig.rows.values()))}
            yield rig


def _diffusers(name):
    model, call = tiny.transformer(name), tiny.call(name, *GRIDS)
    rows = [
        (target, [Tokens(image, start, GRIDS[image]) for image, (start, _) in enumerate(spans or ())])
        for target, spans in call.spans
    ]
    return Rig(model, lambda: call(model), {call.keys: rows}, lambda _: 36 if name == "klein_kv" else 0)


class Attention(torch.nn.Linear):
    def forward(self, tokens):
        query, key, value = (2 * super().forward(tokens)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return tokens + F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class Model(torch.nn.Sequential):
    pass


def _registered():
    torch.manual_seed(0)
    model, tokens = Model(Attention(16, 48), Attention(16, 48)).requires_grad_(False), torch.randn(1, 50, 16)
    layout = dar.Layout((38, 50), [dar.Span(1, 25, grid=GRIDS[0]), dar.Span(26, 38, grid=GRIDS[1])])
    dar.register_host(Model, attention=list, layout=lambda *_: layout)
    return Rig(model, lambda: model(tokens), {50: [((38, 50), [Tokens(0, 1, GRIDS[0]), Tokens(1, 26, GRIDS[1])])]})


def _omnigen2(model, **more):
    """Two rows with 9 and 5 tokens of text, so the second is padded; then the references, and a target of 5x7."""
    generator = torch.Generator().manual_seed(0)
    *references, target = (
        torch.randn(2, model.config.in_channels, 2 * rows, 2 * columns, generator=generator)
        for rows, columns in (*GRIDS, (5, 7))
    )
    text = torch.randn(2, 9, model.config.text_feat_dim, generator=generator)
    more |= {"text_attention_mask": torch.arange(9) < torch.tensor([[9], [5]])}
    more |= {"ref_image_hidden_states": [[one[row] for one in references] for row in (0, 1)]}
    rows = [((n + 36, n + 71), [Tokens(0, n, GRIDS[0]), Tokens(1, n + 24, GRIDS[1])]) for n in (9, 5)]
    return Rig(model, torch.no_grad()(lambda: model(target, torch.full((2,), 0.3), text, **more)), {80: rows})


def _bagel(pipe):
    """One step of a recorded case, whose spans are upstream's own: VAE tokens and ViT tokens for each picture."""
    case = bagel.TWO_REFS
    recorded, tokens = case.record["expected"], len(case.tensors("off")["final_latents"])
    grids = [
        (image, tuple(side // patch for side in reference[kind]))
        for image, reference in enumerate(recorded["references"])
        for kind, patch in (("vae_hw", 16), ("vit_hw", 14))
    ]
    rows = {}
    for branch in recorded["branches"].values():
        if branch["spans"]:
            spans = [Tokens(n, span["start"], grid) for (n, grid), span in zip(grids, branch["spans"], strict=True)]
            rows[branch["cache_len"] + tokens + 2] = [((1, tokens + 1), spans)]
    return Rig(pipe, lambda: case.latents(pipe, num_timesteps=2), rows, lambda keys: keys - tokens - 2)
