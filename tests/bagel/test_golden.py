"""The built-in runtime, and upstream's code under the patch, against what upstream computed."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

import dar
from dar.models.bagel import guidance, pipeline, thinking, vae
from dar.models.bagel.denoiser import Denoiser
from dar.models.bagel.settings import Settings
from tests.bagel.golden import NAMES, TWO_REFS, VARIANTS, Case, relative_error
from tests.support import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:The inputs end with a picture")


def patched(model, variant):
    return nullcontext() if variant == "off" else dar.apply(model, scope=variant)


@pytest.fixture
def spy(monkeypatch):
    """Lists the (arguments, result) of every call to a function."""

    def spy(owner, name):
        calls, stock = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append((args, stock(*args))) or calls[-1][1])
        return calls

    return spy


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", NAMES)
def test_latents_picture_and_thought_match(host, name, variant):
    with patched(host, variant):
        Case(name).assert_reproduced(host, variant)


@pytest.mark.parametrize("name", NAMES)
def test_contexts_match(pipe, spy, name):
    case, features = Case(name), []
    expected, recorded = case.record["expected"], case.tensors("context")
    pixels, latents, steps = spy(pipeline, "to_pixels"), spy(pipeline, "encode"), spy(Denoiser, "velocities")
    choices = spy(thinking, "_choose")
    pipe.vit.post_layernorm.register_forward_hook(lambda module, args, output: features.append(output))
    case.latents(pipe)

    assert len(latents) == len(expected["references"])
    for index, (_, (patches, grid)) in enumerate(latents):
        for kind, ((picture, _), _) in zip(("vae", "vit"), pixels[2 * index :], strict=False):
            assert np.array_equal(picture, recorded[f"ref.{index}.{kind}_pixels"])
        assert_within(vae.from_patches(patches, grid, 2), recorded[f"ref.{index}.vae_latents"], 2e-4)
        assert_within(features[index], recorded[f"ref.{index}.vit_features"], 2e-4)
    assert_within(torch.tensor([args[2] for args, _ in steps]), recorded["timesteps"], 1e-6)
    if "think" in expected:
        assert_within(choices[0][0][0], recorded["think.first_logits"], 2e-4)
    for branch, context in steps[0][0][0].contexts.items():
        wanted = expected["branches"][branch]
        assert (context.length, context.position) == (wanted["cache_len"], wanted["next_position"])
        spans = [(span.image, span.start, span.stop) for span in context.references]
        assert spans == [(span["reference"], span["start"], span["stop"]) for span in wanted["spans"]]
        if context.length:
            assert_within(context.cache.read(2, context.length)[0], recorded[f"last_layer_keys.{branch}"], 2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", NAMES)
def test_first_velocities_match(pipe, spy, name, variant):
    case, steps = Case(name), spy(guidance, "guide")
    with patched(pipe, variant):
        case.latents(pipe)
    first = {branch: velocity for (velocities, _), _ in reversed(steps) for branch, velocity in velocities.items()}
    for branch, velocity in (first | {"guided": steps[0][1]}).items():
        assert_within(velocity, case.tensors(variant)[f"first_velocity.{branch}"], 2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_only_branches_that_count_are_run(name):
    case = Case(name)
    ran = case.record["expected"]["branches_run_per_step"]
    # Upstream computes no_image even where it has no no_text, and then throws it away.
    counted = [tuple(branches) if "no_text" in branches else ("full",) for branches in ran]
    assert guidance.branches_per_step(Settings(**case.settings)) == counted


def test_decoder_matches(pipe):
    recorded = TWO_REFS.tensors("off")
    grid = tuple(side // 16 for side in TWO_REFS.record["expected"]["output_hw"])
    assert_within(vae.decode(pipe.vae, recorded["final_latents"], grid), recorded["decoded"], 2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16_stays_close(load, variant):
    pipe = load(dtype=torch.bfloat16)
    with patched(pipe, variant):
        assert relative_error(TWO_REFS.latents(pipe), TWO_REFS.tensors(variant)["final_latents"]) < 0.05
        assert isinstance(Case("think").run(pipe).images[0], Image.Image)


def test_trace_names_branches_pictures_and_grids(host):
    expected = TWO_REFS.record["expected"]
    with dar.apply(host) as handle, handle.trace() as trace:
        TWO_REFS.assert_latents(TWO_REFS.latents(host), "per_reference")
    steps = len(expected["branches_run_per_step"])
    assert handle.calls == steps * 2 * 3
    assert trace.records[["step", "branch", "layer", "image"]].tolist().count((steps - 1, 1, 2, 1)) == 1
    assert set(trace.records["branch"]) == {0, 1}
    np.testing.assert_allclose(
        np.unique(trace.records["time"]), 1 - TWO_REFS.tensors("context")["timesteps"], atol=1e-6
    )
    grids = [
        (index, tuple(side // patch for side in reference[kind]))
        for index, reference in enumerate(expected["references"])
        for kind, patch in (("vae_hw", 16), ("vit_hw", 14))
    ]
    assert [(each.image, each.weight.shape) for each in trace.maps] == grids


def test_first_step_weights_match(host):
    recorded = TWO_REFS.tensors("dar_trace")
    with dar.apply(host, layers=[0], interval=(0, 0)) as handle, handle.trace() as trace:
        TWO_REFS.latents(host)
    assert handle.calls == 2
    both = [recorded[f"per_reference.step0.{branch}.layer0.weights"] for branch in ("full", "no_text")]
    weights = np.concatenate([each.weight.ravel() for each in trace.maps])
    np.testing.assert_allclose(weights, (both[0] + both[1]) / 2, atol=1e-6)


def test_removal_and_gamma_zero_give_the_stock_bits(host):
    stock = TWO_REFS.latents(host)
    dar.apply(host)
    with dar.apply(host, gamma=0):  # Replaces the first patch.
        assert torch.equal(TWO_REFS.latents(host), stock)
    assert torch.equal(TWO_REFS.latents(host), stock)
