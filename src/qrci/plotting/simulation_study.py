"""A measure from a simulation study, such as coverage, with a line for each method."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import pandas as pd

from qrci._typing import AxesLike, Figure
from qrci.plotting.figure import LITERAL_TEXT, add_legend, create_panels

_MARKERS = "osD^v<>PX*"


def plot_study(
    panels: Mapping[str, pd.DataFrame],
    labels: Sequence[str],
    target: float | None,
    ax: AxesLike | None,
) -> Figure:
    """Plot each column of ``panels[title]`` against its index, with a line at ``target``.

    ``labels`` has the labels of the x and y axes.
    """
    figure, axes = create_panels(len(panels), ax)
    for axis, (title, table) in zip(axes, panels.items(), strict=True):
        handles = [
            axis.plot(table.index, column, marker=marker, ms=3.5, lw=1.1)[0]
            for (_, column), marker in zip(table.items(), cycle(_MARKERS))
        ]
        if target is not None:
            axis.axhline(target, color="black", ls="--", lw=0.8, zorder=0)
        axis.set(xlabel=labels[0], ylabel=labels[1])
        axis.set_title(title, fontsize="medium", **LITERAL_TEXT)
        if ax is None and axis is not axes[0]:
            axis.sharey(axes[0])
            axes[0].update_datalim(axis.dataLim.get_points(), updatex=False)
    axes[0].autoscale_view()
    add_legend(axes[0], handles, list(map(str, table.columns)), below_figure=ax is None)
    return figure
