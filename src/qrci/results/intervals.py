"""The inference of every result whose coefficients have a covariance, at one tau or several."""

from abc import ABC
from typing import Any, Literal

import numpy as np
import pandas as pd

from qrci import plotting
from qrci._data.design_spec import ExposureLike
from qrci._estimators.count import list_link_maps
from qrci._summary import format_confidence_level
from qrci._typing import AxesLike, Figure, LabelsLike, MatrixLike
from qrci._validation import check_choice, format_items
from qrci.errors import InferenceError, InputError
from qrci.inference.least_squares import fit_least_squares
from qrci.inference.posterior import compute_random_effect_terms
from qrci.results.conditional_quantiles import plot_conditional_quantiles
from qrci.results.estimates import Estimates, InferenceResults
from qrci.results.live_source import LiveSource
from qrci.results.prediction import Scale
from qrci.results.source import MethodLike
from qrci.results.summary import DEFAULT_ALPHA, BaseResults, PlotOptions
from qrci.results.tables import TableLayout


class Intervals[Scalar, Vector](BaseResults[Scalar, Vector], ABC):
    """Base class of `Results` and `Additive`, which adds inference to `BaseResults`."""

    def infer(self, se: MethodLike = None, **options: Any) -> InferenceResults[Vector]:
        """Compute standard errors, intervals and p-values.

        Parameters
        ----------
        se : str or Method, optional
            One of boot, iid, nid, ker, riid, rnid, xy, wxy, pwy, mcmb, wild and cluster, or an
            instance of any method. By default, the one given to ``fit``; failing that, boot. An
            additive model has only posterior.
        **options
            The method's options, such as ``n_boot`` and ``rng``.

        Returns
        -------
        InferenceResults

        Raises
        ------
        qrci.errors.InferenceError
            If nothing is estimable, or the method does not support the model's groups.

        Warns
        -----
        qrci.errors.InferenceWarning
            If some coefficients get NaN, or the intervals are unreliable.
        """
        return self._source.get_inference(se, options)

    @property
    def bse(self) -> Vector:
        """The standard errors, by the default method."""
        return self.infer().bse

    @property
    def tvalues(self) -> Vector:
        """The coefficients over their standard errors, by the default method."""
        return self.infer().tvalues

    @property
    def pvalues(self) -> Vector:
        """Two-sided p-values for each coefficient being zero, by the default method."""
        return self.infer().pvalues

    def conf_int(
        self,
        alpha: float | None = DEFAULT_ALPHA,
        *,
        se: MethodLike = None,
        simultaneous: bool = False,
        **options: Any,
    ) -> pd.DataFrame:
        """Return confidence intervals; short for ``infer(se, **options).conf_int(...)``."""
        alpha = DEFAULT_ALPHA if alpha is None else alpha
        return self.infer(se, **options).conf_int(alpha, simultaneous=simultaneous)

    def cov_params(self, *, se: MethodLike = None, **options: Any) -> pd.DataFrame:
        """Return the covariance; short for ``infer(se, **options).cov_params()``."""
        return self.infer(se, **options).cov_params()

    def _require_linear_predictor(self, caller: str) -> None:
        """Raise unless the coefficients' covariance determines that of a fitted quantile."""
        self._source.spec.require_no_effects(caller)
        if not (estimator := self._source.estimator).is_linear and estimator.family != "count":
            raise InferenceError(
                f"{caller} requires a quantile that is linear in the coefficients, and "
                f"{type(estimator).__name__} overrides predict_quantiles."
            )

    def get_prediction(
        self,
        new: MatrixLike | None = None,
        *,
        exog: MatrixLike | None = None,
        exposure: ExposureLike | None = None,
        scale: Scale = "fitted",
        se: MethodLike = None,
        **options: Any,
    ) -> Estimates:
        """Return fitted quantiles with their standard errors and confidence intervals.

        For an interval that contains a new response, see `prediction_interval`. Absorbed effects
        have no covariance, so a model with them raises. A known subject's random intercept is
        added, with its uncertainty.

        Parameters
        ----------
        new, exog, exposure, scale : optional
            As for `predict`. The bounds of an interval or a band are computed for the linear
            predictor and then transformed, which preserves their coverage. A count's are whole
            numbers, and cover at least as often.
        se, **options
            As for `infer`.

        Returns
        -------
        Estimates
            Labelled by tau, if there are several, and by row. Its ``conf_int(simultaneous=True)``
            gives each tau a band that holds at all the rows at once.
        """
        self._require_linear_predictor("get_prediction")
        maps = self._list_response_maps(scale)
        rows = self._read_rows(new, exog=exog, exposure=exposure)
        source, index = self._source, rows.labels
        if source.family == "count":
            add_offsets, to_count = list_link_maps(rows, self.taus)
            maps = [add_offsets] if scale == "linear" else [add_offsets, to_count, *maps]
        if not source.is_single:
            index = pd.concat(dict.fromkeys(self.taus, pd.Series(0, index)), names=["tau"]).index
        inference = self.infer(se, **options).raw
        terms = compute_random_effect_terms(self.estimate, rows) if rows.levels else None
        X = rows.mask_invalid(rows.X)
        return Estimates(inference, X, np.eye(len(self.taus)), index, None, terms, maps)

    def _draw_figure(self, options: PlotOptions) -> Figure:
        source, taus, alpha = self._source, self.taus, options.alpha
        labels = TableLayout(source.spec, options.terms, options.labels, None).labels
        if not labels:
            raise InputError("plot draws the linear terms, and there are none. Use plot_terms.")
        columns, order = list(labels), np.argsort(taus)
        bounds, band_label = np.full((*self._coef.shape, 2), np.nan), ""
        is_requested = options.se is not None or options.method_options or options.simultaneous
        if is_requested or alpha != DEFAULT_ALPHA or self._has_default_inference:
            inference = self.infer(options.se, **options.method_options)
            frame = inference.conf_int(alpha, simultaneous=options.simultaneous)
            bounds = frame.to_numpy().reshape(bounds.shape)
            kind = "simultaneous" if options.simultaneous else "pointwise"
            band_label = f"{format_confidence_level(alpha)} {kind} band ({inference.name})"
        has_ols = options.ols
        if has_ols is None:
            has_ols = isinstance(source, LiveSource) and source.estimator.is_linear
            has_ols &= source.family == "plain"
        elif has_ols and source.family != "plain":
            raise InputError(f"{source.title} has no least-squares estimate. Omit ols.")
        return plotting.plot_coefficients(
            taus[order],
            list(labels.values()),
            np.dstack([self._coef, bounds])[order][:, columns],
            fit_least_squares(source.estimation.fit, alpha)[columns] if has_ols else None,
            band_label,
            [taus[saturated.indices] for saturated in source.saturated_taus],
            options.ax,
        )

    def plot_fit(
        self,
        x: str | None = None,
        *,
        band: Literal["pointwise", "simultaneous"] | None = None,
        alpha: float = DEFAULT_ALPHA,
        rearrange: bool = False,
        labels: LabelsLike | None = None,
        se: MethodLike = None,
        ax: AxesLike | None = None,
        **options: Any,
    ) -> Figure:
        """Plot the fitted quantiles over a scatter of the response against one variable.

        Other variables are fixed at their median or their most frequent level, and absorbed effects
        at their median over the rows. Random intercepts are 0, which gives the population curve.
        A count's exposure is fixed at its median.

        Parameters
        ----------
        x : str, optional
            The variable. It may be omitted if there is only one.
        band : {"pointwise", "simultaneous"}, optional
            Draw a confidence band about each curve, which holds at each x or at all of them at
            once.
        alpha : float
            One minus the confidence level of the bands.
        rearrange : bool
            Sort the curves at each x, and the bounds of their bands, so that they never cross.
        labels : dict, optional
            For the axes, as for `summary`.
        se, **options
            As for `infer`, for the bands.
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.figure.Figure

        Warns
        -----
        qrci.errors.CrossingWarning
            If the curves that are drawn cross.
        """
        check_choice(band, "band", (None, "pointwise", "simultaneous"))
        names = [*["se"] * (se is not None), *["alpha"] * (alpha != DEFAULT_ALPHA), *options]
        if band is None and names:
            raise TypeError(
                f"{format_items(names)} require band='pointwise' or 'simultaneous'; got band=None."
            )
        self._check_rearrange(rearrange)
        estimation, inference = self._source.estimation, None
        if band is not None:
            self._require_linear_predictor("A band")
            inference = self.infer(se, **options)
        return plot_conditional_quantiles(
            estimation, x, inference, band, alpha, rearrange, labels, ax
        )
