"""Upstream BAGEL's own inferencer behind the call of the built-in pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import dispatch_model
from torch import Tensor

from dar.errors import InputError, UnsupportedError
from dar.images import Picture
from dar.models.bagel.checkpoint import MODEL_FILE, VAE_FILE, read_sizes
from dar.models.bagel.grid import from_patches
from dar.models.bagel.guidance import timesteps
from dar.models.bagel.output import BagelOutput, StepCallback, after_step, as_images
from dar.models.bagel.request import Request, check_length, make_request
from dar.models.bagel.vae import LATENT_PATCH, PIXELS_PER_TOKEN
from dar.models.placement import Placement
from dar.models.weights import match_weights
from dar.run.upstream_bagel_code import empty_model, empty_vae, import_checkout

_OUR_SETTINGS = ("height", "width", "vae_min_size", "vit_min_size")


def open_upstream_bagel(checkout: Path, folder: Path, device: torch.device, dtype: torch.dtype) -> "UpstreamBagel":
    """Set up as upstream's app does it: the model behind accelerate's hooks, the VAE on the CPU in float32."""
    require_hardware(device, dtype)
    code, sizes = import_checkout(checkout), read_sizes(folder)
    try:
        tokenizer = code.tokenization.Qwen2Tokenizer.from_pretrained(folder)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{folder}: upstream needs vocab.json, merges.txt and tokenizer_config.json: {error}"
        ) from error
    model, vae = empty_model(code, sizes), empty_vae(code, sizes)
    Placement(torch.device("cpu"), torch.float32).fill(vae, match_weights(vae, [folder / VAE_FILE]), "vae")
    Placement(device, dtype).fill(model, match_weights(model, [folder / MODEL_FILE]), "model")
    # Upstream builds every input on the CPU and relies on these hooks to move it.
    dispatch_model(model, {"": device}, force_hooks=True)
    return UpstreamBagel(code, model, vae, tokenizer)


def require_hardware(device: torch.device, dtype: torch.dtype) -> None:
    instead = "Leave out --upstream to use the built-in runtime"
    if device.type != "cuda":
        raise UnsupportedError(
            f"Upstream BAGEL needs a CUDA GPU and flash-attn, and cannot run on {device}. {instead}."
        )
    if find_spec("flash_attn") is None:
        raise UnsupportedError(f"Upstream BAGEL needs flash-attn, which is not installed. {instead}, or install it.")
    if dtype != torch.bfloat16:
        raise UnsupportedError(f"Upstream BAGEL runs in bfloat16 only, not {dtype}. {instead}, or --dtype bfloat16.")


class UpstreamBagel:
    """Takes the arguments of `BagelPipeline.__call__`. `model` is what `dar.apply` patches."""

    def __init__(self, code: SimpleNamespace, model: Any, vae: Any, tokenizer: Any) -> None:
        self.model = model
        self._code = code
        self._vae = vae
        tokenizer, self._markers, _ = code.data_utils.add_special_tokens(tokenizer)
        # The model can predict ids that the tokenizer lacks. They stand for no text, and crash upstream's decode.
        self._tokenizer = SimpleNamespace(
            encode=tokenizer.encode, decode=lambda ids: tokenizer.decode(ids[ids < len(tokenizer)])
        )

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
        request = make_request(prompt, image, inputs, generator, output_type, settings, self.model.max_latent_size)
        limit = self.model.config.llm_config.max_position_embeddings
        check_length(request, lambda text: len(self._tokenizer.encode(text)) + 2, limit)
        with _drawing_from(generator):
            *thought, latents = self._infer(request, callback_on_step_end)
        images = as_images(
            latents.float().cpu(),
            lambda patches: self._vae.decode(from_patches(patches, request.grid, LATENT_PATCH)[None])[0],
            output_type,
            self.model.language_model.model.norm.weight.dtype,
        )
        return BagelOutput(images, *thought)

    def inferencer(self, vae_min_size: int, vit_min_size: int) -> Any:
        """A new `InterleaveInferencer` on this model."""
        model, transform = self.model, self._code.transforms.ImageTransform
        for_vae = transform(model.max_latent_size * PIXELS_PER_TOKEN, vae_min_size, PIXELS_PER_TOKEN)
        for_vit = transform(model.vit_max_num_patch_per_side * model.vit_patch_size, vit_min_size, model.vit_patch_size)
        return self._code.inferencer.InterleaveInferencer(
            model, self._vae, self._tokenizer, for_vae, for_vit, self._markers
        )

    def _infer(self, request: Request, callback: StepCallback | None) -> list[Any]:
        """The thought, if there is one, and the final latents."""
        settings = request.settings
        inferencer = self.inferencer(settings.vae_min_size, settings.vit_min_size)
        denoise, times = inferencer.gen_image, timesteps(settings).tolist()
        started = 0

        def end_step(latents: Tensor) -> Tensor:
            return after_step(callback, self, started - 1, times[started - 1], latents)

        def begin_step(_: object, arguments: tuple[Tensor]) -> None:
            # Upstream has no callback, and a step's result first shows as the next one's input.
            nonlocal started
            if started:
                arguments[0].copy_(end_step(arguments[0].clone()))
            started += 1

        def gen_image(_: object, *args: Any, **kwargs: Any) -> Tensor:
            # Upstream would take the last reference's size, whatever was asked for.
            size = tuple(side * PIXELS_PER_TOKEN for side in request.grid)
            with self.model.vae2llm.register_forward_pre_hook(begin_step):
                return end_step(denoise(size, *args, **kwargs))

        inferencer.gen_image = gen_image
        inferencer.decode_image = lambda latents, size: latents
        theirs = {name: value for name, value in vars(settings).items() if name not in _OUR_SETTINGS}
        return inferencer.interleave_inference(request.items, **theirs)


@contextmanager
def _drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Upstream draws from the global generators, so they stand in for `generator` during the call."""
    if generator is None:
        yield
        return
    if generator.device.type != "cpu":
        raise InputError("Upstream BAGEL draws its noise on the CPU: give it a torch.Generator() for the CPU.")
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(gpus):
        torch.cuda.manual_seed(generator.initial_seed())  # A sampled thought is drawn on the GPU.
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())
