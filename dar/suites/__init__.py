"""The cases that a model is run and judged on. `open_suite` gives the suite that a command's options name."""

from pathlib import Path

from dar.suites.base import Case, CaseKey, Suite
from dar.suites.micon import MiconBench
from dar.suites.project import Project

__all__ = ["Case", "CaseKey", "Project", "Suite", "open_suite"]


def open_suite(root: Path | None = None, cases: Path | None = None, allow_outside_refs: bool = False) -> Suite:
    return MiconBench(Project.open(root), allow_outside_refs)
