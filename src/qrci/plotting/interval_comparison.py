"""The confidence intervals of several inference methods, side by side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from qrci._typing import AxesLike, Figure
from qrci._validation import check_choice
from qrci.plotting.figure import BLUE, GREY, LITERAL_TEXT, compute_axis_limits, create_panels


def plot_intervals(
    table: pd.DataFrame, terms: Any, titles: Mapping[Any, str], ax: AxesLike | None
) -> Figure:
    """Plot each method's interval, in a panel for each term. An arrow marks an infinite bound."""
    all_terms = list(table.index.unique("term"))
    terms = all_terms if terms is None else [terms] if np.isscalar(terms) else list(terms)
    for term in terms:
        check_choice(term, "term", all_terms)
    figure, axes = create_panels(len(terms), ax, (3.3, 0.6 + 0.22 * len(table) / len(all_terms)))
    for axis, term in zip(axes, terms, strict=True):
        rows = table.xs(term, level="term")
        x_min, x_max = compute_axis_limits(rows[["coef", "lower", "upper"]].to_numpy(float))
        y = np.arange(len(rows))
        axis.axvline(rows["coef"].iloc[0], color=GREY, lw=0.8)
        axis.hlines(y, rows["lower"].clip(x_min), rows["upper"].clip(None, x_max), BLUE, lw=2)
        for bound, limit, arrow in ((rows["lower"], x_min, "<"), (rows["upper"], x_max, ">")):
            axis.plot(bound.where(np.isfinite(bound)), y, "|", color=BLUE, ms=7)
            axis.plot(np.where(np.isinf(bound), limit, np.nan), y, arrow, color=BLUE, clip_on=False)
        axis.set_yticks(y, rows.index, **LITERAL_TEXT)
        axis.set(xlim=(x_min, x_max), ylim=(len(rows) - 0.5, -0.5))
        axis.locator_params(axis="x", nbins=5)
        axis.set_title(titles[term], fontsize="medium", **LITERAL_TEXT)
    return figure
