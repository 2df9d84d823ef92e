"""What unpenalised results share, at one tau or several."""

from abc import ABC
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from qrci._typing import AxesLike, Figure, LabelsLike, TermsLike
from qrci._validation import check_alpha, check_choice
from qrci.inference.pooling import PooledInference
from qrci.results.corrected_source import correct_source
from qrci.results.intervals import Intervals
from qrci.results.measures import Measures
from qrci.results.source import MethodLike, SavedSource
from qrci.results.summary import DEFAULT_ALPHA
from qrci.results.term_family import find_term_family, plot_family_estimates


class Results[Scalar, Vector](Intervals[Scalar, Vector], Measures[Scalar, Vector], ABC):
    """Base class of `QuantRegResults` and `QuantRegPath`: `Intervals` with `Measures`."""

    @property
    def bias(self) -> Vector:
        """The estimated bias of ``params`` that an effect for each unit causes; else 0."""
        return self._label_coefficients(self._source.get_statistic("bias"))

    @property
    def corrected_params(self) -> Vector:
        """``params - bias``. It is noisier than ``params``, and does not minimise the loss."""
        return self._label_coefficients(self._coef - self._source.get_statistic("bias"))

    def correct_bias(self) -> Self:
        """Return the result of a panel, less the bias that an effect for each unit causes.

        Its slopes are `corrected_params`, and its effects or dummies are refitted to them. Its
        intervals and tests allow for the noise of the correction, and for the bias that remains.
        ``prediction_interval``, ``rank_test``, ``lr_test`` and ``raw`` use the uncorrected fit.

        Returns
        -------
        QuantRegResults or QuantRegPath

        Raises
        ------
        qrci.errors.InferenceError
            If there is no material bias, or it is corrected already; under constraints; or if a
            unit has too few observations for a tau, as with 5 for tau 0.97.
        """
        return type(self)(correct_source(self._source))

    @property
    def df(self) -> int | Vector:
        """The degrees of freedom of Student's t, by the default method: a number, or by term."""
        return self.infer().df

    @property
    def fraction_missing_information(self) -> Vector:
        """After `qrci.pool_imputations`, the share of each term's information that is missing."""
        source = self._source
        inference = source.saved.inference if isinstance(source, SavedSource) else None
        if not isinstance(inference, PooledInference):
            raise AttributeError(
                "fraction_missing_information is defined only for the result of pool_imputations."
            )
        return self._label_coefficients(inference.compute_missing_information())

    def plot_coefficients(
        self,
        terms: TermsLike,
        *,
        se: MethodLike = None,
        alpha: float = DEFAULT_ALPHA,
        simultaneous: bool = False,
        reference: str | float | None = None,
        labels: LabelsLike | None = None,
        ax: AxesLike | None = None,
        **options: Any,
    ) -> Figure:
        """Plot a family of coefficients with their intervals, as in an event study.

        A factor's dummies, or their interactions with one column, are drawn at the factor's levels,
        with its reference level at zero. Other columns are drawn in the order given or, if all
        their ``labels`` are numbers, at those. Each tau has its own colour and offset.

        Parameters
        ----------
        terms : str or list of str
            A term, such as ``"C(year):treated"``, or several columns.
        se, **options
            As for `infer`.
        alpha : float
            One minus the confidence level.
        simultaneous : bool
            Widen each tau's intervals so that they hold for all the coefficients at once.
        reference : str or float, optional
            For columns that are not a factor's dummies, the label of the omitted one.
        labels : dict, optional
            Display labels for the response, the factor's variable or a column.
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.figure.Figure
        """
        alpha, inference = check_alpha(alpha), None
        check_choice(simultaneous, "value of simultaneous", (True, False))
        family = find_term_family(self._source.spec, terms, labels, reference)
        is_requested = se is not None or options or simultaneous or alpha != DEFAULT_ALPHA
        if is_requested or self._has_default_inference:
            inference = self.infer(se, **options)
        return plot_family_estimates(family, self.estimate, inference, alpha, simultaneous, ax)

    @property
    def scale(self) -> float:
        """1, as in statsmodels' quantile regression: ``cov_params`` needs no further factor."""
        return 1.0

    @property
    def _results(self) -> SimpleNamespace:
        """The estimates without labels, which statsmodels' MICE pools."""
        return SimpleNamespace(
            params=np.asarray(self.params), cov_params=lambda: self.cov_params().to_numpy()
        )
