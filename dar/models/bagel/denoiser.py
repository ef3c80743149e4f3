"""The velocities of one request, step after step."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from dar.layout import Step
from dar.models.bagel.blocks import Target
from dar.models.bagel.context import Context
from dar.models.bagel.grid import Grid
from dar.models.bagel.plan import Plan
from dar.models.bagel.transformer import BagelTransformer


class Denoiser:
    def __init__(
        self, transformer: BagelTransformer, contexts: Mapping[str, Context], grid: Grid, markers: Tensor
    ) -> None:
        self.transformer = transformer
        self.contexts = contexts
        self.grid = grid
        self.markers = markers
        self._plan: Plan | None = None

    def velocities(
        self, latents: Tensor, timestep: float, branches: Sequence[str], step: Step | None = None
    ) -> dict[str, Tensor]:
        """Each branch's (patches, channels) velocity, from one pass that reads no value on the host."""
        distinct = tuple(dict.fromkeys(self.contexts[branch] for branch in branches))
        if self._plan is None or self._plan.contexts != distinct:
            self._plan = self.transformer.plan_target(distinct, self.grid)
        computed = self.transformer(Target(self._plan, latents, self.grid, self.markers, timestep, step)).to(
            latents.device
        )
        return {branch: computed[distinct.index(self.contexts[branch])] for branch in branches}
