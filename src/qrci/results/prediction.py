"""What every result can say about new rows: predictions, their order, intervals and scores."""

from typing import Any, ClassVar, Literal, get_args

import numpy as np
import pandas as pd

from qrci._data.design_spec import DesignRows, ExposureLike, MissingLevelsError
from qrci._data.encoder import MonotoneMap, apply_maps
from qrci._estimators.count import get_offsets
from qrci._estimators.grouped import GroupedEstimator
from qrci._estimators.linear import LinearEstimator
from qrci._typing import Array, ColumnLike, FactorsLike, MatrixLike, TableLike
from qrci._validation import check_alpha, check_choice
from qrci.errors import InferenceError, InputError
from qrci.inference.scoring import SCORE_COLUMNS, HeldOutData, compute_scores
from qrci.results import quantile_order
from qrci.results.base import Coefficients

# A table with the response, or ``(X, y)`` followed by any of the weights, ``absorb``, ``by`` and
# ``exposure``.
type CalibrationLike = TableLike | tuple[Any, ...]
type Scale = Literal["fitted", "response", "linear"]


class Predictions[Scalar, Vector](Coefficients[Scalar, Vector]):
    """The second base class of every result."""

    # The caller of a loaded result need not know how many taus it has.
    _accepts_any_rearrange: ClassVar[bool] = False

    def _read_rows(
        self, new: Any, absorb: Any = None, by: Any = None, exog: Any = None, exposure: Any = None
    ) -> DesignRows:
        if new is not None and exog is not None:
            raise TypeError("Pass new or exog, not both: exog is an alias of new.")
        source = self._source
        if (new := exog if new is None else new) is not None:
            rows = source.spec.read_rows(new, absorb, by)
        elif absorb is not None:
            raise InputError("absorb goes with new rows, and new is None. Pass both or neither.")
        elif by is not None:
            raise InputError(
                "by gives the keys of new rows, and new is None. Pass both or neither."
            )
        else:
            rows = source.estimation.data.training_rows
        return self._attach_exposure(rows, new, exposure)

    def _attach_exposure(self, rows: DesignRows, new: Any, exposure: Any) -> DesignRows:
        if self._source.family == "count":
            return self._source.spec.attach_exposure(rows, new, exposure)
        if exposure is not None:
            raise InputError("exposure is for the result of a CountQuantReg. Omit it.")
        return rows

    def _predict_rows(self, rows: DesignRows) -> Array:
        """Return the fitted quantiles, with a column for each tau."""
        return rows.mask_invalid(self._source.estimator.predict_quantiles(self.estimate, rows))

    def _predict_linear(self, rows: DesignRows) -> Array:
        """Return the linear predictor, with the offset of a count."""
        estimator = LinearEstimator()
        linear = estimator if self._source.spec.keys is None else GroupedEstimator(estimator)
        values = rows.mask_invalid(linear.predict_quantiles(self.estimate, rows))
        return values + get_offsets(rows)[:, None] if self._source.family == "count" else values

    def _list_response_maps(self, scale: Scale) -> list[MonotoneMap]:
        """Return the maps from the fitted quantiles to those of ``scale``."""
        check_choice(scale, "scale", get_args(Scale.__value__))
        return self._source.spec.encoder.invert_response() if scale == "response" else []

    def _check_rearrange(self, rearrange: bool) -> None:
        if rearrange and self._source.is_single and not self._accepts_any_rearrange:
            raise InputError("rearrange has no effect on a fit at one tau. Omit it.")

    def predict(
        self,
        new: MatrixLike | None = None,
        *,
        exog: MatrixLike | None = None,
        absorb: FactorsLike | None = None,
        by: FactorsLike | None = None,
        exposure: ExposureLike | None = None,
        scale: Scale = "fitted",
        rearrange: bool = False,
    ) -> Vector:
        """Return the fitted quantiles for new rows.

        Parameters
        ----------
        new : DataFrame, dict or array_like, optional
            The formula's variables or, without a formula, the design. By default, the rows that
            were fitted. A row with a missing value gets NaN.
        exog : optional
            statsmodels' name for ``new``.
        absorb, by : array_like or DataFrame, optional
            The rows' absorbed levels and keys, if they are not columns of ``new``. A level or key
            that the fit did not see is an error.
        exposure : str, float or array_like, optional
            For a count, the rows' exposure. By default, the column or number that the model named.
        scale : {"fitted", "response", "linear"}
            "fitted" is the scale of the formula's left side. "response" undoes its log, log2,
            log10, log1p, sqrt or logit, and any constant shift or positive factor; a negative
            fitted root gives 0. "linear" is the linear predictor, which for a count is
            ``x'b + log(exposure)``.
        rearrange : bool
            For several taus, sort each row's quantiles, so that they never cross.

        Returns
        -------
        Series or DataFrame
            For one tau, and with a column for each of several.

        Raises
        ------
        qrci.errors.InputError
            If ``scale="response"`` and the response is another transformation.

        Warns
        -----
        qrci.errors.PredictionWarning
            If a spline is extrapolated, or a complete row gets NaN: for the log of -1, say, or
            because its group's rows do not identify it.
        qrci.errors.CrossingWarning
            If quantiles cross and are not rearranged.
        """
        self._check_rearrange(rearrange)
        maps = self._list_response_maps(scale)
        rows = self._read_rows(new, absorb, by, exog, exposure)
        fitted = self._predict_linear(rows) if scale == "linear" else self._predict_rows(rows)
        # A count's linear predictor omits tau, so it need not increase when the quantile does.
        if scale == "linear" and self._source.family == "count":
            if rearrange:
                raise InputError("rearrange sorts a count's quantiles. Omit it, or scale='linear'.")
        elif len(taus := self._source.taus) > 1:
            tolerance = self.estimate.compute_rounding_error(rows)
            fitted = quantile_order.order_quantiles(fitted, taus, tolerance, rearrange=rearrange)
        return self._label_vectors(apply_maps(maps, fitted).T, rows.labels)

    def crossing(
        self,
        new: MatrixLike | None = None,
        *,
        absorb: FactorsLike | None = None,
        by: FactorsLike | None = None,
        exposure: ExposureLike | None = None,
    ) -> pd.DataFrame:
        """Report where the fitted quantiles of several taus are out of order.

        Parameters
        ----------
        new, absorb, by, exposure : optional
            As for `predict`.

        Returns
        -------
        DataFrame
            For each row in which quantiles cross: the number of ``pairs`` of adjacent taus that do,
            the worst pair (``tau_low``, ``tau_high``), and the ``size`` of its crossing.
        """
        rows = self._read_rows(new, absorb, by, exposure=exposure)
        fitted, tolerance = self._predict_rows(rows), self.estimate.compute_rounding_error(rows)
        pair_counts = quantile_order.find_crossings(fitted, self.taus, tolerance).sum(axis=1)
        indices, order = np.flatnonzero(pair_counts), np.argsort(self.taus)
        decreases = -np.diff(fitted[indices][:, order], axis=1)
        worst = decreases.argmax(axis=1) if len(indices) else indices
        columns = {
            "pairs": pair_counts[indices],
            "tau_low": self.taus[order[worst]],
            "tau_high": self.taus[order[worst + 1]],
            "size": decreases.max(axis=1, initial=0),
        }
        return pd.DataFrame(columns, rows.labels[indices])

    def centile(
        self,
        new: MatrixLike | None = None,
        *,
        y: ColumnLike | None = None,
        absorb: FactorsLike | None = None,
        by: FactorsLike | None = None,
        exposure: ExposureLike | None = None,
    ) -> pd.Series:
        """Return the tau at which each row's response lies, from a fit at several taus.

        The row's fitted quantiles are sorted, and interpolated linearly on the scale of normal
        scores. Beyond the outermost, the line from the middle one is extended: such a value shows
        on which side the response lies, and how far only if the tail has a normal shape.

        Parameters
        ----------
        new, absorb, by, exposure : optional
            As for `predict`, with the response's variables too.
        y : array_like, optional
            The response as it was fitted, if it is not in ``new``.

        Returns
        -------
        Series
            From 0 to 1, and NaN where a value is missing.
        """
        rows = self._read_rows(new, absorb, by, exposure=exposure)
        if new is None and y is None:
            observed = self._source.estimation.data.y
        else:
            observed = self._source.spec.read_response(new, y, rows.labels)
        fitted, tolerance = self._predict_rows(rows), self.estimate.compute_rounding_error(rows)
        taus = quantile_order.compute_centiles(observed, fitted, self.taus, tolerance)
        return pd.Series(taus, rows.labels, name="tau")

    def _require_observed_response(self, caller: str) -> None:
        if self._source.member_estimator.is_censored:
            raise InferenceError(
                f"{caller} compares fitted quantiles with observed responses, which censoring "
                "biases. For the quantiles of a new response before censoring, call predict."
            )

    def _read_held_out(
        self,
        new: Any,
        y: Any = None,
        weights: Any = None,
        absorb: Any = None,
        by: Any = None,
        exposure: Any = None,
    ) -> HeldOutData:
        spec = self._source.spec
        rows = self._attach_exposure(spec.read_rows(new, absorb, by), new, exposure)
        response = spec.read_response(new, y, rows.labels)
        return HeldOutData(rows, response, *spec.read_weights(new, weights, rows.labels))

    def score(
        self,
        new: MatrixLike,
        y: ColumnLike | None = None,
        *,
        weights: str | ColumnLike | None = None,
        absorb: FactorsLike | None = None,
        by: FactorsLike | None = None,
        exposure: ExposureLike | None = None,
    ) -> pd.DataFrame:
        """Evaluate the fit on held-out rows, of all groups together. Incomplete rows are omitted.

        Parameters
        ----------
        new, absorb, by, exposure : DataFrame or array_like
            As for `predict`, with the response's variables too.
        y : array_like, optional
            The response, if it is not in ``new``. If the formula transforms the response, its
            variables must be in ``new``.
        weights : str or array_like, optional
            By default, the columns that the model named as its weights, if any.

        Returns
        -------
        DataFrame
            For each tau: the mean check ``loss``; ``r1``, which is one minus that over the loss of
            these rows' own quantile; the share ``below`` the fit; and ``nobs``, the rows used.
        """
        self._require_observed_response("score")
        held_out = self._read_held_out(new, y, weights, absorb, by, exposure)
        scores = compute_scores(held_out, self._predict_rows(held_out.rows), self.taus)
        return pd.DataFrame(scores, pd.Index(self.taus, name="tau"), SCORE_COLUMNS)

    def prediction_interval(
        self,
        new: MatrixLike | None = None,
        alpha: float = 0.05,
        *,
        absorb: FactorsLike | None = None,
        by: FactorsLike | None = None,
        exposure: ExposureLike | None = None,
        scale: Literal["fitted", "response"] = "fitted",
        calibration: CalibrationLike | None = None,
    ) -> pd.DataFrame:
        """Return intervals that contain a new response with probability ``1 - alpha``.

        The bounds are the fitted quantiles ``alpha/2`` and ``1 - alpha/2``. Each is moved outward
        until that share of the rows lies beyond it in cross-validation, which allows for the
        error in the coefficients. The coverage is an average over rows like the model's. The last
        intervals that were computed for each ``alpha`` are saved with the result.

        Parameters
        ----------
        new, absorb, by, exposure, scale : optional
            As for `predict`, without ``scale="linear"``. A count's bounds are whole numbers, so
            their coverage usually exceeds ``1 - alpha``.
        alpha : float
        calibration : DataFrame or tuple, optional
            Held-out rows with their response; or ``(X, y)``, followed by any of their weights,
            ``absorb``, ``by`` and ``exposure``, of which the unneeded ones are None. Each bound is
            then moved, in either direction, by the conformal quantile of their residuals. That is
            exact for new rows like them, whatever the model.

        Returns
        -------
        DataFrame
            With the columns ``lower`` and ``upper``.
        """
        self._require_observed_response("prediction_interval")
        check_choice(scale, "scale", ("fitted", "response"))
        alpha, maps, held_out = check_alpha(alpha), self._list_response_maps(scale), None
        if calibration is not None:
            parts = list(calibration) if isinstance(calibration, tuple) else [calibration]
            if not 1 <= len(parts) <= 6:
                raise InputError(
                    "calibration must be a table, or (X, y) followed by any of weights, absorb, "
                    f"by and exposure; got a tuple of length {len(parts)}."
                )
            parts += [None] * (6 - len(parts))
            # absorb and by describe the calibration rows only if they cannot mean other rows.
            if (new is None or new is parts[0]) and parts[3] is None and parts[4] is None:
                parts[3:5] = absorb, by
                absorb, by = (None, None) if new is None else (absorb, by)
            if new is parts[0] and parts[5] is None:
                parts[5] = exposure
        rows = self._read_rows(new, absorb, by, exposure=exposure)
        if calibration is not None:
            try:
                held_out = self._read_held_out(*parts)
            except MissingLevelsError:
                raise InputError(
                    "The calibration rows need their own level of each absorbed factor and key: as "
                    "a column, or as calibration=(X, y, None, levels), where None stands for the "
                    "weights, with any keys last."
                ) from None
        rule = self._source.get_interval_rule(alpha, held_out)
        bounds = rows.mask_invalid(rule.predict_bounds(self._source.estimator, rows))
        return pd.DataFrame(apply_maps(maps, bounds), rows.labels, ["lower", "upper"])
