"""The chart by task. The page's legend names the runs."""

import io
from collections.abc import Sequence

from dar.evaluation.comparison import Comparison

# Told apart with any kind of colour vision. The baseline is the grey one.
COLOURS = ("#8793a5", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_GROUP_HEIGHT = 0.72
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dar",
    "text.parse_math": False,  # Tasks may be named by the user.
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.axisbelow": True,
    "text.color": "#1c2330",
    "xtick.color": "#5b6677",
}


def draw_chart(comparison: Comparison, colours: Sequence[str]) -> str:
    """An `<svg>` element: the scores, and beside them each run's difference from the first."""
    from matplotlib import style  # Slow to import, and a page of pictures alone does without.
    from matplotlib.figure import Figure

    columns = [column for column in comparison.columns if column.cases]
    runs = len(comparison.labels)
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(11, 0.8 + len(columns) * (0.16 + 0.15 * runs)), layout="constrained")
        panels = figure.subplots(1, min(runs, 2), sharey=True, squeeze=False)[0]
        for run, colour in enumerate(colours):
            means = [column.means[run] for column in columns]
            bars = panels[0].barh(_places(len(columns), run, runs), means, 0.92 * _GROUP_HEIGHT / runs, color=colour)
            panels[0].bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        panels[0].set(title="Score", xlim=(0, 108), xticks=range(0, 101, 20))
        panels[0].set_yticks(range(len(columns)), [column.title for column in columns])
        panels[0].set_ylim(len(columns) - 0.5, -0.5)
        for run, colour in enumerate(colours[1:]):
            for place, column in zip(_places(len(columns), run, runs - 1), columns, strict=True):
                difference = column.differences[run]
                if difference.interval:
                    panels[1].plot(difference.interval, [place, place], color=colour, linewidth=2)
                panels[1].plot(difference.mean, place, "o", color=colour)
        if runs > 1:
            panels[1].axvline(0, color="#1c2330", linewidth=0.8)
            panels[1].set(title="Difference from the baseline, with its 95 % interval")
        for panel in panels:
            panel.grid(axis="x", color="#e3e7ee")
            panel.tick_params(length=0)
            panel.spines[:].set_visible(False)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _places(groups: int, member: int, members: int) -> list[float]:
    return [group + _GROUP_HEIGHT * ((member + 0.5) / members - 0.5) for group in range(groups)]
