"""BAGEL as a diffusers pipeline."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, DiffusionPipeline
from PIL import Image
from torch import Tensor

from dar.errors import UnsupportedError
from dar.images import Picture
from dar.layout import Step
from dar.models.bagel import guidance
from dar.models.bagel.denoiser import Denoiser
from dar.models.bagel.names import LM_HEAD
from dar.models.bagel.output import BagelOutput, StepCallback, after_step, as_images
from dar.models.bagel.prefill import EncodedPicture, Item, prefill, read_ids
from dar.models.bagel.request import THINK_INSTRUCTION, Request, check_length, make_request
from dar.models.bagel.resize import Fit, to_pixels
from dar.models.bagel.settings import Settings
from dar.models.bagel.thinking import think
from dar.models.bagel.tokenizer import BagelTokenizer
from dar.models.bagel.transformer import BagelTransformer
from dar.models.bagel.vae import decode, encode
from dar.models.bagel.vision import BagelVision
from dar.models.common import draw_noise
from dar.models.weights import list_tensors


class BagelPipeline(DiffusionPipeline):
    """Makes one picture from texts and reference pictures. `dar.load` builds it."""

    model_cpu_offload_seq = "vit->transformer->vae"

    def __init__(
        self,
        transformer: BagelTransformer,
        vit: BagelVision,
        vae: AutoencoderKL,
        tokenizer: BagelTokenizer,
        lm_head_file: str = "",
    ) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, vit=vit, vae=vae, tokenizer=tokenizer)
        self.register_to_config(lm_head_file=lm_head_file)

    @property
    def dtype(self) -> torch.dtype:
        """The one that the transformer computes in. Its linear layers may be quantised, and the VAE is float32."""
        return self.transformer.norm.weight.dtype

    def compile_blocks(self, **compile_kwargs: Any) -> None:
        """Compiles the experts' blocks with `torch.compile`. The number of tokens is dynamic unless told otherwise."""
        self.transformer.compile_repeated_blocks(**{"dynamic": True} | compile_kwargs)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError("The built-in BAGEL cannot be saved. Copy the folder that it was loaded from.")

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | None = None,
        image: Picture | Sequence[Picture] | None = None,
        *,
        inputs: Sequence[Picture] | None = None,
        generator: torch.Generator | None = None,
        output_type: str = "pil",
        callback_on_step_end: StepCallback | None = None,
        **settings: Any,
    ) -> BagelOutput:
        """
        Args:
            prompt: The instruction, read after the pictures.
            image: The references, as PIL images or paths.
            inputs: In place of those two, texts (`str`) and pictures (`Path` or PIL image) in any order.
            generator: The source of every random draw.
            output_type: "pil", "np", "pt", or "latent" for (1, patches, 64).
            callback_on_step_end: Gets (pipeline, step, timestep, {"latents": ...}) and may return other latents.
            settings: The fields of `dar.models.bagel.settings.Settings`, among them `height` and `width`.
        """
        config = self.transformer.config
        request = make_request(prompt, image, inputs, generator, output_type, settings, config.grid_side)
        check_length(request, lambda text: len(self.tokenizer.encode(text)), config.max_position_embeddings)
        try:
            denoiser, thought = self._read(request, generator)
            latents = self._denoise(denoiser, request.settings, generator, callback_on_step_end)
            del denoiser  # The caches make room for the decoder.
            images = as_images(latents, partial(decode, self.vae, grid=request.grid), output_type, self.dtype)
        finally:
            self.maybe_free_model_hooks()
        return BagelOutput(images, thought)

    def _read(self, request: Request, generator: torch.Generator | None) -> tuple[Denoiser, str | None]:
        settings, device = request.settings, self._execution_device
        markers = torch.tensor(self.tokenizer.picture_markers, device=device)
        wanted = set().union(*guidance.branches_per_step(settings))
        contexts = prefill(self.transformer, self._encode(request, generator), markers, wanted)
        thought = None
        if settings.think:
            # Read for each thought, which takes far longer, so that its gigabyte is free while denoising.
            lm_head = list_tensors([Path(self.config.lm_head_file)])[LM_HEAD].read(device, self.dtype)
            full = contexts[guidance.FULL]
            thought = think(self.transformer, self.tokenizer, lm_head, full, settings, generator)
            contexts[guidance.FULL] = read_ids(self.transformer, full, self.tokenizer.encode(thought), device)
        return Denoiser(self.transformer, contexts, request.grid, markers), thought

    def _encode(self, request: Request, generator: torch.Generator | None) -> list[Item]:
        items = [THINK_INSTRUCTION, *request.items] if request.settings.think else request.items
        return [
            self.tokenizer.encode(one) if isinstance(one, str) else self._see(one, request, generator) for one in items
        ]

    def _see(self, picture: Image.Image, request: Request, generator: torch.Generator | None) -> EncodedPicture:
        device, vit = self._execution_device, self.vit.config
        resized = request.vae_fit(picture)
        vit_fit = Fit(vit.grid_side * vit.patch_size, request.settings.vit_min_size, vit.patch_size)
        latents = encode(self.vae, to_pixels(resized, device), generator)
        return EncodedPicture(latents, self.vit(to_pixels(vit_fit(resized), device)))

    def _denoise(
        self, denoiser: Denoiser, settings: Settings, generator: torch.Generator | None, callback: StepCallback | None
    ) -> Tensor:
        shape = (denoiser.grid[0] * denoiser.grid[1], self.transformer.config.patch_dim)
        latents = draw_noise(shape, generator, self._execution_device, torch.float32)
        times = guidance.timesteps(settings).tolist()
        with self.progress_bar(total=len(times) - 1) as progress:
            for step, branches in enumerate(guidance.branches_per_step(settings)):
                now = Step(step, len(times) - 1, 1 - times[step])
                velocity = guidance.guide(denoiser.velocities(latents, times[step], branches, now), settings)
                latents = latents.add(velocity, alpha=times[step + 1] - times[step])
                latents = after_step(callback, self, step, times[step], latents)
                progress.update()
        return latents
