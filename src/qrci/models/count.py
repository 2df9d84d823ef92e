"""`CountQuantReg`: quantile regression for a response that is a count."""

from typing import Any

import numpy as np

from qrci import _parallel
from qrci._data.containers import as_floats
from qrci._data.design_spec import check_exposure
from qrci._data.model_data import ModelData
from qrci._estimators.count import CountEstimator, require_positive_count
from qrci._typing import ColumnLike, MatrixLike, Seed, TausLike
from qrci._validation import check_count, check_keywords
from qrci.errors import InputError, SizeLimitError
from qrci.models.base import Model, resolve_tau
from qrci.results.source import MethodLike

# The logarithm of a larger count leaves under six digits for the jitter.
_MAX_COUNT = 10**9
# The jitters' error is then below a thousandth of a standard error.
_MAX_JITTER_COUNT = 100_000


def _check_counts(data: ModelData) -> None:
    """Raise unless the response has whole numbers from 0 to the limit, not all of them 0."""
    y, name = data.y, data.encoder.response
    if len(invalid := np.flatnonzero((y < 0) | (y != np.floor(y)))):
        value = float(y[invalid[0]])
        advice = (
            "Recode any value that stands for a missing one as NaN."
            if value < 0 and value.is_integer()
            else "Pass the count untransformed; for a rate, pass its denominator as exposure=."
        )
        raise InputError(
            f"The response {name!r} must be whole numbers of 0 or more, but {len(invalid):,} of "
            f"{len(y):,} values are negative or fractional, such as {value!r}. {advice}"
        )
    require_positive_count(data)
    if y.max() > _MAX_COUNT:
        raise SizeLimitError(
            f"The count {y.max():,.0f} in {name!r} exceeds the limit of {_MAX_COUNT:,}. Counts of "
            "that size need no jitter: use QuantReg on their logarithm."
        )


class CountQuantReg(Model):
    """Quantile regression for a count, by Machado and Santos Silva's averaged jitters.

    For uniform U, the tau-quantile of ``y + U`` is ``tau + exposure * exp(x'b)``, and that of the
    count is ``ceil(tau + exposure * exp(x'b) - 1)``. The coefficients are on the log scale.
    `from_formula` takes the same keyword arguments, and each may also be the name of a column.

    Parameters
    ----------
    endog : array_like of shape (n,)
        Whole numbers from 0 to 1e9.
    exog
        As for `Model`.
    exposure : float or array_like, optional
        Each row's time at risk or population, which must be positive. Its logarithm is an offset.
    **arguments
        The other arguments of `Model`, except ``absorb``.

    Raises
    ------
    qrci.errors.InputError
        If a count is negative or fractional, all are 0, or an exposure is not positive and finite.

    References
    ----------
    Machado, J. A. F. and Santos Silva, J. M. C. (2005). Quantiles for counts. *Journal of the
    American Statistical Association*.
    """

    estimator_class = CountEstimator
    _optional_columns = frozendict(exposure=as_floats)

    def __init__(
        self,
        endog: ColumnLike,
        exog: MatrixLike,
        *,
        exposure: float | ColumnLike | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(endog, exog, exposure=exposure, **arguments)
        _check_counts(self.model_data)
        if "exposure" in self.model_data.auxiliary:
            check_exposure(self.model_data.auxiliary["exposure"])

    @check_keywords
    def fit(  # type: ignore[override]
        self,
        tau: TausLike | None = None,
        *,
        q: TausLike | None = None,
        n_jitter: int | None = None,
        rng: Seed = None,
        se: MethodLike = None,
        block_length: int | None = None,
    ) -> Any:
        """Fit one quantile or several.

        Parameters
        ----------
        tau, q, block_length
            As for `QuantReg.fit`.
        n_jitter : int, optional
            The number of jittered fits to average. The default averages 50 and, at a tau where
            that is biased by over a quarter of a standard error, minimises the loss integrated
            over the jitter instead. A number always gives the average.
        rng : int, SeedSequence or Generator, optional
            The source of the jitters. The default is the seed 0.
        se : {"boot", "wxy", "xy"} or Bootstrap, optional
            The result's default method.

        Returns
        -------
        QuantRegResults, QuantRegPath or GroupedResults
            For one tau, for a sequence, and for a model with ``by``.

        Warns
        -----
        qrci.errors.InferenceWarning
            If only zeros determine a coefficient, or the average of ``n_jitter`` fits is biased.
        """
        if n_jitter is not None:
            n_jitter = check_count(n_jitter, "n_jitter", maximum=_MAX_JITTER_COUNT)
        estimator = CountEstimator(n_jitter, _parallel.derive_seed(rng))
        with _parallel.limit_blas_threads(*self.exog.shape):
            return self.apply_estimator(estimator, resolve_tau(tau, q), se, block_length)
