"""Running upstream OmniGen2's own pipeline from a checkout."""

import dataclasses
import importlib
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image
from transformers import Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLProcessor

from dar.errors import InputError, UnsupportedError
from dar.models.common import check_text, to_picture
from dar.models.omnigen2.settings import DEFAULT_SIDE, Settings, check_prompt_length
from dar.models.weights import from_pretrained

_MODULES = {
    "transformer": "models.transformers.transformer_omnigen2",
    "scheduler": "schedulers.scheduling_flow_match_euler_discrete",
    "pipeline": "pipelines.omnigen2.pipeline_omnigen2",
}


def import_checkout(checkout: Path) -> SimpleNamespace:
    """Upstream's modules, under the keys of `_MODULES`."""
    checkout = checkout.expanduser().resolve()
    if not (checkout / "omnigen2" / "pipelines").is_dir():
        raise InputError(f"{checkout} is not a checkout of VectorSpaceLab/OmniGen2: it has no omnigen2/pipelines.")
    sys.path.insert(0, str(checkout))
    try:
        if not torch.cuda.is_available():  # Otherwise its Triton norm asks for the GPU on import.
            vars(importlib.import_module("omnigen2.utils.import_utils"))["_triton_available"] = False
        return SimpleNamespace(**{key: importlib.import_module(f"omnigen2.{name}") for key, name in _MODULES.items()})
    except ImportError as error:
        raise UnsupportedError(
            f"Upstream OmniGen2 cannot be imported ({error}). Install {checkout / 'requirements.txt'}, "
            "or leave out --upstream to use the built-in runtime."
        ) from error
    finally:
        sys.path.remove(str(checkout))


def open_upstream_omnigen2(code: SimpleNamespace, folder: Path, dtype: torch.dtype) -> Any:
    """From its five parts, since its `from_pretrained` would run the checkpoint's own Python files."""

    def weights(model_class: Any, part: str) -> Any:
        return from_pretrained(model_class, folder / part, dtype)

    try:
        return code.pipeline.OmniGen2Pipeline(
            transformer=weights(code.transformer.OmniGen2Transformer2DModel, "transformer"),
            vae=weights(AutoencoderKL, "vae"),
            scheduler=code.scheduler.FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler"),
            mllm=weights(Qwen2_5_VLForConditionalGeneration, "mllm"),
            processor=Qwen2_5_VLProcessor.from_pretrained(folder / "processor"),
        )
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}: upstream's classes cannot load this checkpoint: {error}") from error


def draw(
    pipeline: Any, prompt: str, references: list[Image.Image], generator: torch.Generator, settings: Settings
) -> Image.Image:
    for text in (prompt, settings.negative_prompt or ""):  # Upstream would cut them.
        ids = pipeline.processor.tokenizer(pipeline._apply_chat_template(check_text(text))).input_ids
        check_prompt_length(text, len(ids), settings.max_sequence_length)
    size = {"height": settings.height or DEFAULT_SIDE, "width": settings.width or DEFAULT_SIDE}
    arguments = dataclasses.asdict(settings) | size
    output = pipeline(
        prompt=prompt, input_images=references or None, generator=generator, output_type="np", **arguments
    )
    return to_picture(output.images[0], pipeline.vae.dtype)
