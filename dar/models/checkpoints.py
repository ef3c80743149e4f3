"""Finding a checkpoint on disk or on the hub, and telling which model it holds."""

import hashlib
import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from dar.errors import InputError, UnsupportedError
from dar.files import MEGABYTE, read_text
from dar.models import bagel, omnigen2
from dar.models.weights import list_tensors, read_config, weight_files

OMNIGEN2, BAGEL = "OmniGen2", "BAGEL"

_MINIATURE = "miniature"
_MINIATURE_FOLDER = Path(__file__).parents[1] / "demo" / _MINIATURE
# It was trained at this one size, and never without its prompt and references, which guidance needs.
_MINIATURE_SETTINGS = {
    "height": 96,
    "width": 96,
    "max_input_image_side_length": 96,
    "align_res": False,
    "num_inference_steps": 8,
    "text_guidance_scale": 1.0,
}
_TOP_FILES = ["model_index.json", "llm_config.json"]
_TEXT_SUFFIXES = (".json", ".txt", ".jinja")


def identify(model: str | os.PathLike[str]) -> str:
    """OMNIGEN2, BAGEL or the name of a diffusers pipeline class. Fetches no weights."""
    folder = fetch(model, _TOP_FILES)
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


def fetch(model: str | os.PathLike[str], patterns: list[str], **hub_options: Any) -> Path:
    """The local folder, after downloading the files that match `patterns` if `model` is a hub id."""
    if folder := local_folder(model):
        return folder
    name = os.fspath(model)
    if os.path.lexists(model) or not isinstance(model, str) or name.count("/") != 1 or name[0] in "./~":
        raise InputError(f"{model} is not a folder. Name a checkpoint's folder, or a hub id such as OmniGen2/OmniGen2.")
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **hub_options))
    except Exception as error:  # Which HTTP library's errors come through depends on the hub client's version.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(f"{model} is not a folder, and downloading it from the hub failed: {reason}") from error


def local_folder(model: str | os.PathLike[str]) -> Path | None:
    if not isinstance(model, str | os.PathLike) or model == "":
        raise InputError(f"The model must be a folder, a hub id or {_MINIATURE!r}, not {model!r}.")
    folder = _MINIATURE_FOLDER if _is_miniature(model) else Path(os.path.expanduser(model))  # noqa: PTH111
    return folder.resolve() if os.path.isdir(folder) else None  # noqa: PTH112


def _is_miniature(model: object) -> bool:
    """The user's own checkpoint of that name comes first."""
    return model == _MINIATURE and not any(Path(_MINIATURE, name).is_file() for name in _TOP_FILES)


def default_settings(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Those that differ from the defaults of the model's kind."""
    return dict(_MINIATURE_SETTINGS) if _is_miniature(model) else {}


def download(model: str | os.PathLike[str]) -> Path:
    """The local folder with all the files that the model needs."""
    kind = identify(model)
    if kind in (OMNIGEN2, BAGEL):
        return fetch(model, (omnigen2 if kind == OMNIGEN2 else bagel).HUB_FILES)
    endings = (*_TEXT_SUFFIXES, ".model")
    folder = fetch(model, [f"{part}/*{end}" for part in components(fetch(model, _TOP_FILES)) for end in endings])
    # Not the variants, such as model.fp16.safetensors, which would double the download.
    names = ("model.safetensors", "model-*-of-?????.safetensors")
    return fetch(model, [f"{part}/*{name}" for part in components(folder) for name in names])


def components(folder: Path) -> dict[str, list[str]]:
    """The library and class of each part that model_index.json lists."""
    index = read_config(folder / "model_index.json")
    return {name: entry for name, entry in index.items() if isinstance(entry, list) and len(entry) == 2 and all(entry)}


def fingerprint(model: str | os.PathLike[str]) -> str:
    """A hash of the configs, the tokenizer and a sample of every tensor, whatever the folder is called and however the
    tensors are sharded. A hub id is downloaded first. A change to a few values of a large tensor can pass unseen."""
    folder, kind = download(model), identify(model)
    if kind == BAGEL:
        texts = [folder / name for name in ("llm_config.json", "vit_config.json", "tokenizer.json")]
        weights = {name: [folder / name] for name in ("ema.safetensors", "ae.safetensors")}
    else:
        parts = [folder / name for name in sorted(omnigen2.PARTS if kind == OMNIGEN2 else components(folder))]
        texts = [folder / "model_index.json"]
        texts += [path for part in parts for path in sorted(part.glob("[!.]*")) if path.suffix in _TEXT_SUFFIXES]
        weights = {part.name: weight_files(part) for part in parts if any(part.glob("*.safetensors"))}
    digest = hashlib.sha256()
    for path in texts:
        if ".index." not in path.name:
            digest.update(f"{path.relative_to(folder).as_posix()}\n{read_text(path, 100 * MEGABYTE)}".encode())
    for part, files in weights.items():
        for name, tensor in sorted(list_tensors(files).items()):
            digest.update(f"{part}/{name} {tensor.dtype} {tensor.shape}".encode() + tensor.sample())
    return digest.hexdigest()[:32]
