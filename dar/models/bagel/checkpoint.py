"""The sizes of a BAGEL checkpoint, from its two config files and its tensors' shapes.

config.json is never read: in published checkpoints it is stale, or not JSON at all.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from dar.errors import InputError, bullets
from dar.models.bagel.names import LM_HEAD
from dar.models.weights import list_tensors, read_config

MODEL_FILE, VAE_FILE, TOKENIZER_FILE = "ema.safetensors", "ae.safetensors", "tokenizer.json"
LLM_CONFIG, VIT_CONFIG = "llm_config.json", "vit_config.json"

Shapes = dict[str, list[int]]


class _Widths(BaseModel, allow_inf_nan=False):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt

    @model_validator(mode="after")
    def _whole_heads(self) -> "_Widths":
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self


class LanguageConfig(_Widths):
    vocab_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_key_value_heads: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    # transformers 5 saves it one level down.
    rope_theta: PositiveFloat = Field(
        validation_alias=AliasChoices("rope_theta", AliasPath("rope_parameters", "rope_theta"))
    )
    max_position_embeddings: PositiveInt = 32768
    # Other values would load without complaint and give other pictures.
    hidden_act: Literal["silu"] = Field("silu", exclude=True)
    rope_scaling: None = Field(None, exclude=True)
    rope_type: Literal["default"] = Field(
        "default", validation_alias=AliasPath("rope_parameters", "rope_type"), exclude=True
    )


class VisionConfig(_Widths):
    patch_size: PositiveInt
    layer_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"


@dataclass(frozen=True)
class Sizes:
    """The arguments that build the transformer, the ViT and the VAE."""

    transformer: dict[str, Any]
    vit: dict[str, Any]
    vae: dict[str, Any]


def read_sizes(folder: Path) -> Sizes:
    language = _read_config(folder / LLM_CONFIG, LanguageConfig)
    vision = _read_config(folder / VIT_CONFIG, VisionConfig)
    model, vae = _read_shapes(folder / MODEL_FILE), _read_shapes(folder / VAE_FILE)
    try:
        if model[LM_HEAD] != (head := [language.vocab_size, language.hidden_size]):  # Not loaded until think mode.
            raise InputError(f"{folder}: {LLM_CONFIG} needs {LM_HEAD} to be {head}, but it is {model[LM_HEAD]}.")
        return sizes_from(language, vision, model, vae)
    except KeyError as error:
        file = VAE_FILE if error.args[0].startswith("encoder.") else MODEL_FILE
        raise InputError(f"{folder / file}: has no tensor {error}. Use a checkpoint in the official format.") from error


def sizes_from(language: LanguageConfig, vision: VisionConfig, model: Shapes, vae: Shapes) -> Sizes:
    levels = _count(r"encoder\.down\.(\d+)\.", vae)
    return Sizes(
        transformer={
            **language.model_dump(),
            "patch_dim": model["llm2vae.weight"][0],
            "grid_side": math.isqrt(model["latent_pos_embed.pos_embed"][0]),
        },
        vit={
            **vision.model_dump(),
            # The config file names one layer more than is stored and used.
            "num_hidden_layers": _count(r"vit_model\.vision_model\.encoder\.layers\.(\d+)\.", model),
            "grid_side": math.isqrt(model["vit_pos_embed.pos_embed"][0]),
            "output_size": language.hidden_size,
        },
        vae={
            "widths": tuple(vae[f"encoder.down.{level}.block.0.conv1.weight"][0] for level in range(levels)),
            "blocks": _count(r"encoder\.down\.0\.block\.(\d+)\.", vae),
            "channels": vae["encoder.conv_out.weight"][0] // 2,
        },
    )


def _read_shapes(path: Path) -> Shapes:
    return {name: tensor.shape for name, tensor in list_tensors([path]).items()}


def _count(pattern: str, shapes: Shapes) -> int:
    return 1 + max((int(found[1]) for name in shapes if (found := re.match(pattern, name))), default=0)


_Config = TypeVar("_Config", bound=BaseModel)


def _read_config(path: Path, schema: type[_Config]) -> _Config:
    try:
        return schema.model_validate(read_config(path))
    except ValidationError as error:
        problems = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
        raise InputError(f"{path}: not a config that BAGEL can be built from.{bullets(problems)}") from error
