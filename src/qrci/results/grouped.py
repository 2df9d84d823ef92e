"""The result of a separate fit for each group of rows."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from qrci import plotting
from qrci._data.smooth_terms import get_smooth_terms, list_term_names
from qrci._estimators.grouped import GroupedEstimator
from qrci._estimators.grouped_estimate import GroupedEstimate
from qrci._summary import format_confidence_level
from qrci._typing import Array, Figure
from qrci._validation import format_items
from qrci.errors import InputError
from qrci.results.additive import AdditiveQuantiles, AdditiveResults
from qrci.results.censored import CensoredQuantiles, CensoredResults, get_identified_bound
from qrci.results.labels import TABLE_COLUMNS
from qrci.results.lasso import RegularizedQuantiles, RegularizedResults
from qrci.results.location_scale import LocationScaleQuantiles, LocationScaleResults
from qrci.results.path import QuantRegPath
from qrci.results.single import QuantRegResults
from qrci.results.source import MethodLike, ResultSource
from qrci.results.summary import BaseResults, CoefficientTable, PlotOptions
from qrci.results.tables import TableLayout, TextTable

type UngroupedResults = (
    QuantRegResults
    | QuantRegPath
    | RegularizedResults
    | RegularizedQuantiles
    | AdditiveResults
    | AdditiveQuantiles
)
# The result classes, by the kind of fit and by whether tau was given as a number.
type ResultClasses = dict[tuple[str, bool], type[UngroupedResults]]

RESULT_CLASSES: ResultClasses = {
    ("plain", True): QuantRegResults,
    ("plain", False): QuantRegPath,
    ("lasso", True): RegularizedResults,
    ("lasso", False): RegularizedQuantiles,
    ("additive", True): AdditiveResults,
    ("additive", False): AdditiveQuantiles,
    ("censored", True): CensoredResults,
    ("censored", False): CensoredQuantiles,
    ("count", True): QuantRegResults,
    ("count", False): QuantRegPath,
    ("location_scale", True): LocationScaleResults,
    ("location_scale", False): LocationScaleQuantiles,
}
_QUARTILES = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "max": 1}


class GroupedResults(BaseResults[pd.Series, Any]):
    """A fit for each group. ``fits[key]`` is one of them, as an ordinary result.

    Tables have a row for each key and, if there are several taus, for each tau; ``params`` has a
    column for each term. Iterating yields the keys. What a group's rows do not identify is NaN,
    and ``reasons`` says why. See `BaseResults` and its base classes for the other members.
    """

    _member_classes: ClassVar[ResultClasses] = RESULT_CLASSES

    @property
    def estimate(self) -> GroupedEstimate:
        """The estimator's output, whose ``coef`` has the shape (groups, taus, columns)."""
        estimate = self._source.estimate
        assert isinstance(estimate, GroupedEstimate)
        return estimate

    def _list_settings(self) -> list[str]:
        return [*super()._list_settings(), f"in {len(self):,} groups"]

    def _format_params(self) -> str:
        return repr(self.params.loc[:, self._source.spec.linear_mask])

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self.keys()))

    def __contains__(self, key: Any) -> bool:
        return key in self.keys()

    def keys(self) -> pd.Index:
        """Return the groups' keys, in sorted order."""
        assert self._source.spec.keys is not None
        return self._source.spec.keys.levels.view()

    def __getitem__(self, key: Any) -> UngroupedResults:
        if key not in self or not isinstance(index := self.keys().get_loc(key), int | np.integer):
            raise KeyError(f"No group has the key {key!r}. They are {format_items(self.keys())}.")
        members = self.estimate.members
        if members[int(index)] is None if members else np.isnan(self.estimate.coef[index]).all():
            raise InputError(f"The group {key!r} has no fit: {self.reasons[key]}.")
        source = self._source.select_group(int(index))
        return self._member_classes[source.family, source.is_single](source)

    def _create_index(self, *inner_levels: pd.Index) -> pd.Index:
        """Return an index by key, then by tau if there are several, then by any other levels."""
        keys, taus = self.keys(), self._source.tau_labels
        levels = list(inner_levels) if taus is None else [pd.Index(taus, name="tau"), *inner_levels]
        if not levels:
            return keys
        if not isinstance(keys, pd.MultiIndex):
            keys = pd.MultiIndex([keys], [np.arange(len(keys))], names=keys.names)
        shape = (len(keys), *map(len, levels))
        key_indices, *codes = np.indices(shape, np.int32).reshape(len(shape), -1)
        return pd.MultiIndex(
            [*keys.levels, *levels],
            [*(key_codes[key_indices] for key_codes in keys.codes), *codes],
            names=[*keys.names, *(level.name for level in levels)],
            verify_integrity=False,
        )

    @property
    def _coef(self) -> Array:
        return self.estimate.reported_coef

    def _label_coefficients(self, values: Sequence[Any] | Array) -> pd.DataFrame:
        labels = self._source.labels
        index = self._create_index()
        return pd.DataFrame(np.reshape(values, (len(index), len(labels))), index, labels, copy=True)

    def _label_scalars(self, values: Sequence[Any] | Array, dtype: type = float) -> pd.Series:
        return pd.Series(np.transpose(values).ravel(), self._create_index(), copy=True)

    @property
    def nobs(self) -> pd.Series:
        """The number of observations in each group, with ``freq_weights`` counted."""
        return pd.Series(self._source.get_statistic("nobs")[0].astype(np.int64), self.keys())

    @property
    def alpha(self) -> pd.Series:
        """For a lasso, each group's alpha."""
        if not self._source.is_penalized:
            raise AttributeError("alpha is defined only for the result of fit_regularized.")
        return self._label_scalars(self._source.get_statistic("alpha"))

    @property
    def fixed_effects(self) -> dict[str, pd.Series | pd.DataFrame]:
        """The effects of each absorbed factor, by its name and then by key and level."""
        return self._stack_effects("fixed_effects", is_random=False)

    @property
    def random_effects(self) -> dict[str, pd.Series | pd.DataFrame]:
        """An additive model's random intercepts, by the factor's name, then by key and level."""
        return self._stack_effects("random_effects", is_random=True)

    def _stack_effects(self, name: str, *, is_random: bool) -> dict[str, pd.Series | pd.DataFrame]:
        if not (factors := [f for f in self._source.spec.absorbed if f.is_random == is_random]):
            return {}
        members = zip(self, self.estimate.members, strict=False)
        effects = {key: getattr(self[key], name) for key, member in members if member is not None}
        return {
            factor.name: pd.concat(
                {k: x[factor.name] for k, x in effects.items()}, names=self.keys().names
            )
            for factor in factors
        }

    @property
    def edf(self) -> pd.DataFrame:
        """For an additive model, the effective degrees of freedom, with a column for each term."""
        if not self._source.is_additive:
            raise AttributeError("edf is defined only for the result of an AdditiveQuantReg.")
        spec = self._source.spec
        names = list_term_names(get_smooth_terms(spec.encoder), spec.absorbed)
        missing = np.full((len(self.taus), len(names)), np.nan)
        values = [
            missing if x is None else x.value.statistics["edf"] for x in self.estimate.members
        ]
        return pd.DataFrame(np.vstack(values), self._create_index(), names)

    @property
    def max_tau(self) -> pd.Series:
        """For a censored model, the greatest tau that each group identifies."""
        return self._get_identified_bound("max_tau")

    @property
    def min_tau(self) -> pd.Series:
        """For a censored model, the least tau that each group identifies."""
        return self._get_identified_bound("min_tau")

    def _get_identified_bound(self, name: Literal["min_tau", "max_tau"]) -> pd.Series:
        if not self._source.member_estimator.is_censored:
            raise AttributeError(f"{name} is defined only for the result of a CensoredQuantReg.")
        members = (x and get_identified_bound(x.value, name) for x in self.estimate.members)
        return pd.Series(list(members), self.keys(), dtype=float, name=name)

    @property
    def reasons(self) -> pd.Series:
        """Why coefficients are NaN, for each group in which some are."""
        reasons = self.estimate.reasons
        return pd.Series(reasons, self.keys())[reasons != ""]

    def _get_column(self, name: str) -> pd.DataFrame:
        if self._source.is_penalized:
            raise AttributeError("A lasso's params have no standard errors. See summary_frame.")
        values = self._source.get_group_table(None, None, {}).values
        return self._label_coefficients(values[..., TABLE_COLUMNS.index(name)])

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors, by the default method."""
        return self._get_column("se")

    @property
    def pvalues(self) -> pd.DataFrame:
        """Two-sided p-values for each coefficient being zero, by the default method."""
        return self._get_column("pvalue")

    def _compute_frame(
        self, se: MethodLike, alpha: float | None, options: dict[str, Any]
    ) -> pd.DataFrame:
        table = self._source.get_group_table(se, alpha, options)
        index = self._create_index(self._source.labels.rename("term"))
        frame = pd.DataFrame(table.values.reshape(len(index), -1), index, TABLE_COLUMNS, copy=True)
        return frame.assign(note=pd.Categorical(table.notes).repeat(len(index) // len(self)))

    @property
    def _has_default_inference(self) -> bool:
        return False

    def _create_blank_table(self, alpha: float) -> CoefficientTable:
        return CoefficientTable(self._coef[..., None], alpha, {}, [])

    def _compute_table(
        self, se: MethodLike, alpha: float | None, options: dict[str, Any]
    ) -> CoefficientTable:
        table = self._source.get_group_table(se, alpha, options)
        settings = {"Method": table.method_name, "Level": format_confidence_level(table.alpha)}
        facts = self._source.describe_data(None) | settings
        return CoefficientTable(table.values, table.alpha, facts, [])

    @property
    def _default_columns(self) -> Array | None:
        return np.nan_to_num(self._coef).any(axis=(0, 1)) if self._source.is_penalized else None

    def _describe_fit(self, layout: TableLayout) -> dict[str, str]:
        assert self._source.spec.keys is not None
        return {f"Groups by {self._source.spec.keys.name}": f"{len(self):,}"}

    def _format_table(self, layout: TableLayout, table: CoefficientTable) -> TextTable:
        if layout.stars:
            raise InputError("stars has no effect on a summary of groups. See summary_frame.")
        header, rows = ["", "tau", "groups", *_QUARTILES, *["significant"] * bool(table.facts)], []
        for k, (tau, coef) in enumerate(zip(self.taus, self._coef.swapaxes(0, 1), strict=True)):
            params = pd.DataFrame(coef)
            quartiles, counts = params.quantile(list(_QUARTILES.values())), params.count()
            for j, label in layout.labels.items():
                row = [
                    label,
                    f"{tau:g}",
                    f"{counts[j]:,}",
                    *map(layout.format_number, quartiles[j]),
                ]
                if table.facts:
                    pvalues = table.values[:, k, j, TABLE_COLUMNS.index("pvalue")]
                    row.append(
                        "" if np.isnan(pvalues).all() else f"{(pvalues < table.alpha).sum():,}"
                    )
                rows.append(row)
        notes = ["For each group's intervals, see summary_frame."]
        if self._source.is_additive:
            notes.append("For its smooths and random intercepts, see edf, or index by its key.")
        if len(reasons := self.reasons):
            notes.append(f"{len(reasons):,} groups lack coefficients; see reasons.")
        return header, rows, notes

    def _draw_figure(self, options: PlotOptions) -> Figure:
        options.reject_interval_options("the quartiles over the groups")
        spec = self._source.spec
        labels = TableLayout(spec, options.terms, options.labels, self._default_columns).labels
        if not labels:
            raise InputError("plot draws the linear terms, and there are none. Use plot_terms.")
        order = np.argsort(self.taus)
        coef = self._coef[:, order][..., list(labels)]
        quartiles = pd.DataFrame(coef.reshape(len(coef), -1)).quantile([0.5, 0.25, 0.75])
        curves = quartiles.to_numpy().T.reshape(*coef.shape[1:], -1)
        band_label = "Quartiles over the groups"
        return plotting.plot_coefficients(
            self.taus[order], list(labels.values()), curves, None, band_label, [], options.ax
        )


def create_results(source: ResultSource) -> UngroupedResults | GroupedResults:
    """Return the result class that suits a fit."""
    if isinstance(source.estimator, GroupedEstimator):
        return GroupedResults(source)
    return RESULT_CLASSES[source.family, source.is_single](source)
