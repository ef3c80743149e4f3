"""Pictures of a trace. Figures are made without pyplot, so they need no display and leave no global state."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from dar.errors import InputError
from dar.images import Picture, open_picture
from dar.trace.storage import ReferenceMap

_HEAT = "inferno"
_OPACITY = 0.6


def overlays(maps: list[ReferenceMap], references: Sequence[Picture], row: int) -> list[Image.Image]:
    """Each picture has its own colour scale, from 0 to its highest score. A picture's spans are added up."""
    pictures, shown = _match(maps, references, row)
    results = []
    for image, picture in enumerate(pictures):
        # Times the token count, a score is a density, so grids of different sizes can be added.
        spans = [_stretched(one.score * one.score.size, picture.size) for one in shown if one.image == image]
        heat = np.nan_to_num(np.sum(spans, axis=0))
        colours = colormaps[_HEAT](heat / (heat.max() or 1), bytes=True)[..., :3]
        results.append(Image.blend(_grey(picture), Image.fromarray(colours), _OPACITY))
    return results


def plot_heat(maps: list[ReferenceMap], references: Sequence[Picture], row: int) -> Figure:
    pictures, shown = _match(maps, references, row)
    figure = Figure(figsize=(10, 2.8 * len(shown)), layout="constrained")
    reach = max(float(np.abs(one.weight - 1).max()) for one in shown) or 0.01
    for axes, one in zip(figure.subplots(len(shown), 3, squeeze=False), shown, strict=True):
        picture = pictures[one.image].copy()
        picture.thumbnail((768, 768))
        extent = (0, picture.width, picture.height, 0)
        axes[0].imshow(picture, extent=extent)
        axes[0].set_title(f"reference {one.image} ({one.score.shape[1]}x{one.score.shape[0]} tokens)")
        panels = (
            ("mean score (1 = even share)", one.score * sum(other.score.size for other in shown), _HEAT, 0, None),
            ("mean weight", one.weight, "RdBu_r", 1 - reach, 1 + reach),
        )
        for axis, (title, values, colours, low, high) in zip(axes[1:], panels, strict=True):
            axis.imshow(_grey(picture), extent=extent)
            heat = axis.imshow(values, colours, vmin=low, vmax=high, alpha=0.7, extent=extent, interpolation="nearest")
            axis.set_title(title)
            figure.colorbar(heat, cax=axis.inset_axes((1.03, 0, 0.05, 1)))
        for axis in axes:
            axis.set_axis_off()
    return figure


def plot_mass(records: np.ndarray) -> Figure:
    if not len(records):
        raise InputError("The trace is empty, so there is nothing to plot.")
    branches = records[["branch", "row"]]
    panels = np.unique(branches)
    figure = Figure(figsize=(2 + 4 * len(panels), 3.4), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False, sharex=True, sharey=True)[0]
    for axis, panel in zip(axes, panels, strict=True):
        for image in np.unique(records["image"][branches == panel]):
            own = records[(branches == panel) & (records["image"] == image)]
            steps = np.unique(own["step"])
            for when, style in (("before", "--"), ("after", ".-")):
                mass = [own[f"mass_{when}"][own["step"] == step].mean() for step in steps]
                axis.plot(steps, mass, style, color=f"C{image}", label=f"reference {image}, {when}")
        row = f", row {panel['row']}" if records["row"].any() else ""
        axis.set(title=f"branch {panel['branch']}{row}", xlabel="step")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0].set_ylabel("attention mass, mean over layers")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _match(
    maps: list[ReferenceMap], references: Sequence[Picture], row: int
) -> tuple[list[Image.Image], list[ReferenceMap]]:
    shown = [one for one in maps if one.row == row]
    traced = sorted({one.image for one in shown})
    if not shown or traced != list(range(len(references))):
        raise InputError(f"Row {row} of the trace has {len(traced)} references, but {len(references)} were given.")
    if any(one.score.ndim != 2 for one in shown):
        raise InputError("The trace has no token grids. Give each reference a dar.Span with grid=(rows, columns).")
    return [open_picture(reference) for reference in references], shown


def _stretched(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))


def _grey(picture: Image.Image) -> Image.Image:
    """So that the picture's own colours are not taken for heat."""
    return picture.convert("L").convert("RGB")
