"""DAR on BAGEL: upstream's model or inferencer, forks of them, and the built-in runtime, all told by attributes."""

from typing import Any

import torch

from dar.config import Config
from dar.patches.bagel.built_in import BuiltInWiring
from dar.patches.bagel.upstream import UpstreamWiring
from dar.patches.core import Patch
from dar.patches.hooked import transformer_of


class BagelPatch(Patch):
    """Both hosts attend once for each branch and layer, with the target's queries only, to a copy of the cache."""

    def __init__(self, model: Any, config: Config) -> None:
        self._wiring = BuiltInWiring(self, model) if BuiltInWiring.fits(model) else UpstreamWiring(self, model)
        super().__init__(model, config, len(self._wiring.attentions))

    @classmethod
    def recognise(cls, target: Any) -> torch.nn.Module | None:
        for model in (transformer_of(target), transformer_of(getattr(target, "model", None))):
            if isinstance(model, torch.nn.Module) and (BuiltInWiring.fits(model) or UpstreamWiring.fits(model)):
                return model
        return None

    def install(self) -> None:
        self._wiring.install()

    def uninstall(self) -> None:
        self._wiring.uninstall()
