"""The recorded outputs of upstream BAGEL on the tiny checkpoint."""

import json
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

import dar
from tests import support
from tests.support import assert_within, pixels

DATA = support.DATA / "bagel"
CHECKPOINT = DATA / "checkpoint"
NAMES = sorted(path.name for path in (DATA / "cases").iterdir())
VARIANTS = ("off", "per_reference", "joint")
TINY = {"vae_min_size": 64, "vit_min_size": 42}


def read_json(name):
    return json.loads((DATA / name).read_text(encoding="utf-8"))


def patched(model, variant):
    return nullcontext() if variant == "off" else dar.apply(model, scope=variant)


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def folder(self):
        return DATA / "cases" / self.name

    @property
    def record(self):
        return read_json(f"cases/{self.name}/case.json")

    @property
    def inputs(self):
        return [item["text"] if "text" in item else self.folder / item["image"] for item in self.record["inputs"]]

    @property
    def settings(self):
        settings = self.record["arguments"] | TINY
        if size := settings.pop("image_shapes", self.record.get("output_size_hw")):
            settings |= {"height": size[0], "width": size[1]}
        return settings

    def generator(self):
        return torch.Generator().manual_seed(self.record["seed"])

    def tensors(self, name):
        if support.OLDER_PILLOW and self.name in ("cfg_interval", "three_refs"):
            pytest.skip("This Pillow resamples the case's references differently; the recording needs Pillow 13")
        return load_file(self.folder / f"{self._stored(name)}.safetensors")

    def run(self, pipe, **overrides):
        return pipe(inputs=self.inputs, **{"generator": self.generator()} | self.settings | overrides)

    def latents(self, pipe, **overrides):
        return self.run(pipe, output_type="latent", **overrides).images[0]

    def assert_latents(self, latents, variant):
        assert_within(latents, self.tensors(variant)["final_latents"], 5e-4)

    def assert_reproduced(self, pipe, variant):
        """One run, held against the recorded latents, picture and thought."""
        steps = []
        output = self.run(pipe, callback_on_step_end=lambda _, step, time, state: steps.append(state["latents"][0]))
        self.assert_latents(steps[-1], variant)
        levels = abs(pixels(output.images[0]) - pixels(self.folder / f"{self._stored(variant)}.png"))
        assert levels.max() <= 1
        assert (levels > 0).mean() <= 0.01
        assert output.thought == self.record["expected"].get("think", {}).get("text")

    def _stored(self, name):
        """Without references DAR must change nothing, so only `off` is recorded."""
        return "off" if name in VARIANTS and name not in self.record["variants"] else name


TWO_REFS = Case("two_refs")


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected).norm() / expected.norm())
