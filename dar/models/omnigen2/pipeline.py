"""OmniGen2 from a prompt and references to a picture."""

import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from dar.errors import InputError, UnsupportedError
from dar.files import write_atomically
from dar.images import Picture
from dar.layout import Step
from dar.models.common import check_text, draw_noise, open_pictures, parse_settings, require_finite
from dar.models.omnigen2.guidance import Guidance
from dar.models.omnigen2.lora import LoraLoader
from dar.models.omnigen2.settings import Settings, check_prompt_length, flow_times

# The text that OmniGen2 was trained to see, from VectorSpaceLab/OmniGen2 (Apache-2.0).
CHAT_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant that generates high-quality images based on user instructions."
    "<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n"
)
_OUTPUT_TYPES = ("pil", "np", "pt", "latent")


class OmniGen2Pipeline(DiffusionPipeline, LoraLoader):
    model_cpu_offload_seq = "text_encoder->transformer->vae"

    def __init__(
        self, transformer: Any, vae: Any, text_encoder: Any, tokenizer: Any, dynamic_time_shift: bool = True
    ) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, vae=vae, text_encoder=text_encoder, tokenizer=tokenizer)
        self.register_to_config(dynamic_time_shift=dynamic_time_shift)
        self.default_settings: dict[str, Any] = {}
        self.vae_scale_factor = 2 ** (len(vae.config.block_out_channels) - 1)
        self.image_processor = VaeImageProcessor(do_resize=False)

    def compile_blocks(self, **options: Any) -> None:
        """Compiles each block for any number of tokens, so that no later case compiles again."""
        self.transformer.compile_repeated_blocks(**{"dynamic": True} | options)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """In the official layout, for `dar.load`. Upstream's code also needs the vision tower, which is not loaded."""
        parts = {"transformer": self.transformer, "vae": self.vae, "mllm": self.text_encoder}
        weights = [weight for module in parts.values() for weight in module.state_dict().values()]
        if getattr(self.transformer, "peft_config", None):
            raise UnsupportedError("To save a pipeline with a LoRA, call fuse_lora() and unload_lora_weights() first.")
        if any(weight.is_meta or type(weight) is not Tensor for weight in weights):
            raise UnsupportedError("Quantised or offloaded weights cannot be saved. Load without those options.")
        folder = Path(save_directory)
        for name, module in parts.items():
            module.save_pretrained(folder / name, **options)
        self.tokenizer.save_pretrained(folder / "processor")
        schedule = {"dynamic_time_shift": self.config.dynamic_time_shift}
        write_atomically(folder / "scheduler" / "scheduler_config.json", json.dumps(schedule))
        write_atomically(folder / "model_index.json", json.dumps({"_class_name": "OmniGen2Pipeline"}))

    @torch.no_grad()
    def __call__(
        self,
        prompt: str,
        image: Picture | Sequence[Picture] | None = None,
        *,
        generator: torch.Generator | None = None,
        num_images_per_prompt: int = 1,
        latents: Tensor | None = None,
        reference_noise: Sequence[Tensor] | None = None,
        output_type: str = "pil",
        callback_on_step_end: Callable[..., dict[str, Tensor] | None] | None = None,
        **settings: Any,
    ) -> ImagePipelineOutput:
        """Makes pictures for one prompt and up to five references. `settings` are the fields of `Settings`.

        `generator` gives the initial noise and then each reference's VAE noise, unless `latents` or
        `reference_noise` supply them. `callback_on_step_end(pipeline, step, time, {"latents": ...})` may return
        new latents, as in diffusers.
        """
        chosen = parse_settings(Settings, self.default_settings | settings)
        if not isinstance(prompt, str):
            raise InputError(f"prompt must be one string, not {type(prompt).__name__}. Call once for each prompt.")
        if output_type not in _OUTPUT_TYPES:
            raise InputError(f"output_type must be one of {', '.join(_OUTPUT_TYPES)}, not {output_type!r}.")
        if not isinstance(num_images_per_prompt, int) or num_images_per_prompt < 1:
            raise InputError(f"num_images_per_prompt must be at least 1, not {num_images_per_prompt!r}.")
        pictures = open_pictures(image)
        if reference_noise is not None and len(reference_noise) != len(pictures):
            raise InputError(f"reference_noise has {len(reference_noise)} tensors for {len(pictures)} references.")
        token_side = self.vae_scale_factor * self.transformer.config.patch_size
        sizes = chosen.reference_sizes([(picture.height, picture.width) for picture in pictures], token_side)
        generated_size, output_size = chosen.output_sizes(sizes, token_side)
        _warn_of_changed_size(chosen, output_size)

        texts = [
            self.encode_prompt(text, chosen.max_sequence_length) for text in (prompt, chosen.negative_prompt or "")
        ]
        latents = self._noise("latents", latents, num_images_per_prompt, generated_size, generator)
        noises: Sequence[Tensor | None] = [None] * len(sizes) if reference_noise is None else reference_noise
        references = [
            self.encode_reference(picture, size, self._noise("reference_noise", noise, 1, size, generator))
            for picture, size, noise in zip(pictures, sizes, noises, strict=True)
        ]
        if references and hasattr(getattr(self.vae, "_hf_hook", None), "prev_module_hook"):
            self.maybe_free_model_hooks()  # Model offload expects the VAE last, and would leave it on the GPU.
        guidance = Guidance(self.transformer, texts[0], texts[1], references, chosen)
        latents = self._denoise(latents, guidance, chosen, callback_on_step_end)
        require_finite(latents)
        images = latents if output_type == "latent" else self._decode(latents, output_size, output_type)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=images)

    def encode_prompt(self, prompt: str, max_sequence_length: int = 1024) -> Tensor:
        """(1, tokens, features)"""
        ids = self.tokenizer(CHAT_TEMPLATE.format(prompt=check_text(prompt)), return_tensors="pt").input_ids
        check_prompt_length(prompt, ids.shape[1], max_sequence_length)
        device = self._execution_device
        return self.text_encoder(input_ids=ids.to(device), use_cache=False).last_hidden_state.to(device)

    def encode_reference(self, picture: Image.Image, size: tuple[int, int], noise: Tensor) -> Tensor:
        """(channels, height, width): a sample of the VAE's posterior, as the model was trained on."""
        pixels = self.image_processor.preprocess(picture.resize(size[::-1], Image.Resampling.LANCZOS))
        posterior = self.vae.encode(pixels.to(noise.device, self.vae.dtype)).latent_dist
        sample = posterior.mean.to(noise) + posterior.std.to(noise) * noise
        return ((sample - (self.vae.config.shift_factor or 0)) * self.vae.config.scaling_factor)[0]

    def _noise(
        self, name: str, given: Tensor | None, count: int, size: tuple[int, int], generator: torch.Generator | None
    ) -> Tensor:
        shape = (count, self.transformer.config.in_channels, *(side // self.vae_scale_factor for side in size))
        device, dtype = self._execution_device, self.text_encoder.dtype
        if given is None:
            return draw_noise(shape, generator, device, dtype)
        if (given.shape if given.ndim == 4 else (1, *given.shape)) != shape:
            raise InputError(f"{name} must have the shape {shape} at this size, not {tuple(given.shape)}.")
        return given.to(device, dtype).reshape(shape)

    def _denoise(self, latents: Tensor, guidance: Guidance, chosen: Settings, callback: Any) -> Tensor:
        steps = chosen.num_inference_steps
        # On the CPU, so that nothing in the loop waits for the GPU.
        exact = flow_times(steps, latents.shape[2:].numel(), self.config.dynamic_time_shift)
        times = torch.tensor(exact, device="cpu")
        for step in self.progress_bar(range(steps)):
            velocity = guidance.velocity(latents, times[step], chosen.guided(step), Step(step, steps, exact[step]))
            latents = (latents.float() + (times[step + 1] - times[step]) * velocity.float()).to(latents.dtype)
            if callback is not None:
                latents = (callback(self, step, times[step], {"latents": latents}) or {}).get("latents", latents)
        return latents

    def _decode(self, latents: Tensor, size: tuple[int, int], output_type: str) -> Any:
        unscaled = latents.to(self.vae.dtype) / self.vae.config.scaling_factor + (self.vae.config.shift_factor or 0)
        pixels = self.vae.decode(unscaled).sample
        require_finite(pixels)
        pixels = pixels.float()
        if pixels.shape[2:] != size:
            pixels = F.interpolate(pixels, size=size, mode="bilinear")
        return self.image_processor.postprocess(pixels, output_type=output_type)


def _warn_of_changed_size(chosen: Settings, output: tuple[int, int]) -> None:
    if any(asked not in (None, side) for asked, side in zip((chosen.height, chosen.width), output, strict=True)):
        message = "With one reference the picture takes its size, not height and width. Set align_res=False for those."
    elif output[0] * output[1] > chosen.max_pixels:
        message = "The picture is generated at max_pixels and then enlarged. Raise max_pixels for full detail."
    else:
        return
    warnings.warn(message, stacklevel=4)
