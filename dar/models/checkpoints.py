"""Finding a checkpoint on disk or on the hub, and telling which model it holds."""

import os
from pathlib import Path

from huggingface_hub import snapshot_download

from dar.errors import InputError, UnsupportedError
from dar.models.weights import read_config

OMNIGEN2, BAGEL = "OmniGen2", "BAGEL"


def identify(model: str | os.PathLike[str]) -> str:
    """OMNIGEN2, BAGEL or the name of a diffusers pipeline class. Fetches no weights."""
    folder = fetch(model, ["model_index.json", "llm_config.json"])
    if (folder / "llm_config.json").is_file():
        return BAGEL
    if not (folder / "model_index.json").is_file():
        raise UnsupportedError(
            f"{model} has neither model_index.json (OmniGen2, diffusers) nor llm_config.json (BAGEL). "
            "Name the checkpoint's top folder, or a hub id such as OmniGen2/OmniGen2."
        )
    index = read_config(folder / "model_index.json")
    name = str(index.get("_class_name"))
    return OMNIGEN2 if "OmniGen2" in name or "mllm" in index else name


def fetch(model: str | os.PathLike[str], patterns: list[str]) -> Path:
    """The local folder, after downloading the files that match `patterns` if `model` is a hub id."""
    if folder := local_folder(model):
        return folder
    name = os.fspath(model)
    if Path(model).exists() or not isinstance(model, str) or name.count("/") != 1 or name[0] in "./~":
        raise InputError(f"{model} is not a folder. Name a checkpoint's folder, or a hub id such as OmniGen2/OmniGen2.")
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Which HTTP library's errors come through depends on the hub client's version.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{model} is not a folder, and downloading it from the hub failed: {reason}") from error


def local_folder(model: str | os.PathLike[str]) -> Path | None:
    folder = Path(model).expanduser()
    return folder.resolve() if folder.is_dir() else None
