"""The checkpoints of each task, as listed in `rubric.yaml`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

DIMENSIONS = {
    "A": "Instruction Following",
    "B": "Identity/Fidelity",
    "C": "Structure/Geometry",
    "D": "Cross-Ref Consistency",
    "E": "Causality/Temporal",
    "F": "Text Grounding",
    "G": "Overall Usability",
}


@dataclass(frozen=True)
class Checkpoint:
    id: str
    question: str
    hard_id: str | None


@dataclass(frozen=True)
class Rubric:
    title: str  # The task's column in the paper's table.
    file: str  # The stem of its checkpoint file in a template folder.
    focus: str
    dimensions: dict[str, list[Checkpoint]]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [checkpoint for checkpoints in self.dimensions.values() for checkpoint in checkpoints]


def _rubric(entry: dict[str, Any]) -> Rubric:
    hard_ids = {checkpoint: f"H{number}" for number, checkpoint in enumerate(entry["hard"], 1)}
    dimensions = {
        letter: [
            Checkpoint(f"{letter}_check_{number}", question, hard_ids.get(f"{letter}_check_{number}"))
            for number, question in enumerate(questions, 1)
        ]
        for letter, questions in entry["questions"].items()
    }
    return Rubric(entry["title"], entry["file"], entry["focus"], dimensions)


RUBRICS = {
    task: _rubric(entry) for task, entry in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()).items()
}
