"""diffusers' real transformers at tiny sizes, with inputs and with their spans written out by hand."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import diffusers
import torch
from diffusers.models.transformers import transformer_flux2

from tests.support import oracle

TEXT = 7
SIZES = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 16}


def transformer(name):
    torch.manual_seed(0)
    if name == "kontext":
        model = diffusers.FluxTransformer2DModel(
            in_channels=4, num_single_layers=1, pooled_projection_dim=32, axes_dims_rope=[4, 4, 8], **SIZES
        )
    elif name == "qwen":
        model = diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, axes_dims_rope=(8, 4, 4), **SIZES | {"num_layers": 3}
        )
    elif name == "omnigen":
        scaling = {"long_factor": list(range(1, 9)), "short_factor": list(range(1, 9))}
        model = diffusers.OmniGenTransformer2DModel(
            hidden_size=32, num_attention_heads=2, num_key_value_heads=2, intermediate_size=32, num_layers=3,
            pad_token_id=0, vocab_size=1000, time_step_dim=4, rope_scaling=scaling,
        )  # fmt: skip
        for block in model.layers:  # It has no QK-norm, and at initial scale its attention is almost uniform.
            block.self_attn.to_q.weight.data *= 3
    else:
        model = diffusers.Flux2Transformer2DModel(
            in_channels=4, num_single_layers=1, timestep_guidance_channels=16, axes_dims_rope=[4] * 4,
            guidance_embeds=name == "flux2", **SIZES,
        )  # fmt: skip
        if name == "klein_kv":
            for block in model.transformer_blocks:
                block.attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
            for block in model.single_transformer_blocks:
                block.attn.set_processor(transformer_flux2.Flux2KVParallelSelfAttnProcessor())
    return model.eval().requires_grad_(False)


@dataclass
class Call:
    """Arguments for a transformer, and for each batch row the target's query rows and the references' key rows."""

    name: str
    arguments: dict
    spans: list
    keys: int

    @torch.no_grad()
    def __call__(self, model):
        output = model(**self.arguments, return_dict=False)
        if self.name != "klein_kv":
            return output[0]
        references = self.arguments["num_ref_tokens"]
        later = self.arguments | {
            "hidden_states": self.arguments["hidden_states"][:, references:] / 2,
            "img_ids": self.arguments["img_ids"][references:],
            "kv_cache": output[1],
            "kv_cache_mode": "cached",
            "num_ref_tokens": 0,
        }
        # Twice from the cache, which shows a patch that writes into it.
        return torch.cat([output[0], model(**later).sample, model(**later).sample])


def call(name, first=(3, 4), second=(5, 2), time=0.25):
    """A target of 9x8 tokens and two references, at flow time `time`."""
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    def ids(number, grid, axes):
        table = torch.cartesian_prod(torch.tensor([number]), torch.arange(grid[0]), torch.arange(grid[1]))
        return torch.nn.functional.pad(table, (0, axes - 3)).float()

    a, b, grids = first[0] * first[1], second[0] * second[1], [(9, 8), first, second]
    if name == "omnigen":  # Its three guidance branches, left-padded alike.
        length = a + b + 6
        places = {0: [[1, 1 + a], [3 + a, 3 + a + b]], 2: [[4, 4 + a], [5 + a, 5 + a + b]]}
        arguments = {
            "hidden_states": noise(3, 4, 18, 16),
            "timestep": torch.full((3,), time),
            "input_ids": torch.randint(1, 99, (3, length), generator=generator),
            "input_img_latents": [noise(1, 4, 2 * rows, 2 * columns) for rows, columns in grids[1:] * 2],
            "input_image_sizes": places,
            "attention_mask": torch.ones(3, length + 73, length + 73),
            "position_ids": torch.arange(length + 73).repeat(3, 1),
        }
        return Call(name, arguments, [((length + 1, length + 73), places.get(row)) for row in range(3)], length + 73)

    arguments = {
        "hidden_states": noise(2, 72 + a + b, 16 if name == "qwen" else 4),
        "encoder_hidden_states": noise(2, TEXT, 16),
        "timestep": torch.full((2,), 1 - time),
    }
    references = [(79, 79 + a), (79 + a, 79 + a + b)]
    if name == "qwen":
        arguments["img_shapes"] = [[(1, *grid) for grid in grids]] * 2
    else:
        axes, step = (3, 1) if name == "kontext" else (4, 10)
        parts = [ids(step * number, grid, axes) for number, grid in enumerate(grids)]
        if name == "klein_kv":
            parts, references = [*parts[1:], parts[0]], [(7, 7 + a), (7 + a, 7 + a + b)]
            arguments |= {"kv_cache_mode": "extract", "num_ref_tokens": a + b}
        arguments |= {"img_ids": torch.cat(parts), "txt_ids": torch.zeros(TEXT, axes)}
    arguments |= {"kontext": {"pooled_projections": noise(2, 32)}, "flux2": {"guidance": torch.ones(2)}}.get(name, {})
    return Call(name, arguments, [((7, 79), references)] * 2, 79 + a + b)


@contextmanager
def oracle_attention(model, spans_for, **options):
    """Runs the oracle before each attention call for which `spans_for(number of keys)` gives spans."""

    def rebalanced(query, key):
        rows = zip(query, key, spans_for(key.shape[1]) or [(None, None)] * len(key), strict=True)
        return torch.stack([oracle(q, k, *spans, **options)[0] if spans[1] else k for q, k, spans in rows])

    if isinstance(model, diffusers.OmniGenTransformer2DModel):
        owner, name, swap = torch.nn.functional, "scaled_dot_product_attention", lambda x: x.transpose(1, 2)
    else:
        owner, name, swap = sys.modules[type(model).__module__], "dispatch_attention_fn", lambda x: x
    stock = getattr(owner, name)
    with mock.patch.object(owner, name, lambda q, k, *a, **kw: stock(q, swap(rebalanced(swap(q), swap(k))), *a, **kw)):
        yield


def expected(model, inputs, **options):
    with oracle_attention(model, lambda keys: keys == inputs.keys and inputs.spans, **options):
        return inputs(model)
