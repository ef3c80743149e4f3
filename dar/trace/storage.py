"""A trace's contents and its file: safetensors, with the format and version in the header."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dar.errors import InputError
from dar.files import write_atomically

FORMAT, VERSION = "dar-trace", 1

RECORD = np.dtype(
    [(name, np.int32) for name in ("step", "branch", "row", "layer", "image")]
    + [(name, np.float32) for name in ("time", "mass_before", "mass_after", "boosted", "suppressed")]
)


@dataclass(frozen=True)
class ReferenceMap:
    """One span, averaged over layers, steps and branches. The arrays are flat if the layout gave no grid.

    Attributes:
        score: Each key's share of the attention to all references, before rebalancing.
        weight: What each key was multiplied by.
    """

    row: int
    image: int
    score: np.ndarray
    weight: np.ndarray


def write_trace(path: Path, records: np.ndarray, maps: list[ReferenceMap]) -> None:
    tensors = {f"records.{name}": records[name].copy() for name in RECORD.names or ()}
    tensors |= {f"maps.{index}": np.stack([one.score, one.weight]) for index, one in enumerate(maps)}
    header = {"format": FORMAT, "version": str(VERSION), "maps": json.dumps([[one.row, one.image] for one in maps])}
    write_atomically(path, save(tensors, header))


def read_trace(path: Path) -> tuple[np.ndarray, list[ReferenceMap]]:
    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise InputError(f"{path}: not a DAR trace.")
            if int(header["version"]) > VERSION:
                raise InputError(f"{path}: a version {header['version']} trace, from a newer dar. Upgrade dar.")
            records = np.empty(len(file.get_tensor("records.step")), dtype=RECORD)
            for name in RECORD.names or ():
                records[name] = file.get_tensor(f"records.{name}")
            places = enumerate(json.loads(header["maps"]))
            return records, [ReferenceMap(row, image, *file.get_tensor(f"maps.{n}")) for n, (row, image) in places]
    except InputError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot be read as a DAR trace ({error}).") from error
