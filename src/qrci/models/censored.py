"""`CensoredQuantReg`: quantile regression for a response that is censored."""

from typing import Any, Literal

from qrci._data.containers import as_floats
from qrci._data.events import check_events, read_events
from qrci._data.limits import check_limits
from qrci._estimators.peng_huang import PengHuangEstimator
from qrci._estimators.powell import PowellEstimator
from qrci._typing import ColumnLike, MatrixLike, TausLike
from qrci._validation import check_choice, check_keywords
from qrci.errors import InputError
from qrci.models.base import Model, resolve_tau
from qrci.results.source import MethodLike


class CensoredQuantReg(Model):
    """Linear quantile regression for the response as it would be without censoring.

    With ``event``, each row has a censoring point that is seen only if the row is censored, and is
    independent of the response given the predictors: Peng and Huang's estimator. With ``lower`` or
    ``upper``, every row's limit is known: Powell's estimator. `from_formula` takes the same
    keyword arguments, and each may also be the name of a column.

    Parameters
    ----------
    endog, exog
        As for `Model`.
    event : array_like, optional
        True or 1 where the response is observed, and False or 0 where it is censored.
    side : {"right", "left"}, optional
        With ``event``, whether a censored response is above the recorded value (the default), as
        at the end of follow-up, or below it.
    lower, upper : float or array_like, optional
        The limits at which the response is clipped, on the scale on which it is fitted. An
        infinite value means that a row has no limit.
    **arguments
        The other arguments of `Model`, except ``absorb``.

    Raises
    ------
    qrci.errors.InputError
        If ``event`` has other codes or no event, a response is beyond its limit, or ``lower`` is
        not below ``upper``.

    References
    ----------
    Peng, L. and Huang, Y. (2008). Survival analysis with quantile regression models. *Journal of
    the American Statistical Association*.

    Powell, J. L. (1986). Censored regression quantiles. *Journal of Econometrics*.
    """

    estimator_class = PengHuangEstimator
    _optional_columns = frozendict(event=read_events, lower=as_floats, upper=as_floats)
    _setting_names = ("side",)

    def __init__(
        self,
        endog: ColumnLike,
        exog: MatrixLike,
        *,
        event: ColumnLike | None = None,
        side: Literal["right", "left"] | None = None,
        lower: float | ColumnLike | None = None,
        upper: float | ColumnLike | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(endog, exog, event=event, lower=lower, upper=upper, **arguments)
        check_choice(side, "side", (None, "right", "left"))
        self.side, data = side, self.model_data
        if not data.auxiliary:
            raise InputError(
                "CensoredQuantReg requires event=, which marks the observed responses, or the "
                "known limits lower= or upper=. For a response that is not censored, use QuantReg."
            )
        if "event" in data.auxiliary:
            check_events(data)
        elif side is not None:
            raise InputError("side goes with event=. With lower= or upper=, omit it.")
        else:
            self.model_data = check_limits(data)

    @check_keywords
    def fit(  # type: ignore[override]
        self,
        tau: TausLike | None = None,
        *,
        q: TausLike | None = None,
        se: MethodLike = None,
        block_length: int | None = None,
    ) -> Any:
        """Fit one quantile or several.

        Parameters
        ----------
        tau, q, block_length
            As for `QuantReg.fit`.
        se : {"boot", "wxy", "xy"} or Bootstrap, optional
            The result's default method.

        Returns
        -------
        CensoredResults, CensoredQuantiles or GroupedResults
            For one tau, for a sequence, and for a model with ``by``.

        Warns
        -----
        qrci.errors.InferenceWarning
            If the data do not identify a tau or a coefficient.
        """
        has_events = "event" in self.model_data.auxiliary
        estimator = PengHuangEstimator(self.side or "right") if has_events else PowellEstimator()
        return self.apply_estimator(estimator, resolve_tau(tau, q), se, block_length)
