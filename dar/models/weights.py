"""Reading a checkpoint's JSON and safetensors files. No code or pickle in it is ever run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from dar.errors import InputError, bullets
from dar.files import read_json

_INCOMPLETE = "The checkpoint is incomplete: download it again."


def read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing. {_INCOMPLETE}")
    content = read_json(path)
    if not isinstance(content, dict):
        raise InputError(f"{path}: should hold a JSON object. Download it again.")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The shards that the folder's index names, else its one safetensors file."""
    # The shortest name is the plain one, beside variants such as `.fp16`.
    if indexes := sorted(folder.glob("*.safetensors.index*.json"), key=lambda path: len(path.name)):
        return [folder / name for name in sorted(set(read_config(indexes[0]).get("weight_map", {}).values()))]
    files = sorted(folder.glob("*.safetensors"), key=lambda path: (len(path.name), path.name))
    if not files:
        raise InputError(f"{folder} holds no .safetensors file, and pickled weights are never loaded. {_INCOMPLETE}")
    return files if "-of-" in files[0].name else files[:1]


@contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing. {_INCOMPLETE}")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: cut off, or a Git LFS pointer ({error}). {_INCOMPLETE}") from error


def load_weights(
    module: torch.nn.Module,
    files: Sequence[Path],
    device: torch.device,
    dtype: torch.dtype,
    rename: Callable[[str], str | None] = lambda name: name,
) -> None:
    """Fills a module built with empty weights, a tensor at a time, so that no second copy is held.

    `rename` gives a stored tensor's name in the module, or None to leave it out. A tensor that is missing,
    misshapen or left over is an error, raised before any is read.
    """
    expected: dict[str | None, list[int]] = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    stored: dict[str | None, list[int]] = {}
    for path in files:
        with open_weights(path) as file:
            stored |= {rename(name): file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    stored.pop(None, None)
    problems = [
        f"{name}: the config needs {expected.get(name, 'none')}, the files hold {stored.get(name, 'none')}"
        for name in expected | stored
        if expected.get(name) != stored.get(name)
    ]
    if problems:
        raise InputError(
            f"{files[0].parent}: {len(problems)} tensors are missing or do not fit the config. "
            f"Download the checkpoint again.{bullets(problems[:5])}"
        )
    for path in files:
        with open_weights(path) as file:
            names = {name: target for name in file.keys() if (target := rename(name))}  # noqa: SIM118
            # Always a copy: tensors mapped from the file are unaligned, which slows CPU kernels and alters rounding.
            tensors = {target: file.get_tensor(name).to(device, dtype, copy=True) for name, target in names.items()}
        module.load_state_dict(tensors, strict=False, assign=True)
    module.to(device).eval().requires_grad_(False)
