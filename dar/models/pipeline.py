"""The call and the denoising loop that the built-in models share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from torch import Tensor

from dar.errors import NonFiniteError
from dar.images import Picture
from dar.layout import Step
from dar.linear import fast_bfloat16
from dar.models.arguments import check_call

StepCallback = Callable[[Any, int, Any, dict[str, Tensor]], dict[str, Tensor] | None]


@dataclass
class PipelineOutput(ImagePipelineOutput):
    """`thought` is what BAGEL wrote in think mode."""

    thought: str | None = None


class Conditioning(ABC):
    """What stays the same over one picture's steps: the encoded inputs, the schedule and the guidance.

    A guidance branch is one prediction from part of the inputs, such as the references without the prompt.

    Attributes:
        timesteps: The ends of the steps, as the model and its callback count time.
        flow_times: The same from 0 (noise) to 1, exactly.
        size: The (height, width) of the picture.
    """

    timesteps: Any
    flow_times: list[float]
    size: tuple[int, int]
    thought: str | None = None

    @abstractmethod
    def branches(self, step: Step) -> Sequence[str]:
        """The branches that this step needs, the prompted one first."""

    @abstractmethod
    def guide(self, velocities: Mapping[str, Tensor]) -> Tensor:
        """Mixes the velocities of those branches into one."""


class Pipeline(DiffusionPipeline, ABC):
    """A model supplies `prepare`, `velocity` and `decode`."""

    transformer: Any
    default_settings: Mapping[str, Any] = {}

    @abstractmethod
    def prepare(self, prompt: Any, image: Any, generator: Any, **arguments: Any) -> tuple[Any, Tensor]:
        """Checks and encodes the inputs, once a picture. Returns their `Conditioning` and the initial noise."""

    @abstractmethod
    def velocity(self, conditioning: Any, latents: Tensor, step: Step, branches: Sequence[str]) -> dict[str, Tensor]:
        """Each branch's velocity, without waiting for the device. They come together, so that they can share work."""

    @abstractmethod
    def decode(self, latents: Tensor, size: tuple[int, int], output_type: str) -> Any:
        """The pictures, as "pil", "np" or "pt"."""

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | None = None,
        image: Picture | Sequence[Picture] | None = None,
        *,
        generator: torch.Generator | None = None,
        output_type: str = "pil",
        callback_on_step_end: StepCallback | None = None,
        **arguments: Any,
    ) -> PipelineOutput:
        """
        Args:
            image: The references, as PIL images or paths.
            generator: The source of every random draw.
            output_type: "pil", "np", "pt" or "latent".
            callback_on_step_end: Gets (pipeline, step, timestep, {"latents": ...}) and may return other latents.
            arguments: The fields of the model's `Settings`, and the keywords of its `prepare`.
        """
        check_call(generator, output_type)
        try:
            with fast_bfloat16(self._execution_device, self.dtype):
                conditioning, latents = self.prepare(prompt, image, generator, **{**self.default_settings, **arguments})
                latents = self.denoise(conditioning, latents, callback_on_step_end)
                size, thought = conditioning.size, conditioning.thought
                del conditioning  # Its caches make room for the decoder.
                require_finite(latents, self.dtype)
                images = latents if output_type == "latent" else self.decode(latents, size, output_type)
        finally:
            self.maybe_free_model_hooks()
        return PipelineOutput(images, thought)

    def denoise(self, conditioning: Conditioning, latents: Tensor, callback: StepCallback | None = None) -> Tensor:
        """Euler's method, summed in float32."""
        times, count = conditioning.timesteps, len(conditioning.timesteps) - 1
        for index in self.progress_bar(range(count)):
            velocity = self.guided_velocity(conditioning, latents, Step(index, count, conditioning.flow_times[index]))
            latents = (latents.float() + (times[index + 1] - times[index]) * velocity.float()).to(latents.dtype)
            latents = call_back(callback, self, index, times[index], latents)
        return latents

    def guided_velocity(self, conditioning: Conditioning, latents: Tensor, step: Step) -> Tensor:
        return conditioning.guide(self.velocity(conditioning, latents, step, conditioning.branches(step)))

    def compile_blocks(self, **options: Any) -> None:
        """Compiles each block for any number of tokens, so that no later case compiles again."""
        self.transformer.compile_repeated_blocks(**{"dynamic": True} | options)


def call_back(callback: StepCallback | None, pipeline: object, step: int, timestep: Any, latents: Tensor) -> Tensor:
    """Calls back as diffusers does, and returns the latents to go on with."""
    changed = callback(pipeline, step, timestep, {"latents": latents}) if callback else None
    return (changed or {}).get("latents", latents)


def require_finite(values: Tensor, dtype: torch.dtype) -> Tensor:
    """NaN would make a black picture. `dtype` is the one that the model computed in."""
    if not values.isfinite().all():
        raise NonFiniteError(dtype)
    return values
