"""The goodness of fit of an unpenalised model."""

from abc import ABC

import numpy as np
import pandas as pd

from qrci._typing import Array
from qrci.errors import InferenceError
from qrci.inference import Fit
from qrci.results.summary import BaseResults


class Measures[Scalar, Vector](BaseResults[Scalar, Vector], ABC):
    """Base class of `Results`, which adds the goodness of fit to `BaseResults`."""

    @property
    def raw(self) -> Fit:
        """The fit without labels, as an inference method receives it."""
        return self._source.estimation.fit

    @property
    def rank_scores(self) -> Vector:
        """The dual solution: tau above the fit, ``tau - 1`` below it, and in between on it."""
        if self._source.is_corrected:
            raise InferenceError(
                "rank_scores is not defined after correct_bias(), since the coefficients do not "
                "minimise the loss. Use the uncorrected result."
            )
        return self._label_rows(self.raw.duals)

    @property
    def binding(self) -> Vector:
        """Whether each constraint holds with equality."""
        is_binding = np.array(self._source.get_statistic("binding"), dtype=bool)
        return self._label_vectors(is_binding, pd.Index(self._source.constraint_labels))

    @property
    def is_unique(self) -> bool | pd.Series:
        """Whether no other coefficients fit as well. If some do, these have the lowest mean fit.

        Absorbed effects are ignored: they are seldom unique, even where the slopes are.
        """
        return self._label_scalars(self._source.get_statistic("is_unique"), bool)

    @property
    def prsquared(self) -> Scalar:
        """Koenker and Machado's R1: one minus the loss over that of the intercept alone."""
        return self._label_scalars(self._source.get_statistic("prsquared"))

    @property
    def _rank(self) -> int:
        return int(self._source.get_statistic("rank")[0])

    @property
    def df_model(self) -> int:
        """The number of coefficients and free effects, less one for a constant."""
        source = self._source
        return self._rank - bool(
            source.spec.absorbed or source.get_statistic("constant_coef")[0].any()
        )

    @property
    def df_resid(self) -> int:
        """The number of observations less the number of coefficients and free effects."""
        return self.nobs - self._rank

    @property
    def _log_likelihood(self) -> Array:
        n, taus, losses = self.nobs, self.taus, self._source.get_statistic("objective")
        with np.errstate(divide="ignore"):
            return np.asarray(n * (np.log(taus * (1 - taus) * n) - np.log(losses) - 1))

    @property
    def llf(self) -> Scalar:
        """The asymmetric Laplace log-likelihood, ``n (log(tau (1 - tau) n / loss) - 1)``."""
        return self._label_scalars(self._log_likelihood)

    @property
    def aic(self) -> Scalar:
        """Akaike's criterion. The scale is not counted as a parameter."""
        return self._label_scalars(2 * self._rank - 2 * self._log_likelihood)

    @property
    def bic(self) -> Scalar:
        """Schwarz's criterion. The scale is not counted as a parameter."""
        return self._label_scalars(np.log(self.nobs) * self._rank - 2 * self._log_likelihood)
