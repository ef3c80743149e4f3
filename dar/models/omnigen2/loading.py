"""From the official folder to a pipeline. Unknown config keys are ignored; missing weights are errors."""

import inspect
import math
import re
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from diffusers import AutoencoderKL
from transformers import AutoTokenizer, Qwen2Config, Qwen2Model

from dar.errors import InputError
from dar.models.omnigen2.model import OmniGen2Transformer
from dar.models.omnigen2.pipeline import OmniGen2Pipeline
from dar.models.placement import Placement
from dar.models.weights import match_weights, read_config, weight_files

_DECODER_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
)


def load(folder: Path, placement: Placement) -> OmniGen2Pipeline:
    schedule = read_config(folder / "scheduler" / "scheduler_config.json")
    tokenizer = _load_tokenizer(folder / "processor")
    with init_empty_weights():
        transformer = _build(OmniGen2Transformer, folder / "transformer" / "config.json")
        vae = _build(AutoencoderKL, folder / "vae" / "config.json")
        text_encoder = _build_text_encoder(folder / "mllm" / "config.json")
    parts = {
        "vae": (vae, match_weights(vae, weight_files(folder / "vae"))),
        "text_encoder": (text_encoder, match_weights(text_encoder, weight_files(folder / "mllm"), _decoder_name)),
        "transformer": (transformer, match_weights(transformer, weight_files(folder / "transformer"))),
    }
    for name, (module, weights) in parts.items():
        placement.fill(module, weights, name)
    return OmniGen2Pipeline(transformer, vae, text_encoder, tokenizer, bool(schedule.get("dynamic_time_shift", True)))


def _build(model_class: Any, path: Path) -> Any:
    config, known = read_config(path), inspect.signature(model_class.__init__).parameters
    # A bad size fails at once, but a bad factor only after the weights have loaded.
    for name, value in config.items():
        is_factor = name in known and isinstance(known[name].default, float)
        if is_factor and not (isinstance(value, int | float) and math.isfinite(value)):
            raise InputError(f"{path}: `{name}` must be a finite number, not {value!r}. Mend it or download it again.")
    try:
        return model_class(**{name: value for name, value in config.items() if name in known})
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: does not describe a model ({error}). Download it again.") from error


def _build_text_encoder(path: Path) -> Qwen2Model:
    """On text alone, Qwen2.5-VL's decoder is a plain Qwen2, so its vision tower and vocabulary head are left out."""
    config = read_config(path)
    config |= config.get("text_config") or {}
    config |= config.get("rope_parameters") or {}
    try:
        sizes = {name: config[name] for name in _DECODER_SIZES if name in config}
        return Qwen2Model(Qwen2Config(**sizes, rope_theta=float(config.get("rope_theta", 1e6))))
    except Exception as error:  # transformers validates configs with exception classes of its own.
        raise InputError(f"{path}: does not describe a Qwen2.5-VL model ({error}). Download it again.") from error


def _decoder_name(stored: str) -> str | None:
    """transformers has saved the decoder under several prefixes."""
    name = re.sub(r"^((model|language_model)\.)*", "", stored)
    return None if name.startswith("visual.") or name == "lm_head.weight" else name


def _load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise InputError(f"{folder} holds no tokenizer.json. The checkpoint is incomplete: download it again.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers package raises bare Exceptions.
        raise InputError(f"{folder}: the tokenizer cannot be read ({error}). Download it again.") from error
