"""Labelled inference: for the coefficients, and for linear combinations of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd

from qrci._data.encoder import MonotoneMap, apply_maps
from qrci._estimators.estimate import ParameterEstimate
from qrci._typing import Array
from qrci._validation import check_alpha, format_items, format_taus
from qrci.errors import InferenceError
from qrci.inference import Inference, Method
from qrci.inference.contrasts import combine_taus
from qrci.inference.degrees_of_freedom import LOW_DF_THRESHOLD
from qrci.inference.hypothesis_tests.wald import (
    compute_band_over_contrasts,
    compute_bands_over_taus,
)
from qrci.inference.panel_inference import PanelInference
from qrci.inference.posterior import (
    Posterior,
    PosteriorInference,
    RandomEffectTerms,
    build_posterior,
)
from qrci.inference.runner import get_method_name
from qrci.inference.stored import StoredInference
from qrci.results.labels import TABLE_COLUMNS, label_vectors, stack_labels

type AnyInference = Inference | StoredInference

_BIAS_NOTE = "The standard errors and intervals allow for the bias that absorbed effects cause."
_MIDPOINT_NOTE = (
    "Absorbed effects bias the coefficients, and their standard errors include that bias. The t "
    "statistics, p-values and intervals are centred up to halfway to the bias-corrected estimates."
)
_CORRECTED_NOTE = " See corrected_params and correct_bias()."
_LAG_NOTE = (
    "A lag of the response biases the coefficients, and their standard errors include that bias. "
    "The t statistics, p-values and intervals are those of corrected_params, in which {!r} is {}."
)


class InferenceResults[Vector]:
    """Standard errors, intervals and p-values by one method.

    For several taus, a value for each coefficient is a frame of terms by taus, and tables have a
    row for each tau and term.

    Attributes
    ----------
    method : Method or None
        None for a loaded result, which has only the method's `name`.
    raw : qrci.inference.Inference
        What the method returned, without labels.
    columns : ndarray
        The indices of its coefficients among the model's.
    is_reported : ndarray
        Which of those the model's result reports: for a lasso, only the unpenalised ones.
    """

    def __init__(
        self,
        inference: AnyInference,
        method: Method | None,
        labels: pd.Index,
        taus: Array | None,
        columns: Array,
        is_reported: Array,
    ) -> None:
        self.method, self.raw = method, inference
        self.columns, self.is_reported = columns, is_reported
        self._labels = labels if len(columns) == len(labels) else labels[columns]
        self._taus = taus

    def __repr__(self) -> str:
        return f"Inference by {self.name}\n{self.summary_frame()!r}"

    def _label_vectors(self, values: Array) -> Vector:
        return cast(Vector, label_vectors(values, self._labels, self._taus))

    @property
    def name(self) -> str:
        """The method's name."""
        if isinstance(self.raw, StoredInference):
            return self.raw.name
        return get_method_name(cast(Method, self.method))

    @property
    def df(self) -> int | Vector:
        """The degrees of freedom of Student's t: a number or, for boot, one for each term."""
        common_df = self.raw.common_df
        return self._label_vectors(self.raw.dfs()) if common_df is None else common_df

    @cached_property
    def _stacked_labels(self) -> pd.Index:
        return stack_labels(self._labels, self._taus)

    @cached_property
    def _bse(self) -> Array:
        return self.raw.bse()

    @property
    def bse(self) -> Vector:
        """The standard errors. They are NaN for the rank methods, which have none."""
        return self._label_vectors(self._bse)

    @property
    def tvalues(self) -> Vector:
        """The coefficients over their standard errors; with a lag, the corrected ones."""
        return self._label_vectors(self.raw.tvalues())

    @property
    def pvalues(self) -> Vector:
        """Two-sided p-values for each coefficient being zero."""
        return self._label_vectors(self.raw.pvalues())

    @property
    def draws(self) -> pd.DataFrame | None:
        """A bootstrap's replicates, one in each row; None for other methods or a loaded result."""
        if isinstance(self.raw, StoredInference) or (draws := self.raw.draws) is None:
            return None
        return pd.DataFrame(draws.reshape(len(draws), -1), columns=self._stacked_labels, copy=True)

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """The `warnings`, any allowance for bias, and which coefficients depend on few units."""
        if isinstance(inference := self.raw, StoredInference):
            return inference.notes
        notes = self._format_diagnostics(inference, is_expected=True) + self.warnings
        notes += self._describe_bias(inference)
        if inference.freedom is None:
            return notes
        df = np.where(inference.missing() | ~self.is_reported, np.inf, inference.dfs()).min(axis=0)
        if not (has_few_df := df < LOW_DF_THRESHOLD).any():
            return notes
        unit_label = inference.fit.dependence.unit_label
        return (
            *notes,
            f"Few {unit_label} determine {format_items(self._labels[has_few_df])}. "
            "The intervals and p-values allow for that, by Student's t on as few as "
            f"{df.min():.1f} degrees of freedom.",
        )

    def _describe_bias(self, inference: Inference) -> tuple[str, ...]:
        advice = _CORRECTED_NOTE * bool(self.is_reported.all())
        if (corrected := inference.corrected) is None:
            return () if inference.bias is None else (_BIAS_NOTE + advice,)
        if isinstance(inference, PanelInference) and inference.is_midpoint:
            return (_MIDPOINT_NOTE + advice,)
        # The lag's coefficient has the largest bias relative to its standard error.
        ratios = np.abs(corrected.coef - inference.coef) / self._bse
        j = int(np.nan_to_num(ratios * self.is_reported).sum(axis=0).argmax())
        values = ", ".join(f"{value:.4g}" for value in corrected.coef[:, j])
        return (_LAG_NOTE.format(self._labels[j], values),)

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """What is not estimable and why, and which intervals are unreliable."""
        if isinstance(inference := self.raw, StoredInference):
            return inference.cautions if isinstance(inference, PosteriorInference) else ()
        return self._format_diagnostics(inference, is_expected=False) + inference.cautions

    def _format_diagnostics(self, inference: Inference, *, is_expected: bool) -> tuple[str, ...]:
        """Return a sentence for each reason, which names each coefficient once at each tau."""
        fit = inference.fit
        taus_by_message = dict[tuple[str, str], list[str]]()
        gaps = [gap for gap in inference.gaps + inference.doubts if gap.is_expected == is_expected]
        for k, tau in enumerate(fit.taus if gaps else ()):
            is_named = ~self.is_reported
            tau_gaps = [gap for gap in gaps if gap.k == k]
            for reason in dict.fromkeys(gap.reason for gap in tau_gaps):
                axes = fit.problem.design.axes
                masks = [gap.hits(axes) for gap in tau_gaps if gap.reason == reason]
                if (is_affected := np.any(masks, axis=0) & ~is_named).any():
                    terms = (
                        ""
                        if is_affected.all()
                        else f", for {format_items(self._labels[is_affected])}"
                    )
                    taus_by_message.setdefault((terms, reason), []).append(f"{tau:g}")
                    is_named |= is_affected
        return tuple(
            f"At tau = {format_taus(taus)}{terms}, {reason}."
            for (terms, reason), taus in taus_by_message.items()
        )

    def conf_int(self, alpha: float = 0.05, *, simultaneous: bool = False) -> pd.DataFrame:
        """Return confidence intervals.

        Parameters
        ----------
        alpha : float
            One minus the confidence level.
        simultaneous : bool
            Widen each term's intervals so that they hold at all the taus at once.

        Returns
        -------
        DataFrame
            With the lower bounds in column 0 and the upper in column 1.
        """
        alpha, inference = check_alpha(alpha), self.raw
        bounds = (
            compute_bands_over_taus(inference, alpha) if simultaneous else inference.conf_int(alpha)
        )
        return pd.DataFrame(bounds.reshape(-1, 2), index=self._stacked_labels)

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the coefficients, jointly over the taus.

        Raises
        ------
        qrci.errors.InferenceError
            If the method has none.
        """
        return pd.DataFrame(self.raw.cov(), self._stacked_labels, self._stacked_labels)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the table of coefficients as numbers.

        Parameters
        ----------
        alpha : float

        Returns
        -------
        DataFrame
            With the columns ``coef``, ``se``, ``t``, ``pvalue``, ``lower`` and ``upper``.
        """
        values = tabulate_inference(self.raw, check_alpha(alpha))
        return pd.DataFrame(
            values.reshape(-1, len(TABLE_COLUMNS)), self._stacked_labels, TABLE_COLUMNS
        )


def tabulate_inference(inference: AnyInference, alpha: float) -> Array:
    """Return the `TABLE_COLUMNS`, in an array of shape (K, p, 6)."""
    columns = inference.coef, inference.bse(), inference.tvalues(), inference.pvalues()
    return np.dstack([*columns, inference.conf_int(alpha)])


def fill_table(table: Array, inferences: list[InferenceResults[Any]], alpha: float) -> None:
    """Write inferences for consecutive taus into a ``table`` of shape (K, p, 6)."""
    start = 0
    for inference in inferences:
        values = tabulate_inference(inference.raw, alpha)[:, inference.is_reported]
        table[start : start + len(values), inference.columns[inference.is_reported]] = values
        start += len(values)


def label_posterior(
    estimate: ParameterEstimate, nobs: int, labels: pd.Index, taus: Array | None
) -> InferenceResults[Any]:
    """Return the inference that an additive model's estimate contains."""
    raw, is_reported = build_posterior(estimate, nobs), np.ones(len(labels), dtype=bool)
    return InferenceResults(raw, Posterior(), labels, taus, raw.columns, is_reported)


def store_inference(inference: InferenceResults[Any]) -> StoredInference:
    """Return the row-free form of an inference that has a covariance."""
    if isinstance(raw := inference.raw, StoredInference):
        return raw
    stored = StoredInference.from_inference(
        raw, inference.name, inference.columns, inference.is_reported
    )
    return replace(stored, notes=inference.notes)


class Estimates:
    """Linear combinations of the coefficients: contrasts, or fitted quantiles.

    Attributes
    ----------
    effect, se : Series
        The estimates and their standard errors. For a prediction on a transformed scale, the
        standard error is by the delta method, and for a count it is that before rounding. The
        intervals do not use it: their bounds are those of the linear predictor, transformed.
    """

    def __init__(
        self,
        inference: AnyInference,
        contrasts: Array,
        tau_weights: Array,
        index: pd.Index,
        null: Array | None,
        random_effects: RandomEffectTerms | None = None,
        maps: Sequence[MonotoneMap] = (),
    ) -> None:
        self._inference, self._contrasts, self._null = inference, contrasts, null
        self._tau_weights = np.atleast_2d(tau_weights)
        self._estimates = (combine_taus(self._tau_weights, inference.coef) @ contrasts.T).ravel()
        errors = self._stack_taus(inference.stderr)
        offsets, variances, self._subject_count = random_effects or (0.0, 0.0, 1)
        # The factor by which random effects change each standard error.
        self._ratios = np.ones_like(errors)
        self._has_random_effects = random_effects is not None
        if self._has_random_effects:
            self._ratios = np.sqrt(1 + variances / errors**2)
        self._centers, self._maps = self._estimates + offsets, maps
        # The maps take a column for each combination of the taus.
        self._shape = len(self._tau_weights), len(contrasts)
        values, errors = (x.reshape(self._shape).T for x in (self._centers, errors * self._ratios))
        with np.errstate(over="ignore"):
            for function, derivative in maps:
                values, errors = function(values), errors * derivative(values)
        self.effect, self.se = (pd.Series(x.T.ravel(), index) for x in (values, errors))

    def _stack_taus(self, function: Callable[..., Array], *arguments: Any) -> Array:
        """Apply ``function`` to the contrasts for each combination of the taus, and concatenate."""
        return np.concatenate([function(self._contrasts, w, *arguments) for w in self._tau_weights])

    @property
    def df(self) -> float | pd.Series:
        """The degrees of freedom of Student's t: a number or, for boot, one for each estimate."""
        if (common_df := self._inference.common_df) is not None:
            return common_df
        return pd.Series(self._stack_taus(self._inference.df), self.effect.index)

    def __repr__(self) -> str:
        return repr(self.summary_frame())

    def _repr_html_(self) -> str:
        return str(self.summary_frame()._repr_html_())

    @property
    def predicted_mean(self) -> pd.Series:
        """Statsmodels' name for ``effect`` in a prediction. These are quantiles, not means."""
        return self.effect

    @property
    def sd(self) -> pd.Series:
        """Statsmodels' name for ``se``."""
        return self.se

    def _test_null(self, function: Callable[..., Array]) -> pd.Series:
        if self._maps:
            raise InferenceError(
                "A transformed prediction has no t statistic or p-value. Use conf_int."
            )
        null = 0.0 if self._null is None else self._null
        # The null value of the contrast alone that gives the t statistic with any random effects.
        shifts = (self._centers - null) / self._ratios
        nulls = np.split(self._estimates - shifts, len(self._tau_weights))
        pairs = zip(self._tau_weights, nulls, strict=True)
        values = [function(self._contrasts, weights, value) for weights, value in pairs]
        return pd.Series(np.concatenate(values), self.effect.index)

    @property
    def statistic(self) -> float | pd.Series:
        """The t statistic: a number for one combination, and a Series for several."""
        return self._test_null(self._inference.compute_t_statistics).squeeze()

    tvalue = statistic

    @property
    def pvalue(self) -> float | pd.Series:
        """The two-sided p-value: a number for one combination, and a Series for several."""
        return self._test_null(self._inference.test).squeeze()

    def conf_int(self, alpha: float = 0.05, *, simultaneous: bool = False) -> pd.DataFrame:
        """Return intervals of level ``1 - alpha``, in the columns 0 and 1.

        If ``simultaneous``, each tau's intervals hold for all the rows at once.
        """
        inference = self._inference
        compute_bounds = (
            partial(compute_band_over_contrasts, inference) if simultaneous else inference.bounds
        )
        # Subjects' errors are nearly independent, so each gets its share of a band's alpha.
        alpha = check_alpha(alpha) / (self._subject_count if simultaneous else 1)
        bounds = self._stack_taus(compute_bounds, alpha)
        if self._has_random_effects:
            bounds = (self._centers + (bounds.T - self._estimates) * self._ratios).T
        bounds = apply_maps(self._maps, bounds.reshape(*self._shape, 2).T)
        return pd.DataFrame(bounds.T.reshape(-1, 2), self.effect.index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the estimates as a table.

        Parameters
        ----------
        alpha : float

        Returns
        -------
        DataFrame
            With the columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast,
            ``t`` and ``pvalue`` too.
        """
        columns = {"estimate": self.effect, "se": self.se}
        if self._null is not None:
            columns["t"] = self._test_null(self._inference.compute_t_statistics)
            columns["pvalue"] = self._test_null(self._inference.test)
        columns["lower"], columns["upper"] = (bound for _, bound in self.conf_int(alpha).items())
        return pd.DataFrame({name: c.to_numpy() for name, c in columns.items()}, self.effect.index)
