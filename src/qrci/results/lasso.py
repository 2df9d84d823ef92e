"""The results of the lasso, at one tau or several."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pandas as pd

from qrci import plotting
from qrci._estimators.estimate import ParameterEstimate
from qrci._estimators.lasso import NO_STANDARD_ERRORS, LassoEstimation, LassoEstimator
from qrci._summary import format_number
from qrci._typing import Array, Figure
from qrci._validation import format_items
from qrci.inference import Boot
from qrci.inference.stored import StoredInference
from qrci.results.base import TauSequence
from qrci.results.estimates import Estimates, store_inference
from qrci.results.labels import stack_labels
from qrci.results.live_source import LiveSource
from qrci.results.single import QuantRegResults
from qrci.results.source import MethodLike
from qrci.results.summary import BaseResults, CoefficientTable, PlotOptions
from qrci.results.tables import (
    TableLayout,
    TextTable,
    apply_labels,
    create_tau_table,
    list_inference_headings,
)

_DEBIASED_NOTE = (
    "Penalised coefficients have no standard errors. The debiased estimates are by double selection"
)


class LassoResults[Scalar, Vector](BaseResults[Scalar, Vector], ABC):
    """Base class of `RegularizedResults` and `RegularizedQuantiles`.

    They have no ``bse`` or ``pvalues``, since ``params`` has no standard errors. `summary_frame`
    gives those of the unpenalised terms, with the debiased estimates that they belong to.
    """

    @property
    def alpha(self) -> Scalar:
        """The size of the penalty, given or chosen. Among a sequence, cross-validation chooses."""
        return self._label_scalars(self._source.get_statistic("alpha"))

    @property
    def penalties(self) -> Vector:
        """Each coefficient's factor on ``alpha * abs(b)``; infinite if it was excluded."""
        return self._label_coefficients(self._source.get_statistic("penalties"))

    @property
    def _target_columns(self) -> Array:
        """The indices of the unpenalised columns other than the intercept."""
        source = self._source
        has_targets = source.has_statistic("target_columns")
        return np.array(source.get_statistic("target_columns")[0] if has_targets else [], dtype=int)

    @property
    def _selected_mask(self) -> Array:
        """Which penalised coefficients are nonzero, of shape (K, p)."""
        return np.asarray(
            (self._coef != 0) & (np.array(self._source.get_statistic("penalties")) > 0)
        )

    @property
    def _default_columns(self) -> Array:
        mask = np.asarray(self._coef.any(axis=0))
        mask[self._target_columns] = True
        if self._source.has_statistic("penalties"):
            mask |= self._source.get_statistic("penalties")[0] == 0
        return mask

    @property
    def _has_default_inference(self) -> bool:
        return super()._has_default_inference and bool(len(self._target_columns))

    def _format_params(self) -> str:
        params: Any = self.params
        return str(params[self._default_columns].to_string(max_rows=60))

    def _describe_inference(self, table: CoefficientTable, controls: str = "") -> list[str]:
        if not table.facts:
            return [] if table.notes else [NO_STANDARD_ERRORS]
        constraints = " They ignore the constraints." * bool(self._source.constraint_labels)
        return [f"{_DEBIASED_NOTE}{controls}.{constraints}"]

    def cov_params(self, *, se: MethodLike = None, **options: Any) -> pd.DataFrame:
        """Return the covariance of the debiased estimates, with NaN elsewhere and between taus."""
        source = self._source
        parts = list(map(store_inference, source.list_inferences(se, options)))
        stored = StoredInference.concatenate_taus(parts)
        index = stack_labels(source.labels, source.tau_labels)
        targets = stack_labels(source.labels[stored.columns], source.tau_labels)
        return pd.DataFrame(stored.cov(), targets, targets).reindex(index=index, columns=index)

    @abstractmethod
    def _list_fits(self) -> list[RegularizedResults]:
        """Return the result at each tau."""

    def _draw_figure(self, options: PlotOptions) -> Figure:
        options.reject_interval_options("the lasso's path")
        spec, panels = self._source.spec, {}
        for fit in self._list_fits():
            path = fit.standardized_path
            if options.terms is not None:
                names = [spec.names[j] for j in spec.find_columns(options.terms)]
                path = path.loc[:, path.columns.isin(names)]
            labels = apply_labels(list(path), options.labels, [self.endog_names, *spec.names])
            panels[fit.tau] = (path.set_axis(labels, axis=1), fit.criterion, fit.alpha)
        return plotting.plot_lasso_paths(panels, options.ax)


class RegularizedResults(LassoResults[float, pd.Series]):
    """The exact L1-penalised fit at one tau. See `LassoResults` and its base classes."""

    @property
    def tau(self) -> float:
        """The quantile level."""
        return float(self._source.taus[0])

    def _list_fits(self) -> list[RegularizedResults]:
        return [self]

    def _list_settings(self) -> list[str]:
        return [*super()._list_settings(), f"alpha = {self.alpha:.4g}"]

    @property
    def selected(self) -> list[Any]:
        """The names of the penalised columns whose coefficient is nonzero."""
        return list(self._source.labels[self._selected_mask[0]])

    @property
    def criterion(self) -> pd.DataFrame | None:
        """By alpha, the cross-validated ``loss`` and its ``se``, or the ``bic``; else None."""
        if not len(rows := self._source.get_statistic("criterion")[0]):
            return None
        columns = ["loss", "se"] if len(rows) == 3 else ["bic"]
        return pd.DataFrame(rows[1:].T, pd.Index(rows[0], name="alpha"), columns, copy=True)

    @property
    def path(self) -> pd.DataFrame:
        """The coefficients, in a row for each alpha: those given, or fifty on a default grid."""
        source = self._source
        coef, alphas = (source.get_statistic(name)[0] for name in ("path", "path_alphas"))
        return pd.DataFrame(coef, pd.Index(alphas, name="alpha"), source.labels, copy=True)

    @property
    def standardized_path(self) -> pd.DataFrame:
        """The path of the penalised columns that are ever selected, times their scales."""
        path, get_statistic = self.path, self._source.get_statistic
        mask = (get_statistic("penalties")[0] > 0) & path.to_numpy().any(axis=0)
        return path.loc[:, mask] * get_statistic("column_scales")[0][mask]

    def refit(self) -> QuantRegResults:
        """Fit the selected and the unpenalised columns again, without a penalty.

        That removes the shrinkage, and keeps any constraints. Its intervals do not allow for the
        selection, and warn of that.

        Returns
        -------
        QuantRegResults
        """
        estimation = self._source.estimation
        assert isinstance(estimation, LassoEstimation)
        refit = estimation.refit_selected_columns()
        model = self.model.with_data(refit.data)
        return QuantRegResults(LiveSource(model, refit, Boot(), is_single=True))

    @property
    def controls(self) -> list[Any]:
        """The penalised columns that double selection controls for."""
        columns = self._source.estimation.inference_columns[0]
        is_penalized = self._source.get_statistic("penalties")[0][columns] > 0
        return list(self._source.labels[columns[is_penalized]])

    def infer(self, se: MethodLike = None, **options: Any) -> Estimates:
        """Estimate and test the unpenalised terms, allowing for the selection of the others.

        The model is refitted on the columns that predict the response and those that predict these
        terms (double selection). So the estimates differ from ``params``, and depend neither on
        ``alpha`` nor on any constraints.

        Parameters
        ----------
        se, **options
            As for `Results.infer`, on that refit.

        Returns
        -------
        Estimates

        Raises
        ------
        qrci.errors.InferenceError
            If no term is unpenalised.
        """
        inference = self._source.get_inference(se, options)
        L = np.eye(len(inference.columns))[inference.is_reported]
        labels = self._source.labels[inference.columns[inference.is_reported]]
        return Estimates(inference.raw, L, np.ones(1), labels, np.zeros(len(L)))

    @property
    def debiased_params(self) -> pd.Series:
        """The unpenalised terms' estimates by double selection, and NaN for the others."""
        source = self._source
        if not isinstance(source, LiveSource):
            return self.infer().effect.reindex(source.labels)
        columns, is_reported = source.estimation.inference_columns
        estimates = pd.Series(source.estimation.fit.coef[0], source.labels[columns])
        return estimates[is_reported].reindex(source.labels)

    def stored(self) -> tuple[ParameterEstimate, StoredInference | None]:
        """Return the optimum without labels, and the last covariance, as ``save`` stores them."""
        saved = self._source.export_fit()
        return saved.estimate, saved.inference

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        source = self._source
        rule = source.estimator.rule if isinstance(source.estimator, LassoEstimator) else None
        facts = {
            "Quantile": f"{self.tau:g}",
            "Alpha": f"{self.alpha:.4g}" + f" ({rule})" * bool(rule),
        }
        if source.has_statistic("penalties"):
            facts["Selected"] = f"{len(self.selected):,} of {(self.penalties > 0).sum():,}"
        return facts

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        header, coef, targets = ["", "coef"], self._coef[0].tolist(), self._target_columns
        rows = [[label, layout.format_number(coef[j])] for j, label in layout.labels.items()]
        controls = ""
        if table.facts:
            header += ["debiased", *list_inference_headings(table.alpha)]
            for row, j in zip(rows, layout.labels, strict=True):
                values = table.values[0, j]
                row += layout.format_estimate(values) if j in targets else [""] * len(values)
            if isinstance(self._source, LiveSource):
                controls = (
                    f", which controls for {format_items(self.controls) or 'no other column'}"
                )
        return header, rows, self._describe_inference(table, controls)

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        """A standard error belongs with the debiased estimate, and not with the lasso's."""
        table = pd.DataFrame({"b": self.params, "se": np.nan, "p": np.nan})
        if self._has_default_inference:
            table[:] = self.summary_frame()[["coef", "se", "pvalue"]].to_numpy()
        return table[self._default_columns]

    @property
    def __maketables_depvar__(self) -> str:
        return self.endog_names

    def __maketables_stat__(self, key: str) -> Any:
        return {"tau": f"{self.tau:g}", "N": self.nobs}.get(key)


class RegularizedQuantiles(TauSequence[RegularizedResults], LassoResults[pd.Series, pd.DataFrame]):
    """Penalised fits at several taus, each with its own alpha.

    ``fits[0.5]`` is one of them, a `RegularizedResults`, and iterating yields each in turn.
    """

    _member_class = RegularizedResults

    def _list_fits(self) -> list[RegularizedResults]:
        return list(self)

    @property
    def selected(self) -> dict[float, list[Any]]:
        """The names of the selected columns, by tau."""
        return {fit.tau: fit.selected for fit in self}

    @property
    def path(self) -> pd.DataFrame:
        """The coefficients, in a row for each tau and alpha."""
        return pd.concat([fit.path for fit in self], keys=self.taus, names=["tau"])

    def refit(self) -> dict[float, QuantRegResults]:
        """Return each tau's `RegularizedResults.refit`."""
        return {fit.tau: fit.refit() for fit in self}

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        return {}

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        rows, targets = [], self._target_columns if table.facts else ()
        for j, label in layout.labels.items():
            rows.append([label, *map(layout.format_number, self._coef[:, j])])
            if j in targets:
                rows += layout.format_across_taus(f"{label}, debiased", table.values[:, j])
        rows.append(["Alpha", *map(format_number, self.alpha)])
        if self._source.has_statistic("penalties"):
            rows.append(["Selected", *(f"{count:,}" for count in self._selected_mask.sum(axis=1))])
        header, rows, notes = create_tau_table(self.taus, rows, table.values)
        return header, rows, notes + self._describe_inference(table)
