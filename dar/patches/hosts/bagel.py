"""DAR on the built-in BAGEL, which takes all guidance branches through each layer side by side."""

from typing import Any

import torch

from dar.patches.base import transformer_of
from dar.patches.hosts.registered import Host, RegisteredPatch
from dar.patches.passes import activate, current_pass

_HOST = Host(
    attention=lambda model: [layer.attention for layer in model.layers],
    read=lambda model, arguments: model.passes(**arguments),
    function="attend",
)


class BagelPatch(RegisteredPatch):
    queries_are_last_keys = True

    @classmethod
    def host_of(cls, model: Any) -> Host | None:
        return _HOST if all(hasattr(model, name) for name in ("passes", "llm2vae", "layers")) else None

    @classmethod
    def recognise(cls, target: Any) -> torch.nn.Module | None:
        return super().recognise(target) or super().recognise(transformer_of(getattr(target, "model", None)))

    @staticmethod
    @torch.compiler.disable
    def enters(kwargs: dict[str, Any]) -> bool:
        if kwargs["branch"] is not None:  # Else it reads a text or a reference into the cache.
            activate(current_pass().branches[kwargs["branch"]])
        return kwargs["branch"] is not None
