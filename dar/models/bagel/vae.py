"""BAGEL's VAE is FLUX.1's, so diffusers' `AutoencoderKL` runs it."""

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from dar.models.bagel.grid import Grid, from_patches, to_patches
from dar.models.common import draw_noise

# No file of the checkpoint holds these.
SCALE, SHIFT = 0.3611, 0.1159
LATENT_PATCH = 2
PIXELS_PER_TOKEN = 16


def build_vae(widths: tuple[int, ...], blocks: int, channels: int) -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=blocks,
        latent_channels=channels,
        sample_size=1024,
        scaling_factor=SCALE,
        shift_factor=SHIFT,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def encode(vae: AutoencoderKL, pixels: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Grid]:
    """(3, height, width) -> a sample of its latent patches, and their grid."""
    # The raw moments, because diffusers' distribution clamps the variance and BAGEL does not.
    mean, log_variance = vae.encode(pixels[None].to(vae.dtype)).latent_dist.parameters.float().chunk(2, dim=1)
    sample = mean + (log_variance / 2).exp() * draw_noise(tuple(mean.shape), generator, mean.device, torch.float32)
    return to_patches((sample[0] - SHIFT) * SCALE, LATENT_PATCH)


def decode(vae: AutoencoderKL, patches: Tensor, grid: Grid) -> Tensor:
    """Latent patches -> (3, height, width) pixels in float32, about -1 to 1."""
    latents = from_patches(patches, grid, LATENT_PATCH) / SCALE + SHIFT
    return vae.decode(latents[None].to(vae.dtype)).sample[0].float()
