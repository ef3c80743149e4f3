"""Where a pipeline's weights live, and in what form. diffusers, accelerate and torchao do the work."""

from dataclasses import dataclass
from typing import Any

import torch

from dar.errors import InputError, UnsupportedError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
OFFLOADS = ("model", "group")
QUANTIZATIONS = ("int8", "fp8")
_ALL_GPUS = "balanced"
# Left free on each card of a device map, for activations, caches and the VAE's decoder.
_HEADROOM_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    offload: str | None = None
    quantize: str | None = None
    spread: bool = False

    @classmethod
    def choose(
        cls, device: Any = None, dtype: Any = None, offload: str | None = None, quantize: str | None = None
    ) -> "Placement":
        """Checks the options and fills in the defaults, before any weight is read."""
        for name, value, choices in (("offload", offload, OFFLOADS), ("quantize", quantize, QUANTIZATIONS)):
            if value is not None and value not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        spread = device == _ALL_GPUS
        if spread and offload:
            raise InputError(f"Choose device={_ALL_GPUS} or offload, not both.")
        if quantize:
            _quantization(quantize)
        target = _device("cuda:0" if spread else device)
        return cls(target, _dtype(dtype, target), offload, quantize, spread)

    @property
    def loading_device(self) -> torch.device:
        """Weights go straight to the device, unless they may not fit there as they are."""
        return torch.device("cpu") if self.offload or self.quantize or self.spread else self.device

    def apply(self, pipeline: Any) -> None:
        if self.quantize:
            _quantize_blocks(pipeline.transformer, self.quantize)
        if self.offload == "model":
            pipeline.enable_model_cpu_offload(device=self.device)
        elif self.offload == "group":
            _offload_groups(pipeline, self.device)
        else:
            for name, module in _modules(pipeline).items():
                if not (self.spread and name == "transformer"):
                    module.to(self.device)
            if self.spread:
                free = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())}
                spread_over(pipeline.transformer, {gpu: max(0, room - _HEADROOM_BYTES) for gpu, room in free.items()})


def spread_over(transformer: Any, room: dict[Any, int], **dispatch_options: Any) -> None:
    """Splits whole blocks over the devices in `room` (bytes each). What does not fit waits on the CPU."""
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory, get_max_memory

    whole = {"no_split_module_classes": list(transformer._no_split_modules or ())}
    room = get_balanced_memory(transformer, {"cpu": get_max_memory()["cpu"]} | room, **whole)
    dispatch_model(transformer, infer_auto_device_map(transformer, room, **whole), **dispatch_options)


def _device(device: Any) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        target = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Unknown device {device!r}. Use cpu, cuda, cuda:1, mps or {_ALL_GPUS}.") from error
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise UnsupportedError(f"There is no {target}: PyTorch sees {torch.cuda.device_count()} CUDA devices.")
    if target.type == "mps" and not torch.backends.mps.is_available():
        raise UnsupportedError("There is no mps device on this machine. Use cpu or cuda.")
    return target


def _dtype(dtype: Any, device: torch.device) -> torch.dtype:
    if dtype is None:
        native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if native else torch.float32
    dtype = DTYPES.get({"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(dtype, dtype), dtype)
    if dtype not in DTYPES.values():
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    return dtype


def _modules(pipeline: Any) -> dict[str, torch.nn.Module]:
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def _offload_groups(pipeline: Any, device: torch.device) -> None:
    from diffusers.hooks import apply_group_offloading

    for name, module in _modules(pipeline).items():
        if name == "vae":  # Small, and entered through encode and decode, which the hooks do not see.
            module.to(device)
        else:
            # No prefetch stream: it assumes that every pass runs the same layers in the same order, and the
            # built-in runtimes skip work that they have already done.
            apply_group_offloading(module, device, torch.device("cpu"), offload_type="leaf_level")


def _quantization(name: str) -> Any:
    try:
        from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig
    except ImportError as error:
        raise UnsupportedError("Quantising needs torchao 0.10 or newer: pip install torchao") from error
    return Int8WeightOnlyConfig() if name == "int8" else Float8WeightOnlyConfig()


def _quantize_blocks(transformer: Any, name: str) -> None:
    """Only the blocks' linear layers: embedders and the output head are small, and sensitive to rounding."""
    from torchao.quantization import quantize_

    for module in transformer.modules():
        if type(module).__name__ in (transformer._repeated_blocks or transformer._no_split_modules):
            quantize_(module, _quantization(name))
