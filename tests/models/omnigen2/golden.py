"""The golden cases, and their tolerances (see tests/data/README.md)."""

import json
from contextlib import nullcontext

import torch
from safetensors.torch import load_file

import dar
from tests.support import DATA, OLDER_PILLOW

GOLDEN = DATA / "omnigen2"
CHECKPOINT = GOLDEN / "checkpoint"
MODES = ("off", "per_reference", "joint")
PIPELINE_CASES = ("two_refs", "three_refs", "one_ref", "no_refs", "cfg_range")
BATCH_CASES = ("padded_batch", "padded_batch_empty_row")
CALL, LATENTS, IMAGE = 2e-4, 5e-4, 2e-4


class Case:
    def __init__(self, name):
        self.folder = GOLDEN / "cases" / name
        self.spec = json.loads((self.folder / "case.json").read_text(encoding="utf-8"))
        self.inputs = load_file(self.folder / "inputs.safetensors")
        self.references = [self.folder / file for file in self.spec.get("input_images", ())]
        if OLDER_PILLOW:  # It gets the references as they were recorded after resizing.
            self.references = [path.with_stem(f"{path.stem}_resized") for path in self.references]

    def expected(self, mode):
        return load_file(self.folder / self.spec["expected"][mode])

    def run(self, pipeline, output_type="latent", **changes):
        noise = [self.inputs[f"vae_noise.{index}"] for index in range(len(self.references))]
        arguments = self.spec["arguments"] | {"latents": self.inputs["noise"], "reference_noise": noise} | changes
        return pipeline(image=self.references, output_type=output_type, **arguments).images

    @torch.no_grad()
    def call(self, transformer, **more):
        """For a batch case."""
        inputs = self.inputs
        rows = [[inputs[name] for name in sorted(inputs) if name.startswith(f"ref_latents.{row}.")] for row in (0, 1)]
        return transformer(
            inputs["latents"],
            inputs["timestep"],
            inputs["prompt_embeds"],
            text_attention_mask=inputs["prompt_mask"],
            ref_image_hidden_states=[row or None for row in rows],
            **more,
        )


def in_mode(model, mode):
    return nullcontext() if mode == "off" else dar.apply(model, scope=mode)


def load(folder=CHECKPOINT, device="cpu", *args, **kwargs):
    pipeline = dar.load(folder, device, *args, **kwargs)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
