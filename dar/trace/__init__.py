"""What the rule did. A saved trace opens, prints and plots without torch."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dar.trace.storage import RECORD, ReferenceMap, read_trace, write_trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL import Image

    from dar.images import Picture

__all__ = ["RECORD", "TRACE_SUFFIX", "ReferenceMap", "Trace"]

# In place of a picture's suffix. No evaluator takes such a file for a generation.
TRACE_SUFFIX = ".trace.safetensors"

_Contents = tuple[np.ndarray, list[ReferenceMap]]


class Trace:
    """Get one from `with handle.trace() as trace:` or `Trace.load(path)`."""

    def __init__(self, read: Callable[[], _Contents]) -> None:
        self._read = read
        self._contents: _Contents | None = None

    def _forget(self) -> None:
        self._contents = None

    def _fetch(self) -> _Contents:
        if self._contents is None:
            self._contents = self._read()
        return self._contents

    @property
    def records(self) -> np.ndarray:
        """A structured array with an entry for each reference in each rebalanced call.

        Fields: step, branch, row, layer, image, time, mass_before, mass_after, boosted, suppressed.
        """
        return self._fetch()[0]

    @property
    def maps(self) -> list[ReferenceMap]:
        """Each span's mean score and weight on its token grid."""
        return self._fetch()[1]

    def save(self, path: str | os.PathLike[str]) -> None:
        write_trace(Path(path), self.records, self.maps)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        contents = read_trace(Path(path))
        return cls(lambda: contents)

    def overlays(self, references: "Sequence[Picture]", *, row: int = 0) -> "list[Image.Image]":
        """Each reference with its mean score laid over it, at the size it was given."""
        from dar.trace.plots import overlays

        return overlays(self.maps, references, row)

    def plot_heat(self, references: "Sequence[Picture]", *, row: int = 0) -> "Figure":
        """The references, with the mean score and the mean weight of each of their spans."""
        from dar.trace.plots import plot_heat

        return plot_heat(self.maps, references, row)

    def plot_mass(self) -> "Figure":
        """Each reference's attention mass over the steps, before and after, with a panel for each branch."""
        from dar.trace.plots import plot_mass

        return plot_mass(self.records)

    def __str__(self) -> str:
        records: Any = self.records
        if not len(records):
            return "DAR trace: nothing was rebalanced."
        steps, layers = (len(np.unique(records[name])) for name in ("step", "layer"))
        lines = [
            f"DAR trace: means over {steps} steps and {layers} layers",
            "branch  row  reference  mass before  mass after  boosted  suppressed",
        ]
        groups = records[["branch", "row", "image"]]
        for group in np.unique(groups):
            mean = {name: records[name][groups == group].mean() for name in RECORD.names or ()}
            lines.append(
                f"{group['branch']:>6}{group['row']:>5}{group['image']:>11}{mean['mass_before']:>13.3f}"
                f"{mean['mass_after']:>12.3f}{mean['boosted']:>9.1%}{mean['suppressed']:>12.1%}"
            )
        return "\n".join(lines)

    __repr__ = __str__
