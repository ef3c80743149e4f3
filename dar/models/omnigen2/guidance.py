"""One denoising step's guidance branches, and how their velocities mix."""

from collections.abc import Callable

from torch import Tensor

from dar.layout import Step
from dar.models.omnigen2.settings import Settings
from dar.models.omnigen2.transformer import Memo


class Guidance:
    """The conditions of one request, with the work that its steps share."""

    def __init__(
        self,
        transformer: Callable[..., Tensor],
        prompt: Tensor,
        negative_prompt: Tensor,
        references: list[Tensor],
        settings: Settings,
    ) -> None:
        self._transformer, self._settings, self._has_references = transformer, settings, bool(references)
        self._branches = {
            "full": (prompt, references, Memo()),
            "references": (negative_prompt, references, Memo()),
            "nothing": (negative_prompt, [], Memo()),
        }

    def velocity(self, latents: Tensor, timestep: Tensor, guided: bool = True, step: Step | None = None) -> Tensor:
        batch, step_memo = len(latents), Memo()

        def predict(branch: str) -> Tensor:
            text, references, branch_memo = self._branches[branch]
            return self._transformer(
                latents,
                timestep.expand(batch),
                text.expand(batch, -1, -1),
                ref_image_hidden_states=[references] * batch,
                branch_memo=branch_memo,
                step_memo=step_memo,
                step=step,
            ).to(latents.device)

        text_scale, image_scale = self._settings.text_guidance_scale, self._settings.image_guidance_scale
        full = predict("full")
        if not guided:
            return full
        if image_scale > 1 and self._has_references:
            references, nothing = predict("references"), predict("nothing")
            return nothing + image_scale * (references - nothing) + text_scale * (full - references)
        nothing = predict("nothing")
        return nothing + text_scale * (full - nothing)
