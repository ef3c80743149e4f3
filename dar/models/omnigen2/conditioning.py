"""What OmniGen2's guidance branches see, and how their velocities mix."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dar.layout import Step
from dar.models.omnigen2.model import Memo
from dar.models.omnigen2.settings import Settings
from dar.models.pipeline import Conditioning

FULL, NO_TEXT, NOTHING = "full", "no_text", "nothing"

# The text that OmniGen2 was trained to see, from VectorSpaceLab/OmniGen2 (Apache-2.0).
CHAT_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant that generates high-quality images based on user instructions."
    "<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n"
)


class OmniGen2Conditioning(Conditioning):
    """`inputs` holds each branch's text, its references' latents, and the work that its steps share."""

    def __init__(
        self,
        prompt: Tensor,
        negative_prompt: Tensor,
        references: list[Tensor],
        settings: Settings,
        flow_times: list[float],
        size: tuple[int, int],
    ) -> None:
        self.settings, self.flow_times, self.size = settings, flow_times, size
        self.timesteps = torch.tensor(flow_times, device="cpu")  # So that nothing in the loop waits for the GPU.
        self.inputs = {FULL: (prompt, references, Memo())}
        if references and settings.image_guidance_scale > 1:
            self.inputs[NO_TEXT] = (negative_prompt, references, Memo())
        self.inputs[NOTHING] = (negative_prompt, [], Memo())

    def branches(self, step: Step) -> Sequence[str]:
        start, stop = self.settings.cfg_range
        guided = self.settings.text_guidance_scale > 1 and start <= step.index / step.count <= stop
        return tuple(self.inputs) if guided else (FULL,)

    def guide(self, velocities: Mapping[str, Tensor]) -> Tensor:
        if len(velocities) == 1:
            return velocities[FULL]
        base = guided = velocities[NOTHING]
        if NO_TEXT in velocities:
            base = velocities[NO_TEXT]
            guided = guided + self.settings.image_guidance_scale * (base - guided)
        return guided + self.settings.text_guidance_scale * (velocities[FULL] - base)
