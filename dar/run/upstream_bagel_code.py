"""Importing a checkout of ByteDance-Seed/Bagel, and building its models at a checkpoint's sizes."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import init_empty_weights

from dar.errors import InputError, UnsupportedError
from dar.models.bagel.checkpoint import Sizes
from dar.models.bagel.vae import LATENT_PATCH, PIXELS_PER_TOKEN, SCALE, SHIFT

_MODULES = {
    "inferencer": "inferencer",
    "bagel": "modeling.bagel",
    "qwen2": "modeling.qwen2.modeling_qwen2",
    "tokenization": "modeling.qwen2.tokenization_qwen2",
    "autoencoder": "modeling.autoencoder",
    "data_utils": "data.data_utils",
    "transforms": "data.transforms",
}


def import_checkout(checkout: Path) -> SimpleNamespace:
    """Upstream's modules, under the keys of `_MODULES`."""
    checkout = checkout.expanduser().resolve()
    if not (checkout / "inferencer.py").is_file() or not (checkout / "modeling" / "bagel").is_dir():
        raise InputError(f"{checkout} is not a checkout of ByteDance-Seed/Bagel: no inferencer.py and modeling/bagel.")
    for name in ("inferencer", "modeling", "data"):
        if name in sys.modules and checkout not in Path(getattr(sys.modules[name], "__file__", None) or "").parents:
            raise UnsupportedError(f"Upstream BAGEL needs the module name {name!r}, which this process has given away.")
    sys.path.insert(0, str(checkout))
    try:
        code = SimpleNamespace(**{key: importlib.import_module(name) for key, name in _MODULES.items()})
    except ImportError as error:
        raise UnsupportedError(
            f"Upstream BAGEL cannot be imported ({error}). Install {checkout / 'requirements.txt'}, "
            "or leave out --upstream to use the built-in runtime."
        ) from error
    finally:
        sys.path.remove(str(checkout))
    # transformers 5 has no entry for plain RoPE any more.
    code.qwen2.ROPE_INIT_FUNCTIONS = {"default": _plain_rope} | code.qwen2.ROPE_INIT_FUNCTIONS
    return code


def empty_model(code: SimpleNamespace, sizes: Sizes) -> Any:
    """Upstream's `Bagel`, without weights."""
    language = code.bagel.Qwen2Config(
        **_without(sizes.transformer, "patch_dim", "grid_side"),
        layer_module="Qwen2MoTDecoderLayer",
        qk_norm=True,
        tie_word_embeddings=False,
        pad_token_id=None,
    )
    vision = code.bagel.SiglipVisionConfig(
        **_without(sizes.vit, "grid_side", "output_size"),
        image_size=sizes.vit["grid_side"] * sizes.vit["patch_size"],
        rope=False,
    )
    config = code.bagel.BagelConfig(
        llm_config=language,
        vit_config=vision,
        vae_config=_vae_parameters(code, sizes),
        latent_patch_size=LATENT_PATCH,
        max_latent_size=sizes.transformer["grid_side"],
        vit_max_num_patch_per_side=sizes.vit["grid_side"],
    )
    with init_empty_weights():
        model = code.bagel.Bagel(code.bagel.Qwen2ForCausalLM(language), code.bagel.SiglipVisionModel(vision), config)
        model.vit_model.vision_model.embeddings.convert_conv2d_to_linear(vision, meta=True)
    return model


def empty_vae(code: SimpleNamespace, sizes: Sizes) -> Any:
    with init_empty_weights():
        return code.autoencoder.AutoEncoder(_vae_parameters(code, sizes))


def _vae_parameters(code: SimpleNamespace, sizes: Sizes) -> Any:
    widths = sizes.vae["widths"]
    return code.autoencoder.AutoEncoderParams(
        resolution=256,
        in_channels=3,
        out_ch=3,
        downsample=PIXELS_PER_TOKEN // LATENT_PATCH,
        ch=widths[0],
        ch_mult=[width // widths[0] for width in widths],
        num_res_blocks=sizes.vae["blocks"],
        z_channels=sizes.vae["channels"],
        scale_factor=SCALE,
        shift_factor=SHIFT,
    )


def _without(values: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _plain_rope(config: Any, device: torch.device | None) -> tuple[torch.Tensor, float]:
    """The frequencies, and the factor on attention."""
    head_dim = config.hidden_size // config.num_attention_heads
    return 1 / config.rope_theta ** (torch.arange(0, head_dim, 2, device=device).float() / head_dim), 1.0
