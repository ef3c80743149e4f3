"""`--quantize fp8-matmul`."""

import pytest
import torch

import dar
from dar.models.fp8 import quantise_rows, to_fp8
from tests.support import DATA, noise_picture


def test_rows_are_padded_with_zeros_and_keep_three_bits():
    rows = torch.randn(5, 24, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e-3], [1], [1e4], [0], [7]])
    small, scales = quantise_rows(rows)
    assert small.shape == (5, 32) and not small[:, 24:].float().any()
    assert ((small[:, :24].float() * scales - rows).abs() <= rows.abs() / 16 + scales / 512).all()


def test_a_cpu_is_refused_with_what_works_there():
    with pytest.raises(dar.DARError, match=r"needs an RTX 40.*int8"):
        dar.load("miniature", "cpu", quantize="fp8-matmul")


def needs_fp8():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This GPU has no fp8 products.")


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [False, True])
def test_omnigen2s_widths_multiply_in_fp8(bias):
    needs_fp8()
    torch.manual_seed(0)
    layer = torch.nn.Linear(2520, 840, bias, "cuda", torch.bfloat16).requires_grad_(False)
    rows = torch.randn(2, 37, 2520, device="cuda", dtype=torch.bfloat16)
    exact = layer(rows).float()
    to_fp8(layer)
    assert layer.weight.shape == (848, 2528) and layer.weight.element_size() == 1
    assert 0 < (layer.to(torch.bfloat16)(rows) - exact).norm() / exact.norm() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [None, "model", "group"])
@pytest.mark.parametrize(
    ("model", "settings"),
    [("omnigen2", {"num_inference_steps": 2}), ("bagel", {"num_timesteps": 3, "vae_min_size": 32, "vit_min_size": 28})],
)
def test_pictures_stay_close(model, settings, offload):
    needs_fp8()
    pictures = []
    for flags in ({}, {"quantize": "fp8-matmul", "offload": offload}):
        pipe = dar.load(DATA / model / "checkpoint", "cuda", **flags)
        with dar.apply(pipe) as handle:
            arguments = {"height": 32, "width": 32, "output_type": "pt", "generator": torch.Generator()}
            pictures.append(pipe("A cat.", [noise_picture(32, 32)] * 2, **arguments, **settings).images.float())
        assert handle.calls
    assert 0 < (pictures[1] - pictures[0]).norm() / pictures[0].norm() < 0.3
