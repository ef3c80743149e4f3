"""From the tensor names of the official files to those of the built-in modules."""

import re
from collections.abc import Iterable

LM_HEAD = "language_model.lm_head.weight"

_LAYER = r"^language_model\.model\.(layers\.\d+)\."
_BEFORE = r"(?:self_attn\.)?(input_layernorm|[qkv]_proj|[qk]_norm)"
_AFTER = r"(?:self_attn\.)?(post_attention_layernorm|o_proj)"

# A new name starts with its component. Expert 0 is the base expert.
_MODEL_RULES = (
    (rf"{_LAYER}{_BEFORE}\.", r"transformer.\1.before.0.\2."),
    (rf"{_LAYER}{_BEFORE}_moe_gen\.", r"transformer.\1.before.1.\2."),
    (rf"{_LAYER}{_AFTER}\.", r"transformer.\1.after.0.\2."),
    (rf"{_LAYER}{_AFTER}_moe_gen\.", r"transformer.\1.after.1.\2."),
    (rf"{_LAYER}mlp\.", r"transformer.\1.after.0."),
    (rf"{_LAYER}mlp_moe_gen\.", r"transformer.\1.after.1."),
    (r"^language_model\.model\.", "transformer."),
    (r"^time_embedder\.mlp\.0\.", "transformer.embed_latents.time.linear_1."),
    (r"^time_embedder\.mlp\.2\.", "transformer.embed_latents.time.linear_2."),
    (r"^latent_pos_embed\.pos_embed$", "transformer.embed_latents.position.weight"),
    (r"^vae2llm\.", "transformer.embed_latents.vae2llm."),
    (r"^llm2vae\.", "transformer.llm2vae."),
    (r"^vit_model\.vision_model\.(embeddings\.)?|^connector\.", "vit."),
    (r"^vit_pos_embed\.pos_embed$", "vit.vit_pos_embed.weight"),
)

_VAE_RULES = (
    (r"\.down\.(\d+)\.", r".down_blocks.\1."),
    (r"\.block\.", ".resnets."),
    (r"\.(up|down)sample\.", r".\1samplers.0."),
    (r"\.nin_shortcut\.", ".conv_shortcut."),
    (r"\.norm_out\.", ".conv_norm_out."),
    (r"\.mid\.block_1\.", ".mid_block.resnets.0."),
    (r"\.mid\.block_2\.", ".mid_block.resnets.1."),
    (r"\.mid\.attn_1\.norm\.", ".mid_block.attentions.0.group_norm."),
    (r"\.mid\.attn_1\.proj_out\.", ".mid_block.attentions.0.to_out.0."),
    (r"\.mid\.attn_1\.", ".mid_block.attentions.0.to_"),
)


def model_name(official: str) -> str | None:
    """For a tensor of ema.safetensors; None for the one that is not loaded with the rest."""
    return None if official == LM_HEAD else _renamed(official, _MODEL_RULES)


def vae_name(official: str, levels: int) -> str:
    """For a tensor of ae.safetensors. diffusers numbers the decoder's levels in the order they run."""
    name = re.sub(r"\.up\.(\d+)\.", lambda level: f".up_blocks.{levels - 1 - int(level[1])}.", official)
    return _renamed(name, _VAE_RULES)


def _renamed(name: str, rules: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name
