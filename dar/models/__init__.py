"""Built-in runtimes for the official checkpoints. They hold no DAR logic: each is one more host to patch."""

import logging
import os
from typing import Any

from dar.errors import UnsupportedError

# The first version with the attention mixins and backends that the runtimes are built on.
_DIFFUSERS_NEEDED = "0.35.0"

# diffusers imports torchao wherever it is installed, and that logs warnings which do not concern the user.
_TORCHAO_CHATTER = (
    "register_constant() on Enum",
    "import `torchao` Tensor",
    "import of cpp extensions",
    "Failed to load",
)
for _logger in ("torchao", "torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer"):
    logging.getLogger(_logger).addFilter(lambda line: not any(words in line.getMessage() for words in _TORCHAO_CHATTER))


def load(
    folder_or_hub_id: str | os.PathLike[str],
    device: Any = None,
    dtype: Any = None,
    *,
    offload: str | None = None,
    quantize: str | None = None,
) -> Any:
    """An unpatched OmniGen2 or BAGEL pipeline, whichever the files hold. "miniature" is a toy that comes with `dar`.

    Args:
        device: By default a GPU if there is one. "balanced" spreads the transformer over all GPUs.
        dtype: By default bfloat16 on a GPU that has it, else float32.
        offload: "model" keeps one component on the device at a time, "group" one layer.
        quantize: "int8" or "fp8" weights in the transformer's blocks, through torchao.
    """
    import diffusers
    from packaging.version import Version

    from dar.models.checkpoints import BAGEL, OMNIGEN2, default_settings, fetch, identify
    from dar.models.placement import Placement

    if Version(diffusers.__version__) < Version(_DIFFUSERS_NEEDED):
        raise UnsupportedError(
            f"The built-in runtimes need diffusers {_DIFFUSERS_NEEDED} or newer. Upgrade it, or patch upstream's own "
            "pipeline with dar.apply (--upstream on the command line)."
        )
    placement = Placement.choose(device, dtype, offload, quantize)
    kind = identify(folder_or_hub_id)
    if kind == OMNIGEN2:
        from dar.models import omnigen2
        from dar.models.omnigen2.loading import load_omnigen2

        files, load_folder = omnigen2.HUB_FILES, load_omnigen2
    elif kind == BAGEL:
        from dar.models import bagel

        files, load_folder = bagel.HUB_FILES, bagel.load_bagel  # type: ignore[assignment]
    else:
        raise UnsupportedError(
            f"{folder_or_hub_id} holds a {kind}, and dar.load opens OmniGen2 and BAGEL. "
            "Load it with diffusers, then call dar.apply(pipe)."
        )
    pipeline = load_folder(fetch(folder_or_hub_id, files), placement)
    placement.start_offload(pipeline)
    pipeline.default_settings = default_settings(folder_or_hub_id)
    return pipeline
