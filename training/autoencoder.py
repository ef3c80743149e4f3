"""A small VAE: 96x96 pixels to 24x24 latents of 4 channels."""

import torch
from diffusers import AutoencoderKL
from torch import Tensor
from torch.nn import functional as F

from training.loop import minimise

CHANNELS = 4
_WIDTHS = (8, 16, 32)
_BATCH = 4
# Noise on the latents teaches the decoder to forgive the transformer's small errors.
_LATENT_NOISE = 0.15
_LOG_VARIANCE = -12.0


def train_autoencoder(pixels: Tensor, steps: int) -> AutoencoderKL:
    """`pixels` is (pictures, 3, height, width), from -1 to 1."""
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(_WIDTHS),
        up_block_types=("UpDecoderBlock2D",) * len(_WIDTHS),
        block_out_channels=_WIDTHS,
        latent_channels=CHANNELS,
        norm_num_groups=1,
        sample_size=pixels.shape[-1],
        scaling_factor=1.0,
        use_quant_conv=False,
        use_post_quant_conv=False,
        mid_block_add_attention=False,
    ).to(memory_format=torch.channels_last)
    # The posterior's spread is set, not learned: the loss below reads its mean alone.
    with torch.no_grad():
        vae.encoder.conv_out.weight[CHANNELS:] = 0
        vae.encoder.conv_out.bias[CHANNELS:] = _LOG_VARIANCE

    def loss() -> Tensor:
        batch = pixels[torch.randint(len(pixels), (_BATCH,))].contiguous(memory_format=torch.channels_last)
        latents = vae.encode(batch).latent_dist.mean.float()
        decoded = vae.decode(latents + _LATENT_NOISE * torch.randn_like(latents)).sample
        # Latents that stay near a thumbnail keep their scale, and are easy for the transformer to paint.
        thumbnail = F.avg_pool2d(batch, batch.shape[-1] // latents.shape[-1])
        anchor = F.pad(thumbnail - thumbnail[..., :1, :1], (0, 0, 0, 0, 0, CHANNELS - 3))
        return F.smooth_l1_loss(decoded.float(), batch, beta=0.1) + 0.05 * F.mse_loss(latents, 2 * anchor)

    minimise("autoencoder", loss, [torch.optim.Adam(vae.parameters(), 4e-3, betas=(0.9, 0.98), fused=True)], steps)
    return vae.to(memory_format=torch.contiguous_format).eval()


@torch.no_grad()
def encode(vae: AutoencoderKL, pixels: Tensor) -> Tensor:
    return torch.cat([vae.encode(batch).latent_dist.mean for batch in pixels.split(_BATCH)])
