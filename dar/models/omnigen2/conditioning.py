"""What OmniGen2's guidance branches see, and how their velocities mix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dar.layout import Step
from dar.models.omnigen2.model import Memo
from dar.models.omnigen2.settings import Settings
from dar.models.pipeline import Conditioning
from dar.models.samplers import DPMSolver, Euler
from dar.models.step_caches import ReferenceCache, StepCache, TaylorSeer, TeaCache

FULL, NO_TEXT, NOTHING = "full", "no_text", "nothing"
_TAYLORSEER_ORDER = 4

# The text that OmniGen2 was trained to see, from VectorSpaceLab/OmniGen2 (Apache-2.0).
CHAT_TEMPLATE = (
    "<|im_start|>system\nYou are a helpful assistant that generates high-quality images based on user instructions."
    "<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n"
)


@dataclass
class BranchInputs:
    """A branch's text and its references' latents, and the work on them that its steps share."""

    text: Tensor
    references: list[Tensor]
    reference_cache: ReferenceCache
    memo: Memo = field(default_factory=Memo)


class OmniGen2Conditioning(Conditioning):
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
        period = settings.reference_refresh if references else 1
        self.inputs = {FULL: BranchInputs(prompt, references, ReferenceCache(period))}
        if references and settings.image_guidance_scale > 1:
            self.inputs[NO_TEXT] = BranchInputs(negative_prompt, references, ReferenceCache(period))
        self.inputs[NOTHING] = BranchInputs(negative_prompt, [], ReferenceCache())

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

    def new_step_cache(self) -> StepCache:
        if self.settings.uses_teacache:
            return TeaCache(self.settings.teacache_rel_l1_thresh)
        return TaylorSeer(_TAYLORSEER_ORDER) if self.settings.enable_taylorseer else StepCache()

    def new_sampler(self) -> Euler:
        return DPMSolver(self.flow_times) if self.settings.scheduler == "dpmsolver++" else super().new_sampler()
