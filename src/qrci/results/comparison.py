"""Several methods' intervals in one table."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from qrci import plotting
from qrci._typing import AxesLike, Figure, LabelsLike, TermsLike
from qrci.errors import InferenceError
from qrci.inference import Method
from qrci.inference.registry import label_methods
from qrci.results.estimates import InferenceResults
from qrci.results.tables import apply_labels


class Comparison(pd.DataFrame):  # type: ignore[misc]
    """A row for each term and method, with coef, se, pvalue, lower, upper and note."""

    def plot(
        self,
        terms: TermsLike | None = None,
        *,
        labels: LabelsLike | None = None,
        ax: AxesLike | None = None,
    ) -> Figure:
        """Plot the intervals, in a panel for each term. An arrow marks an infinite bound.

        Parameters
        ----------
        terms : str or list of str, optional
            The columns of the design to show; by default, all.
        labels : dict, optional
            As for a summary.
        ax : matplotlib.axes.Axes or array of them, optional
            One for each panel.

        Returns
        -------
        matplotlib.figure.Figure
        """
        names = list(self.index.unique("term"))
        return plotting.plot_intervals(
            self, terms, dict(zip(names, apply_labels(names, labels), strict=True)), ax
        )


def compare_methods(
    params: pd.Series,
    compute_inference: Callable[[Method], InferenceResults[pd.Series]],
    methods: Iterable[str | Method],
    alpha: float,
) -> Comparison:
    """Run each method, and tabulate its result or the reason for its failure."""
    tables = {}
    for label, method in label_methods(methods).items():
        try:
            result = compute_inference(method)
            tables[label] = result.summary_frame(alpha).assign(note=" ".join(result.notes))
        except InferenceError as error:
            tables[label] = pd.DataFrame({"coef": params, "note": str(error)})
    order = pd.MultiIndex.from_product([params.index, list(tables)], names=["term", "method"])
    rows = np.arange(len(order)).reshape(len(tables), -1).T.ravel()
    table = pd.concat(tables.values()).iloc[rows].set_axis(order)
    return Comparison(table.reindex(columns=["coef", "se", "pvalue", "lower", "upper", "note"]))
