"""What a user chooses: how a model is loaded, how each run uses it, and which cases are run."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dar.config import Config
from dar.errors import InputError


@dataclass(frozen=True)
class LoadOptions:
    model: str
    upstream: Path | None = None
    device: str | None = None
    dtype: str | None = None
    offload: str | None = None
    quantize: str | None = None
    attention: str | None = None
    compile: bool = False


@dataclass(frozen=True)
class RunOptions:
    config: Config | None = field(default_factory=Config)  # None turns DAR off.
    settings: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    trace: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise InputError(f"The seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if self.trace and self.config is None:
            raise InputError("--trace records what DAR does. To see the model's own attention, use --gamma 0.")

    def seed_for(self, task: str, case_id: str) -> int:
        """Depends on nothing else, so that runs with and without DAR start each case from the same noise."""
        return int.from_bytes(hashlib.sha256(f"{self.seed}/{task}/{case_id}".encode()).digest()[:4], "big")


Runs = Mapping[str, RunOptions]
"""The runs of one command, by name."""


@dataclass(frozen=True)
class Selection:
    """Which cases to run, and what to do about those that are in the way."""

    tasks: Sequence[str] | None = None
    limit: int | None = None  # For each task.
    skip_invalid: bool = False
    overwrite: bool = False
