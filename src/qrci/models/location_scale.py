"""`LocationScaleQuantReg`: quantile regression by moments, for panels."""

from typing import Any

from qrci._estimators.location_scale import LocationScaleEstimator
from qrci._typing import TausLike
from qrci._validation import check_choice, check_keywords
from qrci.inference.dynamic import find_lag_columns
from qrci.models.base import Model, resolve_tau
from qrci.results.source import MethodLike


class LocationScaleQuantReg(Model):
    r"""Quantile regression in which the columns and absorbed effects shift and stretch one error.

    All rows inform every quantile, so the tails of a short panel have usable estimates. The price
    is the assumption that no column changes the errors' shape, which the summary tests. The
    arguments are those of `Model`.

    Notes
    -----
    With U independent of the columns, of mean 0 and mean absolute value 1, the model is

    .. math:: y_{it} = \alpha_i + x_{it}'\beta + (\delta_i + x_{it}'\gamma) U_{it}

    and the coefficients at tau are :math:`\beta + q(\tau) \gamma`, for the quantile q of U.

    References
    ----------
    Machado, J. A. F. and Santos Silva, J. M. C. (2019). Quantiles via moments. *Journal of
    Econometrics*.

    Hosking, J. R. M. (1990). L-moments: analysis and estimation of distributions using linear
    combinations of order statistics. *Journal of the Royal Statistical Society, Series B*.
    """

    estimator_class = LocationScaleEstimator

    @check_keywords
    def fit(  # type: ignore[override]
        self,
        tau: TausLike | None = None,
        *,
        q: TausLike | None = None,
        correct_bias: bool = True,
        se: MethodLike = None,
        block_length: int | None = None,
    ) -> Any:
        """Fit one quantile or several.

        Parameters
        ----------
        tau, q, block_length
            As for `QuantReg.fit`.
        correct_bias : bool, default True
            Whether to correct the bias from fitting each absorbed effect on few rows and, with
            ``time``, from serial correlation and from a lag of the response. False gives Machado
            and Santos Silva's estimator.
        se : {"boot", "wxy", "xy"} or Bootstrap, optional
            The result's default method. Its replicates are linear in the weights.

        Returns
        -------
        LocationScaleResults, LocationScaleQuantiles or GroupedResults
            For one tau, for a sequence, and for a model with ``by``.

        Raises
        ------
        qrci.errors.InputError
            If the scale is not identified, as when no absorbed level has 3 observations.
        """
        check_choice(correct_bias, "value of correct_bias", (True, False))
        estimator = LocationScaleEstimator(bool(correct_bias), find_lag_columns)
        return self.apply_estimator(estimator, resolve_tau(tau, q), se, block_length)
