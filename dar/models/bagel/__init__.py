"""BAGEL (ByteDance-Seed/BAGEL-7B-MoT) on diffusers and transformers."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dar.models.bagel.pipeline import BagelPipeline
    from dar.models.placement import Placement

# The last three are for upstream's tokenizer, so that one download serves `--upstream` too.
HUB_FILES = [
    "llm_config.json",
    "vit_config.json",
    "ema.safetensors",
    "ae.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
]


def load_bagel(folder: Path, placement: "Placement") -> "BagelPipeline":
    # Imported here: `--upstream` shares this package's settings and checks, beside a diffusers too old for the rest.
    from dar.models.bagel.loading import load_pipeline

    return load_pipeline(folder, placement)
